"""Sweeps on a real Ray, which is slow to start: the first tests share one sweep."""

import functools
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import workbench as wb
from tests.common import TINY, same_weights, tiny
from workbench.runs.folder import RunFolder
from workbench.studies import cluster
from workbench.studies.grid import plan

STEPS = 40
SHARED = TINY | {"save_every": 1e-9, "progress": False}


def ray_processes():
    return [p for p in psutil.Process().children(recursive=True) if "ray" in " ".join(p.cmdline())]


def watched(notes, kill_at=None):
    """An environment, as a notebook cell makes one, that notes what its worker is like."""
    driver = os.getpid()

    class Watched(CartPoleEnv):
        def step(self, action):
            with open(notes / "steps", "a") as file:
                file.write(".")
            if (notes / "steps").stat().st_size == kill_at:
                family = [psutil.Process(driver), *psutil.Process(driver).children(recursive=True)]
                facts = {
                    "threads": torch.get_num_threads(),
                    "reports": os.environ["RAY_USAGE_STATS_ENABLED"],
                    "commands": {p.pid: " ".join(p.cmdline()) for p in family[1:]},
                    "listening": [c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"],
                }
                (notes / "facts").write_text(json.dumps(facts))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    return lambda: gym.wrappers.TimeLimit(Watched(), 7)


def unwatched():
    return gym.wrappers.TimeLimit(CartPoleEnv(), 7)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    notes = tmp_path_factory.mktemp("sweep")

    class Snaps(CartPoleEnv):
        def step(self, action):
            raise KeyError("the pole snapped")

    class Small(torch.nn.Linear):
        def __init__(self, shapes):
            super().__init__(4, 8)

        def forward(self, inputs):
            return super().forward(inputs["observation"])

    gym.register("Registered-v0", lambda: CartPoleEnv(), max_episode_steps=5)
    envs = {"Watched": watched(notes, kill_at=30), "Registered-v0": "registered"}
    arguments = dict(
        grid={"encoder": {"none": None, "Small": Small}}, seeds=[3], steps=STEPS, folder=notes / "runs", **SHARED
    )
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    with pytest.warns(UserWarning, match="2 of 6 runs failed"):
        result = wb.sweep({"Snaps": Snaps, **envs}, **arguments, cpus=2, workers=1)
    assert before[0].items() <= os.environ.items() and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    assert before[1] == signal.getsignal(signal.SIGTERM)
    yield result, notes, envs, arguments
    del gym.registry["Registered-v0"]


@pytest.mark.slow
def test_a_failing_run_is_reported_in_its_row_and_the_rest_finish(swept):
    table = swept[0].table
    assert list(table["env"]) == ["Snaps"] * 2 + ["Watched"] * 2 + ["Registered-v0"] * 2
    assert list(table["encoder"].fillna("")) == ["", "Small"] * 3
    assert list(table["status"]) == ["failed"] * 2 + ["finished"] * 4
    assert list(table["steps"]) == [0] * 2 + [STEPS] * 4
    assert table["error"][0] == "KeyError: 'the pole snapped'" and table["error"][2:].isna().all()
    assert "in step" in swept[0].tracebacks[table["folder"][0]]
    assert list(table["score"][4:]) == [5, 5]  # the registration came along, with its time limit


@pytest.mark.slow
def test_a_killed_worker_resumes_from_its_checkpoint_to_the_same_weights(swept, request):
    result, notes, *_ = swept
    replayed = (notes / "steps").stat().st_size - 2 * STEPS
    assert 0 < replayed <= 22  # the first game, the best and the one under way; starting again would repeat all 30
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with tiny(unwatched, seed=3) as undisturbed, wb.Experiment.load(result.table["folder"][2], unwatched) as loaded:
        undisturbed.train(steps=STEPS, progress=False)
        assert loaded.updates == undisturbed.updates > 0 and same_weights(loaded, undisturbed)


@pytest.mark.slow
def test_the_embedded_ray_keeps_to_loopback_and_leaves_nothing(swept):
    facts = json.loads((swept[1] / "facts").read_text())
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in facts["listening"]]
    assert len(addresses) >= 3 and all(address.is_loopback for address in addresses)
    assert facts["threads"] == 2 and facts["reports"] == "0"
    assert any("gcs_server" in command for command in facts["commands"].values())
    assert not any("dashboard.py" in command for command in facts["commands"].values())
    started = [int(pid) for pid, command in facts["commands"].items() if "ray" in command]
    assert not [pid for pid in started if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


@pytest.mark.slow
def test_finished_runs_are_skipped_without_ray(swept, monkeypatch):
    result, _, envs, arguments = swept
    monkeypatch.setitem(sys.modules, "ray", None)
    again = wb.sweep(envs, **arguments)
    assert list(again) == list(result)[2:] and set(again.table["status"]) == {"finished"}
    with pytest.raises(ImportError, match=r"\.\[ray\]"):
        wb.sweep(envs, **arguments | {"steps": STEPS + 1})
    with pytest.raises(ValueError, match=r"lr \(settings\): saved .*, now 0.5"):
        wb.sweep(envs, **arguments, lr=0.5)


@pytest.mark.slow
def test_comparing_tells_functions_and_parts_apart(swept):
    study = wb.compare(swept[0], warn=False)
    assert list(study.table["env"]) == ["Watched"] * 2 + ["Registered-v0"] * 2
    assert list(study.table["group"]) == ["encoder=None", "encoder=Small"] * 2
    assert "nothing saved yet: 2" in study.notes[0]


@pytest.mark.slow
def test_two_nodes_share_a_grown_sweep(tmp_path, monkeypatch):
    import ray
    from ray.cluster_utils import Cluster

    def meeting():
        """Waits until both nodes have a run, which proves that they work at once."""
        import time

        context = ray.get_runtime_context()
        (tmp_path / f"node-{context.get_node_id()}").write_text(json.dumps(context.get_assigned_resources()))
        for _ in range(1200):
            if len(list(tmp_path.glob("node-*"))) == 2:
                return CartPoleEnv()
            time.sleep(0.1)
        raise TimeoutError

    def dies():
        os.kill(os.getpid(), signal.SIGKILL)

    root = tmp_path / "runs"
    earlier = root / "meeting" / "default" / "seed-0"
    with tiny(CartPoleEnv, folder=earlier) as exp:
        exp.train(steps=25, progress=False)
    grid, scratch = {"lr": [exp.settings.lr, 0.01]}, tempfile.mkdtemp()  # a socket's path must be short
    monkeypatch.setenv("RAY_TMPDIR", scratch)
    with cluster.kept_to_this_machine():
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, num_gpus=1, resources={"TPU": 0}, include_dashboard=False)
            arguments = dict(steps=STEPS, folder=root, address=nodes.address, retries=0, progress=False, **TINY)
            with pytest.raises(ValueError, match="No node fits cpus=2 and gpus=0: there are 1 CPUs and 1 GPUs"):
                wb.sweep(meeting, grid, [0], cpus=2, **arguments)
            with pytest.warns(UserWarning, match="2 of 4 runs failed"):
                table = wb.sweep({"meeting": meeting, "dies": dies}, grid, [0], gpus=0.25, **arguments).table
            assert not ray.is_initialized() and all(node.any_processes_alive() for node in nodes.list_all_nodes())
        finally:
            nodes.shutdown()
    shutil.rmtree(scratch)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("node-*")] == [{"CPU": 1, "GPU": 0.25}] * 2
    assert list(table["steps"]) == [STEPS, STEPS, 0, 0] and "retries=0 are used up" in table["error"][2]
    assert table["folder"][0] == str(earlier) and json.loads((earlier / "run.json").read_text())["number"] == 2
    assert not ray_processes()


def test_a_wrong_address_is_refused_at_once(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for address in f"127.0.0.1:{silent.getsockname()[1]}", "127.0.0.1":
            with pytest.raises(ConnectionError, match="No Ray cluster answers"):
                wb.sweep("cartpole", steps=1, folder=tmp_path, address=address)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_workers_bounds_the_runs_at_once_and_a_missing_folder_says_so(tmp_path):
    import ray

    def counting():
        """Notes how many such runs Ray has room for, and takes away a later run's folder."""
        room = ray.cluster_resources()["CPU"] / ray.get_runtime_context().get_assigned_resources()["CPU"]
        (tmp_path / f"room-for-{room:g}").touch()
        shutil.rmtree(tmp_path / "counting" / "default" / "seed-2", ignore_errors=True)
        return CartPoleEnv()

    with pytest.warns(UserWarning, match="1 of 3 runs failed"):
        table = wb.sweep(counting, steps=1, folder=tmp_path, workers=2, cpus=0.25, **SHARED).table
    assert [path.name for path in tmp_path.glob("room-*")] == ["room-for-2"]
    assert "does not see" in table["error"][2] and not Path(table["folder"][2]).exists()


@pytest.mark.parametrize("module, name", cluster.PRIVATE_TO_RAY)
def test_a_ray_that_cannot_be_kept_to_this_machine_is_refused(module, name, monkeypatch):
    monkeypatch.delattr(f"ray._private.{module}.{name}")
    with pytest.raises(RuntimeError, match=f"has no {module}.{name}"), cluster.kept_to_this_machine():
        pytest.fail("Ray could have started.")


def holding_a_lock():
    lock = threading.Lock()
    return lambda: lock and CartPoleEnv()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(grid={"learning_rate": [1]}), "Did you mean 'lr'"),
        (dict(grid={"lr": [1e-3, -1]}), "lr must be greater than or equal to 0"),
        (dict(grid={"deter": [64, 100]}), "multiple of"),
        (dict(grid={"lr": []}), "lr has no values"),
        (dict(grid={"batch_size": [8, 8.0]}), "Two runs would share"),
        (dict(grid={"seed": [0, 1]}), "Use seeds="),
        (dict(grid={"lr": [1]}, lr=2), "cannot be in the grid too"),
        (dict(grid={"preset": ["quick", "papre"]}), "Did you mean 'paper'"),
        (dict(grid={"encoder": [torch.nn.Identity()]}), "must be a class"),
        (dict(grid=[{"lr": 1}]), "grid must be a valid dict"),
        (dict(grid={"warmup": range(10**12), "prefill": range(10**12)}), "up to 10,000"),
        (dict(seeds=3), "seeds must be a list"),
        (dict(seeds=[1, 1]), "Two runs would share"),
        (dict(seeds=[0.5]), "seed must be a valid integer"),
        (dict(env=["cartpole", "CartPole-v1"]), "Two runs would share"),
        (dict(env=["cartpole", "cartpoel"]), "Unknown environment"),
        (dict(env=[lambda: CartPoleEnv(), lambda: gym.make("Acrobot-v1")]), "its own name, as in env={"),
        (dict(env=CartPoleEnv()), "a name or a function"),
        (dict(env=CartPoleEnv, pixels=True), "given by name"),
        (dict(env=holding_a_lock()), "cannot be sent"),
        (dict(env=[]), "env has no values"),
        (dict(steps=0), "steps must be greater than or equal to 1"),
        (dict(gpus=1.5), "fraction below 1"),
        (dict(device="cuda"), "gpus=0.25"),
        (dict(workers=2, address="auto"), "workers is for this machine"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, message, tmp_path, monkeypatch):
    monkeypatch.delattr(cluster, "connected")
    with pytest.raises((TypeError, ValueError), match=message):
        wb.sweep(**{"env": "cartpole", "steps": 10, "folder": tmp_path / "runs"} | arguments)
    assert not list(tmp_path.iterdir())


def folders(env="cartpole", grid=None, seeds=(0,)):
    return [run.folder for run in plan(env, grid or {}, seeds, Path("nowhere"), {})]


def test_names_do_not_depend_on_spelling_or_order():
    assert folders("CartPole-v1", {"lr": [0.001], "size": ["1m"], "horizon": [5]}) == [
        Path("nowhere/CartPole-v1/horizon=5,lr=0.001,size=1m/seed-0")
    ]
    assert folders(grid={"size": "1M", "horizon": np.array([5.0]), "lr": 1e-3}, seeds=np.arange(1)) == [
        Path("nowhere/CartPole-v1/horizon=5,lr=0.001,size=1m/seed-0")
    ]


def test_any_text_gets_a_folder_of_its_own_inside_the_sweep():
    texts = ["../../up", "/etc", "..", "a/b", "a-b", "a b", "<b>$(x)`y`", "", "é", "x" * 300, "x" * 301, "a\0"]
    paths = folders(dict.fromkeys(texts, CartPoleEnv))
    paths += folders(grid={"env_options": [{"name": text} for text in texts]})
    assert len(set(paths)) == 2 * len(texts)
    for path in paths:
        assert path.resolve().parents[2] == Path("nowhere").resolve() and max(map(len, path.parts)) <= 80


def limited(length):
    def make():
        return gym.make("CartPole-v1", max_episode_steps=length)

    return make


def test_a_dict_names_parts():
    grid = {"encoder": {"small": lambda shapes: None, "large": lambda shapes: None}}
    assert [path.parts[2] for path in folders(grid=grid)] == ["encoder=small", "encoder=large"]


@pytest.mark.parametrize(
    "env, label, name",
    [
        (lambda: gym.make("Acrobot-v1"), "lambda(gym, make, Acrobot-v1)", "lambda-gym,-make,-Acrobot-v1~f884c460"),
        (limited(7), "make(7)", "make-7~7fa62e76"),
        (limited(7), "make", "make"),
    ],
)
def test_a_function_with_no_name_of_its_own_resumes_only_once_it_is_named(env, label, name, tmp_path):
    assert plan(env, {}, [0], tmp_path, {})
    RunFolder(saved := tmp_path / name / "default" / "seed-0").label({"env": label})
    with pytest.raises(ValueError, match=re.escape(f"env={{{label!r}: ...}}")):
        plan(env, {}, [0], tmp_path, {})
    (run,) = plan({label: env}, {}, [0], tmp_path, {"encoder": {"mine": lambda shapes: None}})
    assert run.folder == saved and run.labels["encoder"] == "mine"


def test_names_stay_those_that_saved_sweeps_have():
    envs = [unwatched, CartPoleEnv, functools.partial(gym.make, "Pendulum-v1", g=5)]
    assert [path.parts[1] for path in folders(envs)] == ["unwatched", "CartPoleEnv", "make-Pendulum-v1-,-g=5~b6caa188"]
    grid = {"deter": [None, 64], "key_kinds": [{}]}
    assert [path.parts[2] for path in folders(grid=grid)] == [
        "deter=None,key_kinds=~25e5c48f",
        "deter=64,key_kinds=~b3122549",
    ]


@pytest.mark.parametrize("entropy, reused", [(0.2, True), (0.03, False)])
def test_a_setting_that_leaves_the_grid_takes_the_presets_value(entropy, reused, tmp_path):
    with tiny("Pendulum-v1", folder=tmp_path / "Pendulum-v1" / f"entropy={entropy}" / "seed-0", entropy=entropy) as exp:
        exp.save()
    assert plan("Pendulum-v1", {}, [0], tmp_path, TINY)[0].folder.exists() == reused


def test_an_earlier_run_is_reused_only_for_the_cell_that_it_is(tmp_path):
    with tiny(folder=tmp_path / "CartPole-v1" / "lr=0.01" / "seed-0", lr=0.01) as exp:
        exp.train(steps=5, progress=False)
    grid = {"lr": [0.02, 0.01], "entropy": [0.5, exp.settings.entropy]}
    runs = plan("cartpole", grid, [0, 1], tmp_path, TINY)
    assert [run.folder.exists() for run in runs] == [False] * 3 + [True] + [False] * 4
    assert same_weights(exp, wb.Experiment.load(runs[3].folder))


def test_an_interrupt_shows_one_line_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.studies.cluster.connected", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.sweep("CartPole-v1", steps=10, folder=tmp_path)
    assert caught.value._render_traceback_() == [
        f"Interrupted. The runs are saved in {tmp_path}. Run this again to go on."
    ]
