"""Episodes that a user gives are not evicted by more of them, and what is held out stays out."""

import numpy as np
import pytest

import workbench as wb
from tests.common import TINY, tiny


def log(first, length):
    """Each observation is its own number."""
    time = np.arange(first, first + length + 1, dtype=np.float32)
    return wb.Episode(time[:, None], np.sin(time[1:, None]))


def held(exp):
    replay = exp.trainer.replay
    return replay.observations(replay.slots(replay.oldest, replay.added))["observation"].flatten().tolist()


def numbers(episodes):
    return [x for episode in episodes for x in episode.observations.ravel().tolist()]


def test_replay_grows_to_keep_both_logs_and_is_saved_so(tmp_path):
    first, second = log(0, 20_000), log(30_000, 20_000)
    exp = wb.Experiment.from_data(first, validation=0, folder=tmp_path, **TINY)
    exp.train(updates=2, progress=False)
    exp.add_episodes(second)
    exp.save()
    for one in exp, wb.Experiment.load(tmp_path), wb.Experiment.from_data(first, 0, folder=tmp_path, **TINY):
        assert held(one) == numbers([first, second])
        assert np.array_equal(*(x.trainer.replay.arrays["state/deter"] for x in (exp, one)))


def test_beside_an_environment_more_episodes_are_refused_rather_than_evict_earlier_ones():
    exp = tiny("Pendulum-v1", replay_size=300)
    exp.add_episodes(exp.record(200, 0, "random"))
    with pytest.raises(ValueError, match="do not fit.*Nothing was added"):
        exp.add_episodes(exp.record(200, 1, "random"))
    assert exp.trainer.replay.added.sum() == 201


@pytest.mark.parametrize(
    "before, after",
    [
        ([log(100 * n, 50) for n in range(10)], [log(100 * n, 50) for n in range(12)]),  # more runs
        ([log(100 * n, 5) for n in range(10)], [log(100 * n, 8) for n in range(10)]),  # short runs went on
        ([log(0, 1000)], [log(0, 1500)]),  # one log has grown
        ([log(0, 40)], [log(0, 60)]),
        ([log(0, 1000)], [log(900, 600)]),  # a later export begins within it
    ],
)
def test_what_is_held_out_stays_out_and_the_rest_goes_in(before, after, tmp_path):
    wb.Experiment.from_data(before, folder=tmp_path, **TINY).save()
    exp = wb.Experiment.load(tmp_path)
    with pytest.warns(UserWarning) as caught:
        exp.add_episodes(after)
    assert any("held out" in str(warning.message) for warning in caught)
    assert set(held(exp)) == set(numbers(before + after)) - set(numbers(exp.validation))


def test_a_later_log_may_leave_the_range_of_the_first_ones_actions():
    exp = wb.Experiment.from_data(log(0, 100), **TINY)
    exp.add_episodes(wb.Episode(np.zeros((11, 1), np.float32), np.full((10, 1), 3, np.float32)))
    assert exp.trainer.replay.latest("action").max() == pytest.approx(3, rel=0.11)
