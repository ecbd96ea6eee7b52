"""What the columns and rows of a table mean. In these tables, / separates lines."""

import gzip

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.common import TINY
from workbench import views
from workbench.using.controls import Controls

CLEAN = "episode,x,action,reward/a,0.5,0.25,1/a,1.5,0.5,2/a,2.5,0.75,3"


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", encoding="utf-8", **keywords):
        (tmp_path / name).write_text(text.replace("/", "\n").replace("|", "/"), encoding)
        return wb.read_episodes(tmp_path / name, **keywords)

    return read


def is_clean(episodes):
    (episode,) = episodes
    found = episode.observations.tolist(), episode.actions.tolist(), episode.rewards.tolist()
    return found == ([0.5, 1.5, 2.5], [[0.25], [0.5]], [1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "# " + CLEAN,
        "# Logged by a script/# " + CLEAN,
        "rate,100/operator,Ann/" + CLEAN,
        CLEAN.replace("reward", "Reward (pts)"),
        CLEAN.replace("reward", '"Reward/[pts]"'),
        CLEAN.replace(",x,", ',"Level of/the tank",'),
        CLEAN.replace(",", ";").replace(".", ",").replace(";x;", ";Level, m;"),
        CLEAN.replace("reward", "reward,Log book").replace(",2/", ',2,"door open; 2 min"/'),
        CLEAN.replace("reward", "reward,Remarks").replace("/a,", ",ok/a,").replace("Remarks,ok", "Remarks") + ",ok",
        "episode,time,x,action,reward/a,2,2.5,0.75,3/a,1,1.5,0.5,2/a,0,0.5,0.25,1",
        "Time (s),x,action,reward/0.2,2.5,0.75,3/0.1,1.5,0.5,2/0,0.5,0.25,1",
        "action.x,x,action,action.y,reward/9,0.5,0.25,9,1/9,1.5,0.5,9,2/9,2.5,0.75,9,3",
    ],
)
def test_it_reads_as_the_clean_file(read, text):
    assert is_clean(read(text))


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("reward", "reward/id,m,V,pts"), "row 2: 'x' is 'm', not a number"),
        ("time,x,action/s,m,V/0,1,2/1,2,3/2,3,4", "row 2: 'x' is 'm'"),
        (CLEAN + "/Total,4.5,1.5,6", "row 5: 'Total' marks a summary"),
        ("mode,x/on,1/off,2/on,3/Total,6", "row 5: 'Total' marks a summary"),
        ("x,y/5 kg,1/6 kg,2/5 kg,3", "row 2: 'x' is '5 kg'"),
        ("episode,x/0,1/0,2/1,3/1,4/0,5/0,6/1,7/1,8", "row 6: the 'episode' 0 comes back.*time="),
        ("episode,step,x/0,0,1/0,1,2/1,0,3/1,1,4/0,0,5/0,1,6", "gap or a repeat"),
        ("episode,time,x/a,0,1/a,0.02,2/a,0.04,3/b,0,4/b,0.1,5", "time step of episode 1.* 0.1, but.* 0.02"),
        ("episode,step,time,x/a,0,0,1/a,1,0.02,2/b,0,0,4/b,1,0.1,5", "time step"),
        ("Date,x/3|9|2024,1/3|10|2024,2/3|11|2024,3", "row 2: 'Date' is '3/9/2024'.*dayfirst="),
        ("Date,x/2024-03-09,1/2024-03-10,2/soon,3", "row 4: 'Date' is 'soon', not a date"),
        ("x,action/1,on/2,/3,off/4,on", "row 3: 'action' is empty"),
        ("x,Reward (a),Reward (b)/1,2,3/4,5,6", "Choose one with rewards="),
    ],
)
def test_it_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_every_format_and_a_dataframe(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5], "action": [0.25, 0.5, 0.75], "reward": [1, 2, 3]})
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    frame.to_csv(tmp_path / "b.csv.gz")
    frame.to_csv(tmp_path / "c.txt", sep="\t", index=False)
    np.savetxt(tmp_path / "d.txt", frame, header="x action reward")
    (tmp_path / "README.txt").write_text("Four logs of the tank,\nfrom 2024.\n", "utf-8")
    episodes = [*wb.read_episodes(tmp_path), *wb.read_episodes(frame)]
    assert len(episodes) == 5 and all(is_clean([episode]) for episode in episodes)
    frame.loc[1] = np.nan
    with pytest.raises(ValueError, match="The DataFrame, row 1: 'x' is empty"):
        wb.read_episodes(frame)
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"x\n" + b"1\n" * 10**6))
    with pytest.raises(MemoryError, match="limit_gib"):
        wb.read_episodes(tmp_path / "b.csv.gz", limit_gib=0.001)


def test_columns_are_matched_by_name(read, tmp_path):
    (first,) = read("x,y,action_steer,action_gas/0,1,0.1,7.5/1,2,0.2,8.5", "a.csv")
    (second,) = read("Y,X,action_gas,action_steer/1,5,7.5,0.1/2,6,8.5,0.2", "b.csv")
    for episode in wb.read_episodes(tmp_path):
        assert episode.actions.tolist() == [[0.1, 7.5]] and episode.observations["y"].tolist() == [1, 2]
        assert episode.columns == {"actions": ["action_steer", "action_gas"]}
    (second,) = read("x,y,action_gas,action_steer/0,1,7.5,0.1/1,2,8.5,0.2", "b.csv")
    exp = wb.Experiment.from_data([first, second], 0, **TINY)
    assert exp.agent.actions.space.high[0] < 1 and np.array_equal(exp.encode(first), exp.encode(second))
    read("x,y,action_gas,action_brake/0,1,7.5,0.1/1,2,8.5,0.2", "b.csv")
    with pytest.raises(ValueError, match="b.csv has the actions.*action_brake.*a.csv has"):
        wb.read_episodes(tmp_path)


@pytest.mark.parametrize(
    "text, terminated",
    [
        ("x,reward,done/0,-1,0/1,-1,0/2,100,1", False),
        ("x,reward,terminated/0,-1,0/1,-1,0/2,100,1/3,100,1", True),
        ("x,reward,terminated/0,-1,0/1,-1,0/2,100,1/3,100,1/0,-1,0/1,-1,0/2,100,1/3,100,1", True),
        ("x,action,reward,done/0,1,-1,0/1,1,-1,0/2,1,100,0/3,,0,1", False),
        ("episode,x,next.reward,next.done,next.success/0,0,-1,0,0/0,1,-1,0,0/0,2,100,1,1", True),
        ("episode,x,next.reward,next.done,next.success/0,0,-1,0,0/0,1,-1,0,0/0,2,100,1,1/0,3,100,1,1", True),
    ],
)
def test_the_last_reward_is_paid_once(read, text, terminated):
    for episode in read(text):
        assert episode.rewards.tolist() == [-1, -1, 100] and episode.terminated == terminated


def test_each_kind_of_ending_cuts_an_episode(read):
    episodes = read("x,reward,done,truncated/0,1,0,0/1,2,1,0/2,3,0,0/3,4,1,1/4,5,0,0/5,6,0,1/6,7,0,0/7,8,0,0")
    assert [episode.rewards.tolist() for episode in episodes] == [[1, 2], [3], [5], [7]]


@pytest.mark.parametrize(
    "actions, discrete",
    [("20.0 30.0 40.0 50.0", False), ("20 30 40 50", False), ("0.0 1.0 2.0 1.0", False)]
    + [("0 2 3 0", True), ("0.0 1.0 1.0 ", True), ("True False True True", True)],
)
def test_only_integers_that_lie_close_are_a_choice(read, actions, discrete):
    (episode,) = read("x,action/" + "/".join(f"1,{action}" for action in actions.split(" ")))
    assert (episode.actions.shape, episode.actions.dtype) == (((3,), np.int64) if discrete else ((3, 1), float))


@pytest.mark.parametrize("one, other", [("Lauf Ä", "Lauf Ö"), ("1.1", "1.10")])
def test_labels_that_differ_are_other_episodes(read, one, other):
    episodes = read(f"episode,x/{one},1/{one},2/{other},3/{other},4", encoding="cp1252")
    assert [episode.observations.tolist() for episode in episodes] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "style, keywords",
    [(x, {}) for x in ["%Y-%m-%d", "%d.%m.%Y", "%m|%d|%Y", "%d|%m|%y", "%d %b %Y", "%d-%b-%y", '"%B %d, %Y"']]
    + [("%Y-%m-%dT01:00:00+01:00", {}), ("%Y|%m|%d 00:00", {"time": "when"})],
)
def test_dates_order_the_rows(read, style, keywords):
    days = pd.date_range("2024-03-09", periods=5)
    (episode,) = read("When,x/" + "/".join(f"{day:{style}},{day.day}" for day in days[::-1]), **keywords)
    assert episode.observations.tolist() == [9, 10, 11, 12, 13] and np.array_equal(episode.times, days)
    assert np.array_equal(episode.part(1, 3).times, days[1:4])


def test_other_forms_of_time(read):
    (episode,) = read("Date,x/3|9|2024,1/3|10|2024,2", dayfirst=True)
    assert np.array_equal(episode.times, pd.to_datetime(["2024-09-03", "2024-10-03"]))
    hours = pd.date_range("2024-03-09 23:00", periods=3, freq="h")
    (joined,) = read("Date,Time,x/9|3|2024,23:00,1/10|3|2024,00:00,2/10|3|2024,01:00,3")
    (indexed,) = wb.read_episodes(pd.DataFrame({"x": [1, 2, 3]}, hours))
    assert np.array_equal(joined.times, hours) and np.array_equal(indexed.times, hours)
    assert read("time,x/23:59:59,1/00:00:00,2/00:00:01,3")[0].times.tolist() == [86_399, 86_400, 86_401]


def test_text_is_classes_whatever_its_case(read):
    (episode,) = read("mode,action/auto,left/AUTO,right/auto, left/manual,")
    assert episode.observations.tolist() == ["auto"] * 3 + ["manual"]
    assert episode.actions.tolist() == ["left", "right", "left"]


def test_an_unclear_mark_is_settled_by_decimal(read):
    assert read('x,y/"1,250",1/"2,500",2', decimal=".")[0].observations["x"].tolist() == [1250, 2500]
    assert read('x,y/"1,250",1/"2,500",2', decimal=",")[0].observations["x"].tolist() == [1.25, 2.5]
    assert read("x;y/1.250,5;1/2,5;2", decimal=",")[0].observations["x"].tolist() == [1250.5, 2.5]


@pytest.mark.parametrize("actions", [["pump"], ["pump", "valve"]])
def test_names_and_times_come_back_from_a_saved_run(tmp_path, actions):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"episode": np.arange(90) // 30, "Date": pd.date_range("2024-01-01", periods=90, freq="h")})
    frame = frame.assign(level=random.normal(size=90), reward=1.0, valve=random.normal(size=90))
    frame = frame.assign(pump=random.choice(["on", "off"], 90), door=random.choice(["open", "shut", "None"], 90))
    exp = wb.Experiment.from_data(wb.read_episodes(frame, ["level", "door"], actions), folder=tmp_path, **TINY)
    exp.train(updates=2, progress=False)
    loaded = wb.Experiment.load(tmp_path)
    (ours,), (theirs,) = loaded.validation, exp.validation
    assert np.array_equal(ours.times, theirs.times) and ours.times.dtype.kind == "M" and ours.columns == theirs.columns
    np.testing.assert_equal((ours.observations, ours.actions), (theirs.observations, theirs.actions))

    def plan(*pump):
        return {"pump": list(pump), "valve": [0.0] * len(pump)} if actions[1:] else list(pump)

    assert set(loaded.imagine(ours, 5, actions=plan("on", "off")).observations["door"]) <= {"open", "shut", "None"}
    with pytest.raises(ValueError, match="Unknown class 'of'. Did you mean 'off'"):
        loaded.imagine(ours, 5, actions=plan("of"))
    assert (env := loaded.as_env()).reset(seed=0)[0]["door"] in env.observation_space["door"]
    assert Controls(loaded)[0].choices == ["off", "on"]
    assert np.isfinite(views.dream(loaded, ours).error).all() and views.reconstruction(loaded, ours).relative_error > 0
    assert "rmse/door" in set(wb.report(loaded, horizons=[1]).table.measure)


def test_logs_of_different_rates_that_were_read_apart_are_not_pooled():
    logs = [wb.read_episodes(pd.DataFrame({"time": step * np.arange(9), "x": 1.0}))[0] for step in (0.02, 0.1)]
    with pytest.raises(ValueError, match="time step of episode 1 is 0.1"):
        wb.Experiment.from_data(logs, **TINY)
