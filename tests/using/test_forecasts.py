"""Forecasts and their bands, mostly of models whose answers are known."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.common import TINY, nested_pendulum, same_weights, trained
from workbench import views
from workbench.using import inference, open_loop

pytestmark = pytest.mark.filterwarnings("ignore:There are too few")


def walker(noise=lambda x: 0.0, rate=0.0):
    """It adds the action to x, and has a `drift` that training raises at this `rate`, whatever the data say."""

    class Walker(wb.Model):
        defaults = {"gain": None, "reward_gain": None}

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.unused, self.carried = torch.nn.Parameter(torch.zeros(1)), ["observation"]
            self.register_buffer("drift", torch.tensor(-50 * rate))

        def after_update(self, applied):
            self.drift += rate

        def initial(self, rows):
            return {"x": torch.zeros(rows, 1), "seen": torch.zeros(rows, 1)}

        def observe(self, state, action, tokens):
            return {"x": tokens.sign() * tokens.abs().expm1(), "seen": state["seen"] + 1}, {}

        def imagine(self, state, action):
            x, push = state["x"], action * (self.actions.components != [(True, 1)])
            return state | {"x": x + push + self.drift + noise(x) * torch.randn_like(x)}

        def features(self, state):
            return state["x"]

        def loss(self, features, batch):
            return {"none": self.unused.square()}

        def predict_observation(self, features):
            return features

    return Walker


def walks(count, steps, noise=lambda x: 1.0, seed=0):
    random = np.random.default_rng(seed)
    pushes, x = random.choice([-1.0, 1.0], (steps, count, 1)), [random.normal(0, 20, (count, 1))]
    for push in pushes:
        x.append(x[-1] + push + noise(x[-1]) * random.normal(size=(count, 1)))
    return [wb.Episode(np.array(x)[:, run], pushes[:, run]) for run in range(count)]


def of(episodes, validation=0.5, model=None, **keywords):
    return wb.Experiment.from_data(episodes, validation, model=model or walker(), **TINY | keywords)


@pytest.mark.parametrize("model_noise", [0, 0.1, 3])
def test_the_band_has_its_level_whatever_the_spread_of_the_dreams(model_noise):
    exp, episode = of(walks(80, 40), model=walker(lambda x: model_noise)), walks(1, 20, seed=1)[0]
    ahead = exp.forecast(episode, 10, 4, level=0.8)
    expected = episode.observations[10] + episode.actions[10:14].cumsum(0)
    assert ahead.mean == pytest.approx(expected, abs=1e-3 + 0.5 * model_noise) and "too few" not in ahead.note
    width = 2 * 1.28 * np.sqrt([1, 2, 3, 4]) * (1 + model_noise**2 / 16) ** 0.5
    assert (ahead.high - ahead.low).ravel() == pytest.approx(width, rel=0.25)


def test_the_band_is_wide_where_the_dreams_are():
    def noise(x):
        return 0.1 + 2 * (x > 0)

    exp = of(walks(80, 20, noise), model=walker(lambda x: noise(x) / 10))
    calm, wild = (exp.forecast(wb.Episode([[x], [x]], [[1.0]]), actions=[1.0]) for x in (-30.0, 30.0))
    assert wild.high - wild.low > 3 * (calm.high - calm.low)


def test_too_little_held_out_data_is_said_and_none_gives_no_band():
    (log,) = walks(1, 200)
    with pytest.warns(UserWarning, match="too few held-out steps for a 90% band beyond step 4 .*validation=") as caught:
        ahead = of(log, 0.2).forecast(log, actions=np.zeros(80))
    assert caught[0].filename == __file__
    assert "too few" in ahead.note and (np.diff((ahead.high - ahead.low)[40:], axis=0) > 0).all()
    with pytest.warns(UserWarning, match="no band"):
        ahead = of(log, 0).forecast(log, 5)
    assert np.isnan(ahead.low).all() and np.isfinite(ahead.mean).all()
    with pytest.raises(ValueError, match="Only 0 recorded actions follow step 200. Give actions="):
        of(log).forecast(log)


def test_a_log_without_actions_of_a_value_that_is_never_negative():
    rain = np.random.default_rng(0).normal(size=(400, 1)).clip(min=0)
    ahead = of(wb.Episode(rain)).forecast(wb.Episode(np.zeros((3, 1))), steps=3)
    assert (ahead.low == 0).all() and (ahead.high > 1).all()


@pytest.mark.parametrize("times", [pd.date_range("2020-01-01", periods=34, freq="MS"), 0.5 * np.arange(34)])
def test_the_table_carries_on_the_times_and_exports_names_as_text(times, tmp_path):
    log = replace(walks(1, 30)[0], times=times[:31], columns={"observations": ["=$\\level{$"]})
    plan = np.concatenate([log.actions[28:29], -log.actions[29:], np.zeros((3, 1))])
    table = (ahead := of(log).forecast(log, 28, actions=plan)).table
    assert list(table) == ["step", "time", "key", "mean", "low", "high", "actual"]
    assert table.step.tolist() == [29, 30, 31, 32, 33] and table.time.tolist() == list(times[29:])
    assert table.actual[0] == log.observations[29, 0] and table.actual[1:].isna().all()
    assert pd.read_csv(ahead.export(tmp_path / "ahead.csv")).key[0] == "'=$\\level{$"
    assert Image.open(ahead.export(tmp_path / "ahead.png")).width == 900


def test_classes_keep_their_names_and_a_plan_may_be_a_table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(60, 3)), columns=["level", "a", "b"])
    (log,) = wb.read_episodes(frame.assign(door=random.choice(["open", "shut"], 60)), ["level", "door"], ["a", "b"])
    exp = wb.Experiment.from_data(log, **TINY)
    ahead, recorded = exp.forecast(log, 10, actions=frame[["b", "a"]][10:13]), exp.forecast(log, 10, 3)
    assert ahead.table.equals(recorded.table) and set(ahead.mean["door"]) <= {"open", "shut"}
    assert ahead.table.query("key == 'door'").actual.tolist() == log.observations["door"][11:14].tolist()


def test_with_an_environment_every_kind_of_key_is_forecast_and_training_is_not_disturbed():
    def short():
        return gym.wrappers.TimeLimit(nested_pendulum(), 3)

    exp, quiet = trained(short, 1), trained(short, 1)
    ahead, space = exp.forecast(exp.record(), steps=2), exp.agent.observations.space
    assert ahead.mean["picture"].shape == (2, 2, 18, 20) and ahead.low["picture"].min() >= 0
    assert all(x in space["side"] for x in (*ahead.low["side"], *ahead.mean["side"], *ahead.high["side"]))
    assert (ahead.low["arm"][0] < ahead.high["arm"][0]).all() and len(ahead.table) == 2 * 8 and ahead.figure().axes
    for one in exp, quiet:
        one.train(updates=2, progress=False)
    assert same_weights(exp, quiet)


def test_the_best_weights_forecast_and_are_reported_and_saved(tmp_path):
    episodes, model = walks(4, 12, lambda x: 0), walker(rate=0.01)  # its drift passes 0 at update 50
    exp = of(episodes, model=model, folder=tmp_path)
    exp.train(updates=30, progress=False)
    assert exp.forecast(episodes[0], 5).update == 30
    exp.train(updates=30, progress=False)
    exp = wb.Experiment.load(tmp_path, model=model)
    exp.train(updates=20, progress=False)
    assert exp.metrics.dropna(subset="val/error")["update"].tolist() == [25, 30, 50, 60, 75, 80]
    ahead, card = exp.forecast(episodes[0], 5), wb.report(exp, horizons=[1])
    assert ahead.update == 50 and ahead.mean == pytest.approx(episodes[0].observations[6:], abs=1e-3)
    assert card.table.query("model == 'model' and measure == 'error'").value.item() < 1e-8
    assert "update 50 of 80" in card.note and "also chose" in card.note and exp.agent.drift > 0.29
    assert "also chose" not in wb.report(exp, walks(1, 12, seed=1), horizons=[1]).note
    exp.add_episodes(walks(1, 12, seed=1))
    assert exp.forecast(episodes[0], 5).update == 80


def test_validation_takes_episodes_whose_steps_stay_out():
    (log,), model = walks(1, 200), walker()
    with pytest.warns(UserWarning, match="held out"):
        exp = of(log, tail := log.part(150, 200))
    assert exp.validation == [tail] and exp.trainer.replay.added.sum() == 150
    for validation, message in (log, "none is left"), ("test.csv", "as validation"), (1, "validation must"):
        with pytest.raises((TypeError, ValueError), match=message):
            of(log, validation, model)


def test_the_end_of_a_single_log_keeps_its_past(tmp_path):
    class Clock(walker()):
        def imagine(self, state, action):
            return state | {"x": state["seen"]}

    log = wb.Episode(np.arange(100.0)[:, None])
    of(log, 0.2, Clock, folder=tmp_path).train(updates=1, progress=False)
    exp = wb.Experiment.load(tmp_path, model=Clock)
    ahead = exp.forecast(exp.validation[0], 0, 1)
    assert (ahead.low, ahead.mean, ahead.high) == pytest.approx((81, 81, 81)) and ahead.table.step[0] == 1
    assert wb.report(exp, horizons=[1]).table.query("model == 'model' and measure == 'error'").value.item() == 0
    assert json.loads((tmp_path / "run.json").read_text())["past"] == 80


def test_states_come_from_a_bounded_history():
    exp = of(episodes := walks(2, 300))
    places = [(episodes[0], step) for step in (0, 3, 12, 25, 290)] + [(episodes[1], 300), (episodes[1], 2)]
    for history, seen in (10, [1, 4, 13, 11, 11, 11, 3]), (1000, [1, 4, 13, 26, 291, 301, 3]):
        with inference.looking(exp.agent, 0) as model:
            states = open_loop.states_at(model, places, 2, history)
        assert states["seen"].ravel().tolist() == np.repeat(seen, 2).tolist()
        assert states["x"][::2].numpy() == pytest.approx(np.array([x.observations[at] for x, at in places]), abs=1e-3)


def test_a_carried_key_is_shown_as_it_was_predicted():
    exp, (episode,) = of(walks(2, 30)), walks(1, 30, seed=1)
    view, real = views.reconstruction(exp, episode), episode.observations
    assert view.observations[1:] == pytest.approx(real[:-1] + episode.actions, abs=1e-3) and view.relative_error > 1e-4
    assert list(view.traces[0].lines) == ["real", "predicted"] and view.title.startswith("Prediction a step ahead")
