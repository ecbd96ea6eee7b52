import json
import threading

import numpy as np
import pytest
import torch

import workbench as wb
from tests.common import nested_pendulum, same_weights, tiny, trained


@pytest.mark.parametrize(("env", "envs"), [("CartPole-v1", 3), ("ALE/Pong-v5", 1), (nested_pendulum, 1)])
def test_everything_comes_back(env, envs, tmp_path):
    exp = tiny(env, folder=tmp_path, envs=envs, replay_size=45, train_ratio=1)
    for _ in range(4):  # the ring wraps between saves
        exp.train(steps=24, progress=False)
    loaded = wb.Experiment.load(tmp_path, env=env if callable(env) else None, device="cpu")
    assert (loaded.steps, loaded.updates, loaded.settings) == (exp.steps, exp.updates, exp.settings)
    assert same_weights(loaded, exp) and loaded.metrics.equals(exp.metrics)
    for name, array in exp._trainer.replay.arrays.items():
        np.testing.assert_array_equal(loaded._trainer.replay.arrays[name], array, name)
    assert len(list(tmp_path.glob("frames*"))) <= 3 and len(list(tmp_path.glob("state*"))) == 1

    for trainer in exp._trainer, loaded._trainer:  # the optimiser and the random streams too
        trainer.owed += 8
        trainer.advance()
    assert same_weights(loaded, exp)
    loaded.train(steps=24, progress=False)
    assert loaded.updates - exp.updates == 3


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
        again = tiny(folder=tmp_path)
        assert (again.steps, again.updates) == (exp.steps, exp.updates)
        again.train(updates=1)
    finally:
        exp.stop()


def test_load_changes_what_can_change(tmp_path):
    trained(folder=tmp_path)
    wb.Experiment.load(tmp_path, lr=0.5).save()
    assert wb.Experiment.load(tmp_path).settings.lr == 0.5
    with pytest.raises(ValueError, match="cannot change deter"):
        wb.Experiment.load(tmp_path, deter=64)
    with pytest.raises(ValueError, match=r"saved 'vector float32 \[4\]', now 'vector float32 \[6\]'"):
        wb.Experiment.load(tmp_path, env="Acrobot-v1")


def test_a_copy_without_replay(tmp_path):
    exp = trained(nested_pendulum)
    exp.save(tmp_path, replay=False)
    with pytest.raises(ValueError, match="env="):
        wb.Experiment.load(tmp_path)
    with pytest.raises(FileExistsError):
        exp.save(tmp_path)
    loaded = wb.Experiment.load(tmp_path, nested_pendulum)
    assert same_weights(loaded, exp) and not list(tmp_path.glob("frames*"))
    loaded.train(updates=2)
    assert torch.equal(loaded.agent.encoder.scales[0].mean, exp.agent.encoder.scales[0].mean)


@pytest.mark.parametrize("pattern", ["state*", "frames*", "metrics*", "run.json"])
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
