"""Files of recordings, as programs write them and as people save them."""

import io
import json
import tracemalloc

import av
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import workbench as wb
from tests.common import TINY

COLUMNS = dict(observations=["angle", "speed"], actions=["torque"], episode="run")
CLEAN = "run,angle,speed,torque\na,0.5,1,0.25\na,0.75,2,-1.5\na,1.125,3,2\nb,-1,4,0.5\nb,-2.5e-3,5,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, text, **keywords):
    (path := tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return wb.read_episodes(path, **COLUMNS | keywords)


def frames(count, shape=(48, 80)):
    return np.broadcast_to((10 + 20 * np.arange(count, dtype=np.uint8))[:, None, None, None], (count, *shape, 3))


def write_video(path, video, fps=10, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", fps, height=video.shape[1], width=video.shape[2], gop_size=3)
        for frame in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())


def levels(observations):
    """The numbers of such `frames`."""
    return ((observations.mean((1, 2, 3)) - 10) / 20).round().tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        SEMICOLONS.replace(";", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("run,angle,speed,torque", " RUN , Angle,Speed ,TORQUE"),
        CLEAN.replace(",", ", "),
        "\n\n" + CLEAN.replace("\n", "\n\n") + ",,,\n  \n",
        "Pendulum, run 3 of 2026\n\n" + CLEAN,
        "Angle;;;\n;;;\n" + SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace("\n", ",\n"),
        "\n".join(",".join(f'"{x}"' for x in line.split(";")) for line in SEMICOLONS.split()).replace(
            "1,125", "1,1250"
        ),
        ("Größe\n" + CLEAN).encode("cp1252"),
        "run,angle,speed,torque\na,0.5,1,0.25\nb,-1,4,0.5\na,0.75,2,-1.5\nb,-0.0025,5,\na,1.125,3,2",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_episodes(tmp_path, text):
    a, b = read(tmp_path, text)
    assert {key: x.tolist() for key, x in a.observations.items()} == {"angle": [0.5, 0.75, 1.125], "speed": [1, 2, 3]}
    assert b.observations["angle"].tolist() == [-1, -0.0025]
    assert a.actions.tolist() == [[0.25], [-1.5]] and b.actions.tolist() == [[0.5]]
    assert np.isnan(a.rewards).all() and a.terminated is False


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("0.75", ""), "log.csv, row 3: 'angle' is empty"),
        ("Title\n\n" + CLEAN.replace("-1.5", "NaN"), "log.csv, row 5: 'torque' is empty, NaN"),
        (CLEAN.replace("0.75,2,-1.5", "0.75"), "row 3: 'speed' is empty"),
        (CLEAN.replace("0.75", "n/a"), "row 3: 'angle' is 'n/a', not a number"),
        (CLEAN.replace("torque\n", "torque\n,rad,rad/s,Nm\n"), "row 2: 'angle' is 'rad'"),
        (CLEAN.replace("b,-1,", ",-1,"), "row 5: 'run' is empty"),
        (CLEAN.replace("angle", "angel"), "log.csv.*'angle'. Did you mean 'angel'"),
        (CLEAN.replace("speed", "speed,angle"), "two columns named 'angle'"),
        (CLEAN.replace(".", ","), "does not fit its header.*semicolons"),
        (CLEAN.replace(",2,", ',"2,000",'), "row 3: 'speed' is '2,000'.*decimals or thousands"),
        (SEMICOLONS.replace("0,75", "1.750"), "decimals or thousands"),
        (SEMICOLONS.replace(";3;", ";1.200;"), "row 4: 'speed' is '1.200'.*decimals or thousands.*decimal="),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("1,2,3\n4,5,6\n", "no row of column names"),
        ("", "no row of column names"),
        ("run,angle,speed,torque\n", "has no rows"),
        ("run,angle,speed,torque,time\na,1,1,1,0\na,1,1,1,\n", "row 3: 'time' is empty"),
        ("run,angle,speed,torque,time\na,1,1,1,0\na,1,1,1,#REF!\n", "row 3: 'time' is '#REF!'"),
    ],
)
def test_a_fault_names_its_file_row_and_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "times", [[0, 1, 2, 4, 5], [0, 0.1, 0.21, 0, 0.1], [f"2026-01-01 10:00:0{x}" for x in "01256"]]
)
def test_a_gap_in_time_names_its_row(tmp_path, times):
    pd.DataFrame({"Time": times, "x": np.arange(5) / 2}).to_csv(path := tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match="log.csv, row 5: there is a gap"):
        wb.read_episodes(path)
    assert wb.read_episodes(path, time=False)[0].observations.tolist() == [0, 0.5, 1, 1.5, 2]


def test_which_row_an_action_leads_to_and_that_a_last_prize_is_kept(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("x,action,reward,terminated\n0,1,0,false\n1,2,0,FALSE\n2,1,5,True\n7,2,1,0\n8,2,2,0\n", "utf-8")
    won, cut = wb.read_episodes(path)
    assert (won.observations.tolist(), won.actions.tolist(), won.rewards.tolist()) == (
        [0, 1, 2, 2],
        [1, 2, 1],
        [0, 0, 5],
    )
    assert won.terminated and not cut.terminated and cut.rewards.tolist() == [1] and won.actions.dtype == np.int64
    won, cut = wb.read_episodes(path, action_leads_to="same row")
    assert (won.observations.tolist(), won.actions.tolist(), won.rewards.tolist()) == ([0, 1, 2], [2, 1], [0, 5])


def test_parquet_and_npz(tmp_path):
    seen, actions = np.arange(12.0).reshape(4, 3), np.arange(8).reshape(4, 2) / 3
    table = pd.DataFrame({"state": list(seen), "action": list(actions), "reward": [1, 2, 3, 4]}, index=[5, 7, 8, 9])
    table.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "b.npz", observations=seen, actions=actions[:3], rewards=[1, 2, 3], note="text")
    episodes = wb.read_episodes(tmp_path)
    assert len(episodes) == 2
    for episode in episodes:
        assert np.array_equal(episode.observations, seen) and np.array_equal(episode.actions, actions[:3])
        assert episode.rewards.tolist() == [1, 2, 3]
    np.savez(tmp_path / "b.npz", observations=seen, actions=actions[:2])
    with pytest.raises(ValueError, match="b.npz, row 2: 'actions' ends here"):
        wb.read_episodes(tmp_path)
    table.assign(state=[[1.0], [2.0], [3.0, 4.0], [5.0]]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="a.parquet, row 2: 'state' does not have the 1 values"):
        wb.read_episodes(tmp_path)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "a.npz", observations=np.array([Trap(), Trap()]))
    with pytest.raises(ValueError, match="plain arrays"):
        wb.read_episodes(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_videos_gifs_and_frames_with_their_actions(tmp_path):
    write_video(tmp_path / "clip1.MP4", frames(11))
    pictures = list(map(Image.fromarray, frames(11)))
    pictures[0].save(tmp_path / "clip2.gif", save_all=True, append_images=[pictures[1], *pictures[1:10]], duration=50)
    (folder := tmp_path / "clip10").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"frame{number}.png")
    (folder / ".DS_Store").touch()
    for path, rows in (tmp_path / "clip1.csv", 11), (tmp_path / "clip2.CSV", 10), (folder / "keys.csv", 10):
        pd.DataFrame({"action": np.arange(rows) % 3}).to_csv(path, index=False)
    video, gif, numbered = wb.read_episodes(tmp_path, size=(32, 16))
    assert levels(video.observations) == levels(numbered.observations) == list(range(11))
    assert levels(gif.observations) == [0, 1, *range(1, 10)]
    for episode in video, gif, numbered:
        assert episode.observations.shape == (11, 16, 32, 3) and episode.actions.tolist() == [0, 1, 2] * 3 + [0]
    (folder / "frame10.png").unlink(), (folder / "frame9.png").unlink()
    with pytest.raises(ValueError, match="keys.csv has 10 rows.*9 frames"):
        wb.read_episodes(folder)
    (folder / "frame4.png").unlink()
    with pytest.raises(ValueError, match="gap between .*frame3.png and frame5.png"):
        wb.read_episodes(folder)
    (tmp_path / "clip1.MP4").rename(folder / "clip1.MP4")
    with pytest.raises(ValueError, match="not frames alone.*away from clip1.MP4"):
        wb.read_episodes(folder)


def test_a_video_takes_the_memory_of_its_small_frames_and_too_much_is_refused(tmp_path):
    write_video(path := tmp_path / "big.mkv", frames(100, (480, 640)))
    tracemalloc.start()
    (episode,) = wb.read_episodes(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(episode) == 99 and peak < 5e6
    np.savez_compressed(tmp_path / "bomb.npz", observations=np.zeros((1000, 1000)))
    for name in "big.mkv", "bomb.npz":
        with pytest.raises(MemoryError, match=f"{name}.*limit_gib"):
            wb.read_episodes(tmp_path / name, limit_gib=0.001)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a.parquet", "a.npz", "a.xlsx", "a.csv.gz", "a.doc"])
def test_a_damaged_or_unknown_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"not what it says" * 9)
    with pytest.raises(ValueError, match=name):
        wb.read_episodes(tmp_path / name)


def test_every_frame_is_read_once(tmp_path):
    write_video(tmp_path / "a.mp4", frames(12), options={"movflags": "frag_keyframe"})
    first, *rest = map(Image.fromarray, frames(12))
    first.save(tmp_path / "b.gif", save_all=True, append_images=rest, duration=[20, 30] * 6)  # 40 frames a second
    assert [levels(episode.observations) for episode in wb.read_episodes(tmp_path)] == [list(range(12))] * 2
    (tmp_path / "c.mp4").touch()
    with pytest.raises(ValueError, match="c.mp4 is empty"):
        wb.read_episodes(tmp_path)


def test_a_playlist_cannot_bring_in_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", frames(5))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n", "utf-8")
    with pytest.raises(ValueError, match="no video"):
        wb.read_episodes("list.mp4")


@pytest.mark.parametrize(
    "camera, wrist", [("observation.images.top", "observation.images.wrist"), ("image", "wrist"), ("top", "image")]
)
def test_lerobot(tmp_path, camera, wrist):
    kinds = {camera: "video", wrist: "image", "observation.state": "float32", "action": "float32"}
    info = dict(codebase_version="v3.0", fps=10, total_frames=9, features={k: {"dtype": x} for k, x in kinds.items()})
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    write_video(tmp_path / f"videos/{camera}/chunk-000/file-000.mp4", frames(9))
    stills = [(Image.fromarray(x).save(file := io.BytesIO(), "png"), file.getvalue())[1] for x in frames(9)]
    steps = np.array([0, 1, 2, 3, 0, 1, 2, 3, 4])
    data = {"episode_index": [0] * 4 + [1] * 5, "frame_index": steps, "timestamp": np.float32(steps / 10)}
    data |= {"observation.state": [[x, -x] for x in np.arange(9.0)], "action": [[x / 7, 0] for x in range(9)]}
    data |= {wrist: [{"bytes": x, "path": None} for x in stills], "index": range(9), "task_index": 0}
    places = {"chunk_index": 0, "file_index": 0, "from_timestamp": [0, 0.4], "to_timestamp": [0.4, 0.9]}
    about = {"episode_index": [0, 1], "tasks": [["a"], ["a", "b"]]} | {
        f"videos/{camera}/{k}": x for k, x in places.items()
    }
    for name, columns in ("data", data), ("meta/episodes", about):
        (tmp_path / name / "chunk-000").mkdir(parents=True)
        pd.DataFrame(columns).to_parquet(tmp_path / name / "chunk-000" / "file-000.parquet")
    (tmp_path / "meta/info.json").write_text(json.dumps(info), "utf-8")
    first, second = wb.read_episodes(tmp_path)
    assert len(first) == 3 and second.observations.keys() == kinds.keys() - {"action"}
    assert levels(second.observations[camera]) == levels(second.observations[wrist]) == [4, 5, 6, 7, 8]
    assert second.observations["observation.state"][0].tolist() == [4, -4] and second.actions[0].tolist() == [4 / 7, 0]
    (tmp_path / "meta/info.json").write_text(json.dumps(info | {"video_path": "../x.mp4"}), "utf-8")
    with pytest.raises(ValueError, match="outside"):
        wb.read_episodes(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1"))
    seen = [env.reset(seed=0)[0]]
    while not (step := env.step(1))[2]:
        seen.append(step[0])
    env.create_dataset("cart/push-v0")
    (episode,) = wb.read_episodes(tmp_path / "cart" / "push-v0")
    assert np.array_equal(episode.observations[:-1], seen) and episode.terminated and episode.actions.all()


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore")
def test_minari_with_frames_and_text(tmp_path, monkeypatch, data_format):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (48, 80, 3), np.uint8), goal=gym.spaces.Text(9))
    seen = {"camera": frames(4).copy(), "goal": ["key", "key", "door", "door"]}
    steps = dict(actions=[0, 1, 0], rewards=[0.0, 0.0, 1.0], terminations=[False, False, True], truncations=[False] * 3)
    buffer = minari.data_collector.EpisodeBuffer(observations=seen, infos={}, **steps)
    spaces = dict(observation_space=space, action_space=gym.spaces.Discrete(2))
    minari.create_dataset_from_buffers("maze-v0", [buffer], data_format=data_format, **spaces)
    (episode,) = wb.read_episodes(tmp_path / "maze-v0", size=16)
    assert episode.observations["camera"].shape == (4, 16, 16, 3) and levels(episode.observations["camera"])[3] == 3
    assert episode.observations["goal"].tolist() == seen["goal"]
    assert wb.Experiment.from_data(episode, 0, **TINY).agent.observations.shapes["goal"] == (2,)
