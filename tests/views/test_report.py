"""Each measure of the report, on models whose answers are known."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.common import TINY, tiny
from workbench import views
from workbench.analysis.arx import fit_arx
from workbench.analysis.measures import coverage, objects
from workbench.using.controls import Controls
from workbench.views.card import Card

ENDING = 0.05


class Walk(gym.Env):
    """x moves by the action and some noise. The reward is x, and any step may be the last."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, noise=1.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.float32(self.np_random.normal(size=1))
        return self.x, {}

    def step(self, action):
        self.x = np.float32(self.x + action + self.noise * self.np_random.normal())
        return self.x, float(self.x[0]), self.np_random.random() < ENDING, False, {}


def known(noise=1.0, push=1.0, drift=0.0, ending=ENDING, data=None):
    class Known(wb.Model):
        defaults = {"gain": None, "reward_gain": None}

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.unused = torch.nn.Parameter(torch.zeros(7))

        def initial(self, rows):
            return {"x": torch.zeros(rows, 1)}

        def observe(self, state, action, tokens):
            return {"x": tokens.sign() * tokens.abs().expm1()}, {}

        def imagine(self, state, action):
            return {"x": state["x"] + push * action + drift + noise * torch.randn_like(state["x"])}

        def features(self, state):
            return state["x"]

        def loss(self, features, batch):
            return {"none": self.unused.square()}

        def predict_observation(self, features):
            return features

        def predict_reward(self, features):
            return features[..., 0]

        def predict_continue(self, features):
            return torch.full(features.shape[:-1], 1 - ending)

    if data:
        return wb.Experiment.from_data(data, model=Known, gain=None, **TINY)
    return wb.Experiment(Walk, model=Known, **TINY)


def walks(noise, count):
    exp = tiny(lambda: Walk(noise))
    return [exp.record(seed=seed, policy="random") for seed in range(count)]


def values(card):
    return card.table.fillna({"horizon": 0}).set_index(["model", "measure", "horizon"]).sort_index()


def test_errors_and_the_gain_from_actions_without_noise():
    episodes = walks(0, 40)
    models = {"exact": known(0), "drifts": known(0, drift=0.5), "deaf": known(0, push=0)}
    table = values(wb.report(models, episodes, horizons=(1, 4)))
    found, variance = table.value, np.concatenate([episode.observations for episode in episodes]).var()
    for ahead in 1, 4:
        assert found["exact", "error", ahead] < 1e-9 and found["linear", "error", ahead] < 1e-9
        assert found["drifts", "rmse/observation", ahead] == pytest.approx(0.5 * ahead, rel=1e-4)
        assert found["drifts", "error", ahead] == pytest.approx((0.5 * ahead) ** 2 / variance, rel=1e-4)
        assert found["last", "error", ahead] == pytest.approx(found["deaf", "error", ahead], rel=1e-4)
        assert found["last", "rmse/observation", ahead] == pytest.approx((ahead / 3) ** 0.5, rel=0.2)
        assert found["exact", "action_gain", ahead] == pytest.approx(1) and found["deaf", "action_gain", ahead] == 0
    assert found["drifts", "reward_rmse", 1] == pytest.approx(0.5, rel=1e-4) and found["exact", "parameters", 0] == 7
    low, value, high = table.loc[("last", "error", 4), ["low", "value", "high"]]
    assert 0.6 * value < low < value < high < 1.5 * value


def test_coverage_and_the_calibration_of_endings():
    models = {"true": known(), "sure": known(noise=0.2, ending=3 * ENDING)}
    found = values(wb.report(models, episodes := walks(1, 60), horizons=[2])).value
    assert found["true", "coverage", 2] == pytest.approx(0.8, abs=0.06) and found["sure", "coverage", 2] < 0.35
    ratio = ENDING * sum(map(len, episodes)) / len(episodes)
    assert found["true", "ending_ratio", 1] == pytest.approx(ratio, rel=1e-4)
    assert found["sure", "ending_ratio", 1] == pytest.approx(3 * ratio, rel=1e-4)
    assert found["true", "ending_brier", 1] == pytest.approx(ENDING * (1 - ENDING), rel=0.25)


def test_horizon_error_is_the_same_measure():
    exp, (episode,) = known(0, drift=0.5), [max(walks(0, 5), key=len).part(0, 20)]
    found = values(wb.report(exp, episode, horizons=[3])).value
    view = views.horizon_error(exp, episode, 3, branches=8)
    assert (view.error[3], view.baseline[3]) == pytest.approx((found["model", "error", 3], found["last", "error", 3]))


def test_an_agent_gets_three_scores():
    exp = tiny()
    found = values(wb.report(exp, horizons=[1], games=3, seed=4)).value["model"]
    assert found["score", 0] == pytest.approx(exp.evaluate(3, 4).mean()) and 8 < found["score/random", 0] < 60
    assert found["score/greedy", 0] == pytest.approx(exp.evaluate(3, 4, greedy=True).mean())


@pytest.mark.slow
def test_a_model_that_knows_the_ball_keeps_its_small_things():
    exp = wb.Experiment.load(Path(__file__).parents[2] / "notebooks" / "models" / "pong", replay=False, device="cpu")
    found = values(wb.report(exp, exp.record(50, policy="random"), horizons=[1], games=0)).value
    assert found["model", "small_things", 1] > 0.7 and found["model", "error", 1] < found["last", "error", 1] / 2


def test_objects_are_counted_wherever_a_dream_has_them():
    real = np.zeros((5, 12, 12, 3), np.uint8)
    for step in range(5):
        real[step, 2, 2 * step] = real[step, 8:10, 2 * step : 2 * step + 2] = 255
    moved, lost, doubled = real[:, ::-1], real * (np.arange(12) < 5)[:, None, None], real | np.roll(real, 3, 1) // 2
    counts = [objects([real], {0: [dream]}, [1, 3])[1].tolist() for dream in (moved, lost, doubled)]
    assert counts == [[0, 0, 2], [1, 0, 2], [0, 3, 2]]  # the copy of the square wraps around, in two parts


def test_exports_keep_names_as_text(tmp_path):
    name = "=cmd()<script>$\\frac{_%&"
    card = wb.report({name: known()}, walks(1, 4), horizons=(1, 2))
    text = {kind: card.export(tmp_path / "new" / f"card.{kind}").read_text("utf-8") for kind in ("html", "csv", "tex")}
    table = pd.read_csv(tmp_path / "new" / "card.csv")
    assert list(table) == ["model", "measure", "horizon", "value", "low", "high"] and table.model[0] == f"'{name}"
    np.testing.assert_allclose(table.value, card.table.value)
    assert "<script>" not in text["html"] and "&lt;script&gt;" in text["html"]
    assert r"\textgreater{}\$\textbackslash{}frac\{\_\%\&" in text["tex"]
    assert Image.open(card.export(tmp_path / "card.png")).width == 900
    with pytest.raises(ValueError, match="file ending"):
        card.export(tmp_path / "card.doc")


def test_models_that_hold_out_other_episodes_are_not_compared():
    episodes = walks(1, 10)
    models = {str(share): wb.Experiment.from_data(episodes, share, **TINY) for share in (0.5, 0.2)}
    with pytest.raises(ValueError, match="do not all hold out the same"):
        wb.report(models)


def heater(runs, steps, delay=0, held=False):
    """Exactly linear. The power acts after a `delay`, and may be `held` for a whole run."""
    random, episodes = np.random.default_rng(0), []
    for _ in range(runs):
        power, x = random.uniform(0, 1, (1 if held else steps, 1)) * np.ones((steps, 1)), np.zeros((steps + 1, 1))
        for at in range(steps):
            x[at + 1] = 0.9 * x[at] + (power[at - delay] if at >= delay else 0)
        episodes.append(wb.Episode(x, power))
    return episodes


def test_the_baselines_learn_from_the_models_data_and_the_card_says_that_they_win():
    exp = known(0, data=(episodes := heater(10, 60, held=True)))
    found = values(card := wb.report(exp)).value
    assert found["linear", "rmse/observation", 15] < 1e-3 and "replay of the model" in card.note
    training = np.concatenate([x.observations for x in episodes if x not in exp.validation])
    truth = np.concatenate([x.observations[np.linspace(5, 59, 8).astype(int) + 1] for x in exp.validation])
    assert found["mean", "rmse/observation", 1] == pytest.approx(np.square(truth - training.mean()).mean() ** 0.5)
    said = 'The baseline "linear" beats the model at 1, 5 and 15 steps ahead.'
    assert card.verdict.startswith(said) and repr(card).splitlines()[1] == card.verdict
    assert card._repr_html_().index("beats the model") < card._repr_html_().index("<img")


def test_linear_reads_a_history():
    exp = known(0, data=(episodes := heater(20, 100, delay=4)))
    found = values(wb.report(exp, episodes[0].part(30, 100), horizons=[15])).value
    assert found["linear", "error", 15] < 1e-6 < 0.1 < found["last", "error", 15]


def test_arx_takes_the_order_that_the_data_allow_and_needs_no_made_up_past():
    episodes = [(x.observations[20:], x.actions[20:]) for x in heater(40, 80, delay=10)]
    (seen, actions), model = episodes[0], fit_arx(episodes[1:])
    assert model.order == 12 and 1 < fit_arx(episodes[:1]).order < 12
    np.testing.assert_allclose(model.forecast(seen[:13], actions[:12], actions[12:]), seen[13:], atol=1e-4)
    np.testing.assert_allclose(model.forecast(seen[:1], actions[:0], actions[:1]), seen[1:2], atol=0.6)


def test_one_long_log_is_measured_with_its_whole_history_and_gets_no_interval():
    class Clock(type(known().agent)):
        """It counts the steps, and reads nothing."""

        def imagine(self, state, action):
            return {"x": state["x"] + 1}

        def observe(self, state, action, tokens):
            return self.imagine(state, action), {}

    log = wb.Episode(np.arange(1, 1002.0)[:, None], np.zeros((1000, 1)))
    exp = wb.Experiment(Walk, model=Clock, **TINY)
    table = wb.report(exp, log, games=0).table
    assert table.query("model == 'model' and measure == 'error'").value.tolist() == [0, 0, 0]
    assert table.low.isna().all()


def test_actions_beyond_the_range_of_the_log_act_as_given():
    random = np.random.default_rng(0)
    logs = [wb.Episode(random.normal(size=(41, 1)), np.linspace(0.4, 6.4, 40)[:, None]) for _ in range(3)]
    exp, plan = known(0, data=logs), np.array([[0.0], [0.4], [9.4]])
    moves = (plan - 3.4) / 3  # as the networks take them
    assert np.diff(exp.imagine(logs[0], 5, actions=plan).observations, axis=0) == pytest.approx(moves, abs=0.05)
    assert np.diff(exp.rollout(logs[0], 5, plan[None]).features[0], axis=0) == pytest.approx(moves[1:], abs=0.05)
    controls = Controls(exp)
    assert controls.actions(np.transpose([controls[0].read("0 0.4 9.4", 3)])) == pytest.approx(plan, abs=1e-5)
    network = wb.Experiment.from_data(logs, **TINY)
    off, further = (network.encode(wb.Episode(logs[0].observations, np.full((40, 1), x))) for x in (0.0, -1.0))
    assert not np.allclose(off, further)


@pytest.mark.parametrize("spread, expected", [(1, pytest.approx(0.8, abs=0.03)), (0.05, pytest.approx(0.42, abs=0.06))])
def test_coverage_of_a_value_that_rests_at_zero_half_of_the_time(spread, expected):
    random, wet = np.random.default_rng(0), (np.arange(2000) // 20 % 2)[:, None]
    real = wet * random.normal(size=(2000, 1))
    futures = np.where(wet, spread * random.normal(size=(9, 2000, 1)), random.uniform(1e-4, 1e-3, (9, 2000, 1)))
    inside, total = coverage({"rain": real}, [0], [{"rain": futures}]).sum(1)
    assert inside / total == expected


def test_the_verdict_on_a_model_that_draws_only_the_background_and_the_form_of_numbers():
    errors = {"model": [0.5, 1.0], "last": [2, 2], "mean": [1, 1.01], "linear": [0.9, 1.5]}
    rows = [
        (name, "error", at, x, np.nan, np.nan) for name in errors for at, x in zip([1, 5], errors[name], strict=True)
    ]
    rows += [("model", "score", None, 101_358, 101_000.2, 101_999), ("model", "parameters", None, 7, 7, 7)]
    card = Card(pd.DataFrame(rows, columns=["model", "measure", "horizon", "value", "low", "high"]), "Report")
    assert card.verdict == (
        'The baseline "mean" is as good as the model at 5 steps ahead. '
        "The model beats every baseline at 1 step ahead, with 0.556 times the best one's error."
    )
    assert "101,358 [101,000, 101,999]" in repr(card) and "[7, 7]" not in repr(card)
