import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained
from workbench.models.quick.settings import PRESET
from workbench.runs import increments
from workbench.runs.folder import RunFolder

FLAGS = ("is_first", "is_last", "is_terminal")


@pytest.mark.parametrize(("env", "envs"), [("CartPole-v1", 3), ("ALE/Pong-v5", 1), (nested_pendulum, 1)])
def test_everything_comes_back(env, envs, tmp_path):
    exp = tiny(env, folder=tmp_path, envs=envs, replay_size=45, train_ratio=1)
    for _ in range(4):  # the ring wraps between saves
        exp.train(steps=24, progress=False)
    loaded = wb.Experiment.load(tmp_path, env=env if callable(env) else None, device="cpu")
    assert (loaded.steps, loaded.updates, loaded.settings) == (exp.steps, exp.updates, exp.settings)
    assert same_weights(loaded, exp) and loaded.metrics.equals(exp.metrics)
    for name, array in exp.trainer.replay.arrays.items():
        np.testing.assert_array_equal(loaded.trainer.replay.arrays[name], array, name)
    assert len(list(tmp_path.glob("steps*"))) <= 3 and len(list(tmp_path.glob("state*"))) == 1

    for each in exp, loaded:
        each._run.folder = None
        each.train(steps=24, progress=False)
    assert same_weights(loaded, exp) and loaded.updates == exp.updates


LIVES = dict(env_options=dict(terminal_on_life_loss=True, max_episode_steps=70), train_ratio=0.5)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", dict(train_ratio=0.5)),
        ("CartPole-v1", dict(train_ratio=1, envs=3)),
        ("FrozenLake-v1", dict(train_ratio=16)),
        ("ALE/Pong-v5", dict(image_net="conv", gain=None)),
        ("ALE/Breakout-v5", LIVES),
    ],
)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_resuming_gives_the_weights_of_one_go_bit_for_bit(env, settings, tmp_path):
    trained(env, 17, folder=tmp_path, **settings).close()
    wb.Experiment.load(tmp_path, device="cpu").save()  # before its environments have caught up
    resumed, whole = wb.Experiment.load(tmp_path, device="cpu"), trained(env, 40, **settings)
    resumed.train(updates=23, progress=False)
    assert same_weights(resumed, whole)
    assert resumed.metrics.score.dropna().tolist() == whole.metrics.score.dropna().tolist()


@pytest.mark.slow
def test_resuming_at_every_step(tmp_path):
    options = dict(env_options={"max_episode_steps": 5}, envs=2)
    for _ in range(30):
        resumed = tiny(folder=tmp_path, **options)
        resumed.train(steps=1, progress=False)
    whole = tiny(**options)
    whole.train(steps=30, progress=False)
    assert whole.updates and same_weights(resumed, whole)


def test_an_environment_that_cannot_be_restored_is_truncated(tmp_path):
    def noisy():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: np.random.default_rng().random())

    tiny(noisy, folder=tmp_path).train(steps=30)
    exp = wb.Experiment.load(tmp_path, noisy)
    with pytest.warns(UserWarning, match="ends as truncated"):
        exp.train(steps=5)
    flags = [exp.trainer.replay.arrays[name][0, :37].nonzero()[0].tolist() for name in FLAGS]
    assert flags == [[0, 31], [30], []]


@pytest.mark.slow
def test_a_save_costs_what_is_new(tmp_path):
    exp = tiny("pong", folder=tmp_path, train_ratio=0.2, image_net="conv")
    exp.train(steps=600, progress=False)
    before = {path.name: path.stat() for path in tmp_path.iterdir()}
    exp.train(steps=30, progress=False)
    for kind in "steps", "latents":
        old, new = sorted(tmp_path.glob(f"{kind}*"))
        assert old.stat().st_mtime_ns == before[old.name].st_mtime_ns
        assert new.stat().st_size < old.stat().st_size / 8


KILLED = """
import sys
from tests.common import tiny
exp = tiny(folder=sys.argv[1], save_every=1e-3, log_every=1, envs=2)  # most of its time goes on saves
exp.train(updates=1, progress=False)
print(flush=True)
exp.train(seconds=600, progress=False)
"""


@pytest.mark.slow
def test_killed_at_random_moments(tmp_path):
    updates = 0
    for delay in np.random.default_rng(0).uniform(0, 0.4, 8):
        command = [sys.executable, "-c", KILLED, tmp_path]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline()
                wb.Experiment.load(tmp_path)  # a reader beside the writer
                time.sleep(delay)
            finally:
                process.kill()
        exp = wb.Experiment.load(tmp_path, device="cpu")
        assert exp.updates > updates
        updates = exp.updates
        assert exp.metrics.dropna(subset="loss")["update"].tolist() == list(range(1, updates + 1))
        assert not exp.metrics.duplicated(["step", "update"]).any()
    assert same_weights(exp, trained(updates=updates, envs=2))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["steps-000002-1.safetensors", "state-000002.safetensors", "metrics-000002.json"])
def test_a_full_disk_loses_nothing(name, tmp_path):
    exp = trained(folder=tmp_path)
    files = set(tmp_path.iterdir())
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left.*previous save is whole"):
        exp.train(updates=3)
    assert set(tmp_path.iterdir()) == files
    assert (wb.Experiment.load(tmp_path).updates, exp.updates) == (5, 8)
    exp.save()
    assert same_weights(wb.Experiment.load(tmp_path), exp)


def test_a_run_saved_on_a_gpu_opens_on_a_cpu(tmp_path):
    """The only trace of the device in a run is the name of the sampler's state."""
    exp = trained(folder=tmp_path)
    folder, name = RunFolder(tmp_path), "state-000001.safetensors"
    tensors = safetensors.torch.load(folder.read(name))
    del tensors["sampler/cpu"]
    tensors["sampler/cuda"] = torch.zeros(16, dtype=torch.uint8)
    folder.commit(folder.index | {"files": folder.index["files"] | folder.write(name, safetensors.torch.save(tensors))})
    loaded = wb.Experiment.load(tmp_path)
    assert "cpu" not in json.dumps(folder.index["settings"]) and same_weights(loaded, exp)
    loaded.train(updates=1)


def test_the_same_call_carries_on_and_another_shows_the_difference(tmp_path):
    first = trained(folder=tmp_path, lr=1e-3)
    again = tiny("cartpole", folder=tmp_path, lr=1e-3)
    assert again.updates == 5 and same_weights(first, again)
    with pytest.raises(ValueError, match="lr .*saved 0.001, now 0.01"):
        tiny(folder=tmp_path, lr=1e-2)
    with pytest.raises(ValueError, match="saved 'CartPole-v1', now 'Acrobot-v1'"):
        tiny("Acrobot-v1", folder=tmp_path, lr=1e-3)
    again.train(updates=1)
    with pytest.raises(RuntimeError, match="has changed"):
        first.train(updates=1)
    assert wb.Experiment.load(tmp_path).updates == 6


def test_one_writer_many_readers_and_a_rerun_takes_over(tmp_path):
    exp, running = trained(folder=tmp_path), threading.Event()
    thread = threading.Thread(target=lambda: exp.train(seconds=600, progress=False, callback=running.set))
    thread.start()
    running.wait()
    try:
        with pytest.raises(RuntimeError, match="Another experiment is writing"):
            wb.Experiment.load(tmp_path).train(updates=1)
        with pytest.raises(ValueError, match="different run"):
            tiny(folder=tmp_path, lr=0.5)
        assert thread.is_alive()
        again = tiny(folder=tmp_path)
        assert (again.steps, again.updates) == (exp.steps, exp.updates)
        again.train(updates=1)
    finally:
        exp.stop()


def test_load_changes_what_can_change(tmp_path):
    trained(folder=tmp_path)
    wb.Experiment.load(tmp_path, lr=0.5).save()
    assert wb.Experiment.load(tmp_path).settings.lr == 0.5
    (change,) = RunFolder(tmp_path).index["changes"]
    assert (change["update"], change["lr"][1]) == (5, 0.5)
    with pytest.raises(ValueError, match="cannot change deter"):
        wb.Experiment.load(tmp_path, deter=64)
    with pytest.raises(ValueError, match=r"saved 'vector float32 \[4\]', now 'vector float32 \[6\]'"):
        wb.Experiment.load(tmp_path, env=lambda: gym.make("Acrobot-v1"))
    wb.Experiment.load(tmp_path, env=lambda: gym.make("CartPole-v1")).train(updates=1)
    assert wb.Experiment.load(tmp_path, "CartPole-v1").updates == 6


def test_other_action_bounds_are_another_run(tmp_path):
    trained(lambda: gym.make("Pendulum-v1"), folder=tmp_path)
    with pytest.raises(ValueError, match=r"from \[-2.0\] to \[2.0\]', now .* from \[0.0\]"):
        tiny(lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(1)), folder=tmp_path)


def test_deleted_files_are_written_again_and_the_weights_open_without_them(tmp_path):
    exp = trained(folder=tmp_path / "run")
    next(tmp_path.glob("run/steps*")).unlink()
    with pytest.raises(FileNotFoundError, match="steps-.*replay=False"):
        wb.Experiment.load(tmp_path / "run")
    copy = wb.Experiment.load(tmp_path / "run", replay=False, replay_size=100)
    assert same_weights(copy, exp)
    copy.train(updates=1)  # has no folder, so it cannot overwrite the run
    for damage in lambda: None, lambda: shutil.rmtree(tmp_path / "run"):
        damage()
        exp.save()
        assert wb.Experiment.load(tmp_path / "run").trainer.replay.added == exp.trainer.replay.added


def test_nan_never_replaces_a_save(tmp_path):
    exp = trained(folder=tmp_path)
    exp.agent.critic.head.out.bias.data[0] = np.nan
    with pytest.raises(FloatingPointError):
        exp.train(updates=1)
    assert same_weights(wb.Experiment.load(tmp_path), trained())


def test_a_copy_without_replay(tmp_path):
    exp = trained(nested_pendulum, rescale=False)
    exp.save(tmp_path, replay=False)
    with pytest.raises(ValueError, match="env="):
        wb.Experiment.load(tmp_path)
    with pytest.raises(FileExistsError):
        tiny().save(tmp_path)
    exp.train(updates=1)
    exp.save(tmp_path, replay=False)
    loaded = wb.Experiment.load(tmp_path, nested_pendulum)
    assert same_weights(loaded, exp) and not list(tmp_path.glob("steps*"))
    loaded.train(updates=2)
    assert torch.equal(loaded.agent.encoder.scales[0].mean, exp.agent.encoder.scales[0].mean)


@pytest.mark.parametrize("pattern", ["state*", "steps*", "latents*", "metrics*", "run.json"])
def test_a_damaged_file_is_named(pattern, tmp_path):
    trained(folder=tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        wb.Experiment.load(tmp_path)


def test_folders_that_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved run"):
        wb.Experiment.load(tmp_path)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(FileExistsError, match="new or empty"):
        tiny(folder=tmp_path)
    trained(folder=tmp_path / "run")
    path = tmp_path / "run" / "run.json"
    index = json.loads(path.read_text())
    path.write_text(json.dumps(index | {"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        wb.Experiment.load(path.parent)
    path.write_text(json.dumps(index | {"env": {"name": "this:CartPole-v1", "options": {}}}))
    with pytest.raises(ValueError, match="names a module"):
        wb.Experiment.load(path.parent)


@pytest.mark.parametrize("saves", [1, 2])
def test_a_run_whose_index_is_gone_is_not_overwritten(saves, tmp_path):
    for _ in range(saves):
        exp = trained(folder=tmp_path)
    (tmp_path / "run.json").unlink()
    with pytest.raises(FileExistsError, match="a run's files but no run.json"):
        tiny(folder=tmp_path)
    with pytest.raises(FileExistsError):
        tiny().save(tmp_path)
    exp.save()  # it knows that they are its own
    assert same_weights(wb.Experiment.load(tmp_path), exp)


def test_a_first_save_that_was_cut_short_is_no_obstacle(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.writing():
        folder.write("state-000001.safetensors", b"half")
    assert same_weights(trained(folder=tmp_path), wb.Experiment.load(tmp_path))


def test_a_folder_that_another_has_written_since_is_named_so(tmp_path):
    late = tiny(folder=tmp_path)
    trained(folder=tmp_path)
    with pytest.raises(RuntimeError, match="another experiment has saved there"):
        late.train(updates=1)


def with_rows(folder):
    exp = trained(folder=folder)
    exp.trainer.rows += [{"step": step, "score": 1.0} for step in range(2000)]
    exp.save()
    exp.train(steps=30, progress=False)
    return exp


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-4] + b"oops"])
def test_a_save_rewrites_damaged_files(damage, tmp_path):
    exp = with_rows(tmp_path)
    for pattern in "steps*", "latents*", "metrics*":
        path = min(tmp_path.glob(pattern))
        path.write_bytes(damage(path.read_bytes()))
        exp.save()
        loaded = wb.Experiment.load(tmp_path)
        assert loaded.metrics.equals(exp.metrics)
        np.testing.assert_array_equal(*(each.trainer.replay.arrays["action"][0, :99] for each in (exp, loaded)))


def test_a_save_writes_only_the_new_metrics(tmp_path):
    with_rows(tmp_path)
    exp, old = wb.Experiment.load(tmp_path), min(tmp_path.glob("metrics*"))
    written = old.stat().st_mtime_ns
    for _ in range(3):
        exp.train(steps=10, progress=False)
    first, last = sorted(tmp_path.glob("metrics*"))
    assert first.stat().st_mtime_ns == written and last.stat().st_size < first.stat().st_size / 4
    assert RunFolder(tmp_path).metrics() == exp.trainer.rows


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("[")])
def test_the_rest_opens_without_a_metrics_file(damage, tmp_path):
    exp = with_rows(tmp_path)
    damage(min(tmp_path.glob("metrics*")))
    with pytest.raises((ValueError, FileNotFoundError), match="metrics-.*salvage=True.*replay=False"):
        wb.Experiment.load(tmp_path)
    for way in dict(replay=False), dict(salvage=True):
        with pytest.warns(UserWarning, match="rows of .* are left out"):
            rest = wb.Experiment.load(tmp_path, **way)
        assert same_weights(rest, exp) and rest.trainer.rows == exp.trainer.rows[-len(rest.trainer.rows) :]
    assert rest.trainer.replay.added == exp.trainer.replay.added
    rest.train(updates=1, progress=False)
    assert wb.Experiment.load(tmp_path).metrics.equals(rest.metrics)


@pytest.mark.parametrize("recorded", [True, False])  # format 1 does not record the call
def test_the_same_call_carries_on_from_a_gpu_and_under_a_changed_preset(recorded, tmp_path, monkeypatch):
    def start(preset="quick", **settings):
        return wb.Experiment("CartPole-v1", preset, folder=tmp_path, size="nano", device="cpu", **settings)

    on_gpu = dict(batch_size=64, train_ratio=64, imagine_last=None)  # with the next line, quick as format 1 knew it
    before = start(lr=1e-3, entropy=3e-4, lr_decay=1000, actor_lr_share=0.4, muon_lr=None, **on_gpu)
    before._run.call = {"preset": "quick", "given": ["lr", "seed", "size"]} if recorded else None
    before.save()
    for name, value in dict(horizon=7, units=24, envs=3).items():
        monkeypatch.setitem(PRESET, name, value)
    for _ in range(2):
        (again := start(lr=1e-3)).save()
        assert again.settings == before.settings and again.settings.batch_size == 64
    for other in {}, dict(lr=1e-3, horizon=7), dict(lr=1e-3, preset="paper"):  # the call is recorded by now
        with pytest.raises(ValueError, match="different run"):
            start(**other)


def paying(factor):
    return lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: factor * reward)


@pytest.mark.filterwarnings("ignore:The environment did not repeat")
def test_a_changed_task_is_refused_with_the_ways_on(tmp_path):
    trained(paying(1), folder=tmp_path)
    with pytest.raises(ValueError, match="has changed.*new folder.*load"):
        tiny(paying(2), folder=tmp_path)
    assert tiny(paying(1), folder=tmp_path).updates == 5
    wb.Experiment.load(tmp_path, paying(2), device="cpu").train(updates=1, progress=False)
    assert tiny(paying(2), folder=tmp_path).updates == 6


class Corridor(gym.Env):
    """Two steps to the right in a row lead to the goal."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(4)

    def __init__(self, prize, length):
        self.prize, self.length = prize, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = 0, 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.place, self.time = (self.place + 1) * (action == 1), self.time + 1
        won = bool(self.place == 2)
        return np.float32([self.place]), self.prize * won, won, self.time == self.length, {}


@pytest.mark.parametrize("edit", [dict(prize=2), dict(length=3), dict(length=5)])
@pytest.mark.parametrize("steps", [201, 202])
def test_a_task_whose_games_now_end_otherwise_is_refused(edit, steps, tmp_path):
    def start(prize=1, length=4):
        return tiny(lambda: Corridor(prize, length), folder=tmp_path, envs=2, prefill=1000)

    start().train(steps=steps, progress=False)
    with pytest.raises(ValueError, match="has changed"):
        start(**edit)
    assert start().steps == steps


@pytest.mark.parametrize("seeded", [False, True])
def test_an_environment_with_randomness_of_its_own_still_resumes(seeded, tmp_path):
    class Noisy(gym.RewardWrapper):
        random = np.random.default_rng(0)

        def reset(self, *, seed=None, options=None):
            if seeded and seed is not None:
                self.random = np.random.default_rng(seed)
            return self.env.reset(seed=seed)

        def reward(self, reward):
            return self.random.normal()

    def noisy():
        return Noisy(gym.make("Pendulum-v1", max_episode_steps=6))

    trained(noisy, folder=tmp_path)
    exp = tiny(noisy, folder=tmp_path)
    with pytest.warns(UserWarning, match="did not repeat"):
        exp.train(updates=1, progress=False)
    assert exp.updates == 6


def test_latent_states_are_saved_in_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(increments, "BYTES_PER_FILE", 500)
    exp = trained(folder=tmp_path)
    assert len(list(tmp_path.glob("latents-*"))) > 3
    loaded = wb.Experiment.load(tmp_path).trainer.replay
    np.testing.assert_array_equal(loaded.latest("state/deter"), exp.trainer.replay.latest("state/deter"))
