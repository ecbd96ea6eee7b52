"""Comparing runs. Where a test needs known scores, it writes a run folder with those as its metrics."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import workbench as wb
from tests.common import same_weights, tiny, trained
from tests.studies.scored import FORMAT_1, scored
from workbench.studies import published

REFERENCE = Path(os.environ.get("DREAMER_REFERENCE", Path(__file__).parents[3] / "shared" / "reference"))


def compare(*arguments, **options):
    return wb.compare(*arguments, **options, warn=False)


def write(path, entries):
    path.write_text(json.dumps(entries))
    return path


def curves(task, seeds=5):
    return [{"task": task, "seed": seed, "xs": [400, 800, 1600], "ys": [1, 2, 4]} for seed in range(seeds)]


def test_the_interquartile_mean_ignores_outliers_and_the_interval_is_the_bootstraps(tmp_path):
    values = np.array([-1000, 1, 2, 3, 5, 9, 10, 1000])
    for seed, value in enumerate(values):
        scored(tmp_path / str(seed), {50: value - 1, 100: value + 1}, seed=seed)
    study = wb.compare(tmp_path, points=1)
    row = study.table.iloc[0]
    assert (row["seeds"], row["steps"], row["iqm"], study.notes) == (8, 100, (2 + 3 + 5 + 9) / 4, [])
    resampled = np.sort(np.random.default_rng(1).choice(values, (100_000, 8)))[:, 2:6].mean(1)
    assert 0.015 < (resampled <= row["low"]).mean() < 0.04 and 0.015 < (resampled >= row["high"]).mean() < 0.04
    assert study.curves.equals(wb.compare(tmp_path, points=1).curves)


@pytest.mark.parametrize("points", [1, 8, 20])
def test_a_score_is_the_mean_of_the_last_ten_games_as_in_a_sweeps_table(tmp_path, points):
    for seed, usual in enumerate([24, 28]):
        scored(tmp_path / str(seed), dict.fromkeys(range(25, 500, 25), usual) | {500: 64}, seed=seed)
    study = compare(tmp_path, points=points)
    assert study.table["iqm"].item() == study.curves["iqm"].iloc[-1] == pytest.approx((28 + 31.6) / 2)


def test_groups_follow_the_settings_that_differ(tmp_path):
    for seed in range(2):
        for lr in 0.1, 1e-5:
            scored(tmp_path / f"{lr}-{seed}", {100: lr + seed}, seed=seed, lr=lr, save_every=1 + seed)
    scored(tmp_path / "other", {100: 7}, env="Acrobot-v1", lr=0.1, horizon=9)
    with pytest.warns(UserWarning, match="Too few seeds: 1 or 2"):
        table = wb.compare(tmp_path).table
    assert list(table["group"]) == ["lr=1e-05", "lr=0.1", "lr=0.1"] and list(table["seeds"]) == [2, 2, 1]
    assert list(table["iqm"]) == pytest.approx([0.50001, 0.6, 7]) and np.isnan(table["low"][2])
    assert len(compare(str(tmp_path / "0.1-*")).table) == 1
    assert list(compare({"mine": tmp_path / "0.1-0", "yours": [tmp_path / "0.1-1"]}).table["group"]) == [
        "mine",
        "yours",
    ]


def test_many_differences_make_a_short_label_and_a_full_table(tmp_path):
    scored(tmp_path / "a", {10: 1}, lr=1, horizon=1, entropy=1, prefill=1)
    scored(tmp_path / "b", {10: 1}, lr=2, horizon=2, entropy=2, prefill=2)
    table = compare(tmp_path).table
    assert list(table["group"]) == ["prefill=1 (+3 more)", "prefill=2 (+3 more)"] and list(table["lr"]) == [1, 2]


def test_a_run_whose_setting_changed_is_no_seed_of_the_others(tmp_path):
    trained(folder=tmp_path / "a", lr=0.01, muon_lr=None, updates=20).close()
    trained(folder=tmp_path / "b", lr=0.02, muon_lr=None, updates=20, seed=1).close()
    with wb.Experiment.load(tmp_path / "b", lr=0.01) as exp:
        exp.save()
    assert list(compare(tmp_path).table["group"]) == ["earlier=None", f"earlier=lr was 0.02 until step {exp.steps}"]


def test_a_copy_is_not_another_seed(tmp_path):
    shutil.copytree(scored(tmp_path / "a", {10: 1}), tmp_path / "copy")
    study = compare([tmp_path, tmp_path / "a"])
    assert list(study.table["seeds"]) == [1] and "has the settings and seed of" in study.notes[0]


def test_groups_are_read_at_the_same_budget_and_no_curve_outruns_a_seed(tmp_path):
    rising = {step: step for step in range(10, 201, 10)}
    for seed, end in enumerate([200, 100]):
        scored(tmp_path / f"cut-{seed}", {x: y for x, y in rising.items() if x <= end}, seed=seed, lr=1)
    scored(tmp_path / "whole", rising, lr=2)
    study = compare(tmp_path)
    assert list(study.table["steps"]) == [100, 100] and list(study.table["iqm"]) == [55, 55]
    assert list(study.curves.groupby("group")["steps"].max()) == [100, 200]
    assert study.curves["iqm"].max() == 155 and "stops with its shortest" in study.notes[0]


def test_a_stale_or_missing_curve_is_pointed_out(tmp_path):
    scored(tmp_path / "stale", {10: 3, 100: None})
    study = compare(tmp_path / "stale")
    assert list(study.table["iqm"]) == [3] and "the score at 100 steps is the one logged at 10" in study.notes[0]
    scored(tmp_path / "late", {200: 1}, seed=1)
    study = compare(tmp_path)
    assert study.curves.empty and "no curve" in study.notes[0] and not study.figure().axes


def test_by_wall_time(tmp_path):
    rising = {step: step for step in range(10, 201, 10)}
    scored(tmp_path / "fast", rising, seconds_per_step=0.05, lr=1)
    scored(tmp_path / "slow", rising, seconds_per_step=0.1, lr=2)
    table = compare(tmp_path, "seconds", points=40).table
    assert list(table["seconds"]) == [10, 10] and list(table["iqm"]) == [155, 55]


def test_reading_a_live_run_changes_nothing_and_builds_nothing(tmp_path, monkeypatch):
    seen = []

    def look():
        if exp.steps > 61:
            exp.save()
            with monkeypatch.context() as patch:
                patch.delattr("gymnasium.make")
                patch.delattr("torch.nn.Module.__init__")
                seen.append(compare(tmp_path, metric="length").table["steps"][0])

    with tiny(folder=tmp_path / "run") as exp, tiny() as unwatched:
        exp.train(steps=64, progress=False, callback=look)
        unwatched.train(steps=64, progress=False)
    assert sorted(set(seen)) == [62, 63, 64] and same_weights(exp, unwatched)


def test_the_oldest_format_is_read():
    index = json.loads((FORMAT_1 / "run.json").read_text())
    assert list(compare(FORMAT_1).table["steps"]) == [index["counters"]["steps"]]


@pytest.mark.parametrize(
    "env, options, task, given, frames",
    [
        ("ALE/MsPacman-v5", {}, "atari_ms_pacman", None, 4),
        ("PongNoFrameskip-v4", {"frame_skip": 2}, "atari_pong", None, 2),
        ("dm_control/ball_in_cup-catch-v0", {}, "dmc_ball_in_cup_catch", None, 1),
        ("dm_control/reacher-easy-v0", {"action_repeat": 2}, "dmc_reacher_easy", None, 2),
        ("CartPole-v1", {}, " cartpole-v1", 2, 2),
    ],
)
def test_published_frames_become_steps(env, options, task, given, frames, tmp_path):
    scored(tmp_path / "run", {600 // frames: 0}, env=env, options=options)
    path = write(tmp_path / "scores.json", curves(task) + curves("other"))
    study = compare(tmp_path, published=path, frames_per_step=given)
    theirs = study.curves[study.curves["published"]]
    assert list(theirs["steps"] * frames) == [400, 800] and list(theirs["iqm"]) == [1, 2]
    assert list(study.table["iqm"]) == [0, 1.5]


def test_published_scores_are_never_placed_by_a_guess(tmp_path):
    path = write(tmp_path / "scores.json", curves("CartPole-v1") + curves("atari_pong"))
    scored(tmp_path / "pole", {500: 0})
    with pytest.raises(ValueError, match="frames_per_step="):
        compare(tmp_path / "pole", published=path)
    with pytest.raises(ValueError, match="needs x='steps'"):
        compare(tmp_path / "pole", "seconds", published=path, frames_per_step=1)
    for skip in 2, 4:
        scored(tmp_path / f"pong-{skip}", {50: 0}, env="ALE/Pong-v5", options={"frame_skip": skip})
    with pytest.raises(ValueError, match="differ in frame_skip"):
        compare(tmp_path / "pong-*", published=path)
    assert "begin at 100 steps, after your runs end" in compare(tmp_path / "pong-4", published=path).notes[1]
    assert "no scores for Acrobot" in compare(scored(tmp_path / "a", {5: 0}, env="Acrobot-v1"), published=path).notes[0]


def test_the_authors_files(tmp_path):
    if not REFERENCE.exists() and os.environ.get("CI") != "true":
        pytest.skip("the reference data is not part of this repository; set DREAMER_REFERENCE to its folder")
    scored(tmp_path / "reacher", {30_000: 0}, env="dm_control/reacher-easy-v0")
    path = REFERENCE / "dmc_proprio-dreamerv3.json.gz"
    seeds = [
        entry["ys"][2] for entry in json.loads(gzip.decompress(path.read_bytes())) if "reacher_easy" in entry["task"]
    ]
    assert compare(tmp_path / "reacher", published=path).table["iqm"][1] == pytest.approx(np.mean(sorted(seeds)[1:4]))
    scored(tmp_path / "pong", {200_000: 0}, env="ALE/Pong-v5")
    found = compare(tmp_path / "pong", published=REFERENCE / "atari100k-dreamerv3.json.gz").curves
    assert 95_000 < found["steps"][found["published"]].max() <= 100_000


@pytest.mark.parametrize(
    "change, message",
    [
        ({"ys": [1, 2]}, "Curve 2 .* one length"),
        ({"ys": [1, "2,5", 3]}, "ys\\[1\\] must be a valid number, not '2,5'"),
        ({"ys": [None] * 3}, "at least one score"),
        ({"xs": [-1, 2, 3]}, r"xs\[0\] must be greater than or equal to 0"),
        ({"ys": [1, 2, np.inf]}, "infinite"),
        ({"task": None}, "task must be"),
        ({"seed": 0}, "comes twice"),
    ],
)
def test_a_bad_published_curve_is_named(change, message, tmp_path):
    first, second = curves("a", 2)
    with pytest.raises(ValueError, match=message):
        published.read_published(write(tmp_path / "scores.json", [first, second | change]))


def test_published_files_as_they_come(tmp_path, monkeypatch):
    path, entry = tmp_path / "scores", {"task": "a", "seed": 0, "xs": [30, 10, 20], "ys": [3, 1, None]}
    text = json.dumps([entry])
    for data in text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode()):
        path.write_bytes(data)
        assert published.read_published(path)["a"]["(published)"]["0"].to_dict() == {10: 1, 30: 3}
    write(path, [entry | {"method": "Ours"}, entry | {"task": " A", "seed": 1, "method": "Ours "}])
    assert len(published.read_published(path)["a"]["Ours (published)"]) == 2
    monkeypatch.setattr(published, "MOST_BYTES", 1000)
    for data in (
        b"",
        b"task,xs",
        b"{}",
        b"[1]",
        b"[{}]",
        gzip.compress(text.encode())[:30],
        gzip.compress(b" " * 1001 + b"[]"),
    ):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="cannot be read: .* A scores file is"):
            published.read_published(path)


def test_a_csv_label_is_never_a_formula(tmp_path):
    labels = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1"]
    run = scored(tmp_path / "run", {10: -1.5}, env="=env")
    compare(dict.fromkeys([*labels, "lr=-1"], run)).save(tmp_path / "study.csv")
    saved = pd.read_csv(tmp_path / "study.csv")
    assert set(saved["group"]) == {"lr=-1", *(f"'{label}" for label in labels)}
    assert set(saved["env"]) == {"'=env"} and set(saved["iqm"]) == {-1.5}


def test_export(tmp_path):
    study = compare({r"_$\bad{$": scored(tmp_path / "run", {10: 1, 20: 3})})
    for ending in "csv", "png", "pdf", "SVG":
        study.save(tmp_path / "out" / f"study.{ending}")
    assert list(pd.read_csv(tmp_path / "out" / "study.csv")["iqm"]) == [1, 2]
    assert Image.open(tmp_path / "out" / "study.png").width > 600
    figure = study.figure()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[10, 1], [20, 2]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"_$\bad{$, 1 seed"]
    with pytest.raises(ValueError, match="Unknown file ending '.xlsx'"):
        study.save(tmp_path / "study.xlsx")


def test_refusals(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        compare(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="No run is saved"):
        compare(tmp_path)
    with tiny("Pendulum-v1", folder=tmp_path / "early") as exp:
        exp.train(steps=3, progress=False)
    with pytest.raises(TypeError, match="not a Experiment"):
        compare(exp)
    with pytest.raises(ValueError, match="No run has saved a score yet"):
        compare(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'score'"):
        compare(tmp_path, metric="reward")
    with pytest.raises(ValueError, match="Did you mean 'seconds'"):
        compare(tmp_path, "time")
    next((tmp_path / "early").glob("metrics-*")).write_text("[{}]")
    with pytest.raises(ValueError, match="damaged"):
        compare(tmp_path)
