"""The command line, in real processes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
import warnings
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb
from tests.common import TINY, same_weights, trained
from workbench.cli import flags, main
from workbench.models.registry import FIELDS

SCRIPT = str(Path(sysconfig.get_path("scripts"), "workbench"))
SMALL = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
MY_ENVS = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Broken(CartPoleEnv):
    def step(self, action):
        raise ValueError("the pole snapped")

class Counted(CartPoleEnv):
    def step(self, action):
        with open("steps", "a") as file:
            file.write(".")
        return super().step(action)

gym.register("Counted-v0", Counted)
gym.register("Mine-v0", CartPoleEnv, max_episode_steps=3)
gym.register("Broken-v0", Broken)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words, code=0):
    result = subprocess.run([SCRIPT, *words.split()], capture_output=True, text=True, timeout=120)
    assert result.returncode == code, result.stderr
    return result


@pytest.fixture
def here(monkeypatch):
    """Runs a command in this process, since each new one takes seconds to import PyTorch."""

    def command(words):
        monkeypatch.setattr(sys, "argv", ["workbench", *shlex.split(words)])
        main()

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    handler = signal.getsignal(signal.SIGTERM)
    yield command
    signal.signal(signal.SIGTERM, handler)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.mark.slow
def test_help_lists_every_setting():
    text = subprocess.check_output([sys.executable, "-m", "workbench", "train", "--help"], text=True)
    assert all(f"--{name.replace('_', '-')} " in text for name in FIELDS)


@pytest.mark.slow
def test_train_carry_on_change_and_evaluate():
    command, folder = f"train cartpole --updates 3 --seed 4 --lr-decay None {SMALL}", "runs/CartPole-v1"
    assert run(command + " --tensorboard").stderr == ""
    assert same_weights(wb.Experiment.load(folder), trained(updates=3, seed=4, lr_decay=None))
    assert "6 updates" in run(command).stdout.splitlines()[-1]
    run(f"train --folder {folder} --lr 1e-5 --steps 1e2 --tensorboard")
    exp = wb.Experiment.load(folder)
    assert (exp.settings.lr, exp.settings.seed, exp.settings.lr_decay) == (1e-5, 4, None)

    events = EventAccumulator(f"{folder}/tensorboard").Reload()
    for name in "score", "loss":
        rows = exp.metrics.dropna(subset=name)
        assert [event.step for event in events.Scalars(name)] == rows.step.tolist()
        assert [event.value for event in events.Scalars(name)] == pytest.approx(rows[name].tolist())

    refusal = run(command, code=1).stderr
    assert "lr" in refusal and "Choose another folder" in refusal and "Traceback" not in refusal
    returns = run(f"evaluate {folder} --episodes 3 --seed 1").stdout
    assert list(map(float, returns.split())) == exp.evaluate(3, seed=1).tolist()


@pytest.mark.slow
def test_the_users_own_environment(tmp_path):
    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    options = "--pixels --env-options sutton_barto_reward=false"
    assert "(image, 64×64×3)" in run(f"train mine --import my_envs --folder run --updates 1 {options} {SMALL}").stdout
    assert run("evaluate run --import my_envs --episodes 2").stdout == "3.0\n3.0\n"
    fault = run(f"train broken --import my_envs --updates 1 {SMALL}", code=1).stderr
    assert 'my_envs.py", line' in fault and "the pole snapped" in fault


@pytest.mark.parametrize(("number", "times", "code"), [(signal.SIGINT, 1, 130), (signal.SIGTERM, 5, 143)])
@pytest.mark.slow
def test_a_signal_saves(number, times, code, tmp_path):
    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    command = [SCRIPT, *f"train counted --import my_envs --folder run --seconds 600 {SMALL}".split()]
    steps = tmp_path / "steps"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: steps.exists() and steps.stat().st_size > 30, process)
            for _ in range(times):
                process.send_signal(number)
                time.sleep(0.005)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, errors) == (code, f"workbench: stopped by {number.name}\n")
    assert wb.Experiment.load("run", env=lambda: wb.make_env("CartPole-v1")).steps == steps.stat().st_size


@pytest.mark.slow
def test_an_interrupted_sweep_saves_and_leaves_no_process(tmp_path):
    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    words = f"sweep counted --import my_envs --grid lr=1e-3,2e-3 --seeds 0 --workers 1 --steps 1e6 {SMALL}"
    steps, options = tmp_path / "steps", dict(stderr=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen([SCRIPT, *words.split()], **options) as process:
        try:
            wait_for(lambda: steps.exists() and steps.stat().st_size > 30, process)
            started = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal or Jupyter sends it
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and errors.endswith("workbench: stopped by SIGINT\n")
    assert started and not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    (index,) = tmp_path.glob("runs/sweep/Counted-v0/lr=0.00?/seed-0/run.json")
    assert json.loads(index.read_text())["counters"]["steps"] == steps.stat().st_size


@pytest.mark.slow
def test_sweep_prints_its_table_and_fails_if_a_run_did():
    for lr in 0.1, 0.2:
        trained(folder=f"runs/sweep/CartPole-v1/lr={lr}/seed-0", lr=lr).close()
    next(Path("runs/sweep/CartPole-v1/lr=0.2/seed-0").glob("metrics-*")).write_text("[]")
    result = run(f"sweep cartpole --grid lr=0.1,0.2 --seeds 0 --steps 10 {SMALL}", code=1)
    rows = [line.split()[:4] for line in result.stdout.splitlines()[1:]]
    assert rows == [["CartPole-v1", "0.1", "0", "finished"], ["CartPole-v1", "0.2", "0", "failed"]]
    assert "is damaged" in result.stderr


def test_repeated_flags_all_count(here):
    options = "--env-options map_name=8x8 --env-options is_slippery=false"
    here(f"train FrozenLake-v1 --folder lake --steps 1 {options} {SMALL}")
    assert json.loads(Path("lake/run.json").read_text())["env"]["options"] == {"map_name": "8x8", "is_slippery": False}
    kinds = "--key-kinds observation=vector --key-kinds"
    here(f"train cartpole --folder pole --steps 1 {kinds} {SMALL}")
    assert wb.Experiment.load("pole").settings.key_kinds == {"observation": "vector"}


def test_counts_may_have_an_exponent_and_seeds_add_up(here, capsys):
    for seed in 3, 10:
        trained(folder=f"runs/sweep/CartPole-v1/default/seed-{seed}", seed=seed).close()
    here(f"sweep cartpole --seeds 3 --seeds 1e1 --steps 1e1 --workers 1e0 --retries 1e1 {SMALL}")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]] == ["3", "10"]
    with pytest.warns(UserWarning, match="cut off at max_steps=3"):
        here("evaluate runs/sweep/CartPole-v1/default/seed-3 --episodes 2e0 --seed 1e3 --max-steps 3e0")
    assert capsys.readouterr().out == "3.0\n3.0\n"


def test_settings_are_literals(here):
    here(f"train cartpole --folder run --steps 1 {SMALL} --prefill 1e3 --gain none --lr-decay 2e3 --graphs false")
    settings = wb.Experiment.load("run").settings
    assert (settings.prefill, settings.gain, settings.lr_decay) == (1000, None, 2000)


@pytest.mark.parametrize("word", ["no", "No", "off", "n", "flase", "'false'", "(False,)"])
def test_a_switch_takes_only_true_or_false(word, here, tmp_path):
    for command in "train frozenlake", "sweep frozenlake":
        with pytest.raises(SystemExit, match="is_slippery must be true or false"):
            here(f'{command} --steps 1 --env-options "is_slippery={word}"')
    assert not list(tmp_path.iterdir())


def test_grid_words():
    words = ["size=1m, 12m", "lr-decay=none,1e3", "horizon=[5, 10]", "env_options={'a': 1, 'b': 2},{}", "lr=0.1,0.01"]
    assert flags.pairs([words], flags.values) == {
        "size": ["1m", "12m"],
        "lr-decay": [None, 1000],
        "horizon": [5, 10],
        "env_options": [{"a": 1, "b": 2}, {}],
        "lr": [0.1, 0.01],
    }


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("sweep cartpole --steps 1 --grid lr", 1, "NAME=VALUE"),
        ("sweep cartpole --steps 1 --grid lr=1e-3, 3e-3", 1, "commas only between values"),
        ("sweep cartpole --steps 1 --grid lr-decay=-1", 1, "lr_decay must be"),
        ("sweep cartpole --steps 1 --grid prefill=1,000", 1, "commas only between values"),
        ("sweep cartpole --steps 1 --grid lr=1 --grid lr=2", 1, "each name once"),
        ("sweep cartpole --steps 1 --seed 3", 1, "Use --seeds"),
        ("train cartpole", 1, "--seconds, --steps or --updates"),
        ("train --steps 1", 1, "Name an environment"),
        ("train cartpol --steps 1", 1, "Did you mean CartPole-v1"),
        ("train Unheard-v0 --steps 1", 1, "--import"),
        ("train my_envs:Maze-v0 --steps 1", 1, "--import my_envs"),
        ("train cartpole --steps 1.5", 1, "steps must be a valid integer"),
        ("train cartpole --steps 1 --lr fast", 1, "lr must be a number"),
        ("train cartpole --steps 1 --preset quik", 1, "Did you mean 'quick'"),
        ("train cartpole --steps 1 --device gpu", 1, "gpu"),
        ("train cartpole --steps 1 --key-kinds obs=image", 1, "Did you mean 'observation'"),
        ("train cartpole --steps 1 --env-options wind", 1, "NAME=VALUE"),
        ("train cartpole --steps 1 --env-options wind=3", 1, "wind"),
        ("train frozenlake --steps 1 --env-options is_slippery=False, map_name=8x8", 1, "not commas"),
        ("train frozenlake --steps 1 --env-options map_name=8x8,is_slippery=false", 1, "not commas"),
        ("train frozenlake --steps 1 --env-options is_slippery=false is_slippery=true", 1, "each name once"),
        ("train pong --steps 1 --env-options clip_reward=no", 1, "clip_reward must be true or false"),
        ("train pong --steps 1 --env-options full_action_space=no", 1, "full_action_space must be true or false"),
        ("train cartpole --steps 1,000", 2, "not one value"),
        ("train cartpole --steps 1 --compile flase", 1, "compile must be"),
        ("train cartpole --steps 1 --import absent", 1, "No module named 'absent'"),
        ("train cartpole --steps 1 --import my_envs.py", 1, "a module's name"),
        ("train cartpole --steps 1 --tensorboard", 1, "dreamer-workbench[tensorboard]"),
        ("train --folder run --steps 1 --pixels", 1, "keeps its --preset, --pixels"),
        ("evaluate nowhere", 1, "no saved run"),
        ("lab", 1, "dreamer-workbench[lab]"),
        ("train cartpole --steps 1 --batchsize 3", 2, "--batch-size"),
        ("evaluate", 2, "FOLDER"),
        ("train cartpole --steps 1 --folder ''", 2, "name is empty"),
        ("sweep cartpole --steps 1 --folder ''", 2, "name is empty"),
        ("evaluate ''", 2, "name is empty"),
        ("lab ''", 2, "name is empty"),
    ],
)
def test_mistakes_get_one_message_and_write_nothing(words, code, message, here, monkeypatch, capsys, tmp_path):
    for absent in "tensorboard", "jupyterlab":
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(SystemExit) as stop:
        here(words)
    if code == 1:
        assert stop.value.code.startswith("workbench: error: ") and message in stop.value.code
    else:
        assert stop.value.code == code and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_values_are_literals_or_text():
    words = ["a=8x8", "b=false", "c=None", "d=(1, 2)", "e=1e-3", "f=x=y", "g='7'"]
    assert flags.pairs([words]) == dict(a="8x8", b=False, c=None, d=(1, 2), e=0.001, f="x=y", g="7")


@pytest.mark.slow
def test_tensorboard_is_written_while_training(monkeypatch, tmp_path):
    monkeypatch.setattr("workbench.runs.tensorboard.EVERY_SECONDS", -1)
    exp, seen = trained(updates=1, folder=tmp_path, tensorboard=True), []

    def look():
        if exp.steps == 90:
            seen.extend(
                event.value for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("score")
            )

    exp.train(steps=90 - exp.steps, progress=False, callback=look)
    scores = exp.metrics.score.dropna().tolist()
    assert scores and seen[: len(scores)] == scores
    with pytest.raises(ValueError, match="Give a folder"):
        trained(tensorboard=True)


@pytest.mark.slow
def test_report_compares_saved_runs(tmp_path):
    for name in "ab":
        trained(folder=tmp_path / name)
    command = [SCRIPT, "report", "a", "b", "--horizons", "1", "3", "--games", "2", "--out", "card.csv", "card.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "score/greedy" in done.stdout, done.stderr
    assert "\nb,error,3," in (tmp_path / "card.csv").read_text("utf-8") and (tmp_path / "card.tex").exists()


@pytest.mark.slow
def test_lab_keeps_edits_and_serves_the_copies_behind_a_token(tmp_path):
    originals = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
    edited = tmp_path / "mine" / originals[0].name
    edited.parent.mkdir()
    edited.write_text("my edits")
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("RUNTIME", "CONFIG", "DATA")}
    command = [SCRIPT, "lab", "mine", "--", "--no-browser", "--allow-root", "--port=0"]
    log = tmp_path / "log"
    with log.open("w") as errors, subprocess.Popen(command, env=os.environ | homes, stderr=errors) as process:
        try:
            address = r"(http://localhost:[1-9]\d*)/\S*token=(\w+)\s"
            url, token = wait_for(lambda: re.search(address, log.read_text()), process).groups()
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            listing = json.load(fetch(f"{url}/api/contents?token={token}", timeout=60))["content"]
            with pytest.raises(urllib.error.HTTPError, match="403"):
                fetch(f"{url}/api/contents", timeout=60)
        finally:
            process.kill()
    assert sorted(entry["name"] for entry in listing) == [*(path.name for path in originals), "models", "pong"]
    assert edited.read_text() == "my edits"
    assert (edited.parent / originals[1].name).read_bytes() == originals[1].read_bytes()
