"""The tile model: its dictionary, its replay, what it learns of small games, and the calls that take it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import workbench as wb
from tests.common import nested_pendulum, same_weights
from tests.models.test_grid import Catch, Fork
from workbench import views
from workbench.models.observations import ImageKey, Packed
from workbench.models.sequences import each
from workbench.models.tiles.dictionary import Dictionary
from workbench.models.tiles.pasts import WINDOW, dreamt_past, past_of
from workbench.models.tiles.replaying import prioritised
from workbench.models.tiles.world import draw_entry
from workbench.training.graphs import HostWatch
from workbench.training.learner import Learner
from workbench.using import inference

SMALL = dict(units=32, hidden=32, depth=4, classes=64, layers=1, envs=4, prefill=64, batch_size=4, device="cpu")
LEARNS = SMALL | dict(envs=16, prefill=256, batch_size=32, units=48)


def trained(env=Catch, updates=3, **settings):
    exp = wb.Experiment(env, "tiles", **SMALL | settings)
    exp.train(updates=updates, progress=False)
    return exp


def dictionary(shape, side=None, capacity=256):
    return Dictionary(ImageKey("image", (), spaces.Box(0, 255, shape, np.uint8)), side, capacity)


def shown(words, frame):
    return words.draw(words.learn(frame, torch.zeros(words.width, dtype=torch.int64)))


@pytest.mark.parametrize("shape", [(64, 64, 3), (210, 160, 3), (30, 70, 1), (84, 84, 4), (7, 5, 2)])
def test_an_image_of_any_size_comes_back_from_its_tiles(shape):
    words = dictionary(shape, capacity=2048)
    frame = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    assert words.width <= 300 and torch.equal(shown(words, frame).byte(), frame)
    video = torch.stack([frame, frame, frame * 0, frame])
    assert torch.equal(words.draw(words(Packed(image=video))).byte(), video)


def test_the_dictionary_keeps_room_for_a_new_scene_and_old_tiles_keep_their_meaning():
    words, random = dictionary((16, 16, 3), 4), torch.Generator().manual_seed(0)
    for _ in range(300):
        shown(words, torch.randint(20, (16, 16, 3), generator=random, dtype=torch.uint8))
    before = words.entries[: words.size].clone()
    scene = torch.randint(200, 256, (16, 16, 3), generator=random, dtype=torch.uint8)
    errors = [(shown(words, scene) - scene).abs().mean() for _ in range(200)]
    assert errors[0] < 30 and errors[-1] == 0
    assert 100 < len(before) < words.size < 256 and torch.equal(words.entries[: len(before)], before)


def test_replay_holds_tiles_and_training_reads_the_past_that_a_look_has():
    exp = wb.Experiment("pong", "tiles", **SMALL | dict(classes=2048, envs=1))
    episode = exp.record(60, policy="random")
    exp.add_episodes(wb.Episode(episode.observations, episode.actions, episode.rewards, terminated=False))
    replay = exp.trainer.replay
    assert replay.nbytes / replay.capacity < 600
    drawn = prioritised(replay, 200, WINDOW)
    with inference.looking(exp.agent, 0) as model:
        tiles = torch.from_numpy(replay.arrays["obs/observation"][:1, :61]).float()
        actions, first = torch.from_numpy(replay.arrays["action"][:1, :61]), torch.arange(61)[None] == 0
        states, _ = model.observe_sequence(model.first_state(1), actions, tiles, first)
    for name, past in past_of(drawn.batch.observation["observation"], drawn.batch).items():
        assert torch.equal(past, states[name][0, drawn.slots[1][:, 0] - 1]), name


def test_half_of_the_frames_are_drawn_by_priority_which_the_weights_undo():
    replay = trained(updates=30).trainer.replay
    held = replay.slots(replay.oldest, replay.added)
    replay.arrays["state/surprise"][held] = 0.1 + 2 * replay.arrays["is_terminal"][held]
    batch, true = prioritised(replay, 40_000, 2).batch, replay.latest("is_terminal").mean()
    (stressed, plain), weights = batch.is_terminal[:, -1].float().chunk(2), batch.weight[:, 0].chunk(2)
    assert stressed.mean() > 0.7 and (stressed * weights[0]).mean() == pytest.approx(true, rel=0.1)
    assert plain.mean() == pytest.approx(true, rel=0.1) and (weights[1] == 1).all()


@pytest.mark.parametrize("chance, expected", [(0.1, 0), (0.4, 0.4), (0.9, 1)])
def test_a_thing_with_many_looks_is_erased_no_more_often_than_is_predicted(chance, expected):
    logits = torch.tensor([chance] + [(1 - chance) / 50] * 50).log().expand(2000, -1)
    luck = torch.rand(2000, 2, generator=torch.Generator().manual_seed(0))
    drawn = draw_entry(logits, torch.zeros(2000, dtype=torch.int64), luck, 0.25)
    assert (drawn == 0).float().mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_it_learns_a_game_with_small_rewards_and_dreams_its_frames_and_endings():
    exp = trained(lambda: gym.wrappers.TransformReward(Catch(), lambda r: r * 0.003), 1200, **LEARNS)
    assert exp.evaluate(40).mean() >= 0.9 * 0.003
    right, rewards = [], set()
    for seed in range(40):
        real = exp.record(seed=seed, policy="random")
        dream = exp.imagine(real, start=0, actions=real.actions, seed=seed)
        right.append((dream.observations == real.observations).all((1, 2, 3))[1:])
        rewards |= set(dream.rewards.round(6))
        assert dream.terminated and not exp.imagine(real, start=0, actions=real.actions[:3]).terminated
    assert np.mean(right) >= 0.9 and rewards == {0, 0.003}


@pytest.mark.slow
def test_a_coin_sends_the_whole_ball_one_way_about_half_of_the_time():
    exp = trained(Fork, 1000, **LEARNS)
    real = exp.record(policy="random")
    rows = np.array([exp.imagine(real, 0, actions=[1], seed=seed).observations[1, 1, :, 0] for seed in range(200)])
    assert np.mean((rows == 255).sum(1) == 1) > 0.95 and 0.35 < np.mean(rows[:, 1] == 255) < 0.65


class Spark(gym.Env):
    """In a dark frame, a spark comes with a chance of 0.2, in one of two far corners. It lasts for a step."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8, 1), np.uint8), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.dark, self.time = 0, 0
        return np.zeros((8, 8, 1), np.uint8), {}

    def step(self, action):
        frame, self.dark, self.time = np.zeros((8, 8, 1), np.uint8), self.dark + 1, self.time + 1
        if self.dark > 3 and self.np_random.random() < 0.2:
            frame[(corner := self.np_random.choice([0, 7])), corner], self.dark = 255, 0
        return frame, 0.0, False, self.time == 100, {}


@pytest.mark.slow
def test_a_rare_event_is_dreamt_at_its_true_chance_and_in_one_place():
    exp = trained(Spark, 700, loss_scales={"agent": 0}, **LEARNS | dict(prefill=4000))
    games = [exp.record(100, seed, "random") for seed in range(12)]
    dreams = [exp.imagine(game, 0, actions=game.actions, seed=seed) for seed, game in enumerate(games)]
    sparks = np.array([(dream.observations == 255).sum((1, 2, 3)) for dream in dreams])
    due = (np.lib.stride_tricks.sliding_window_view(sparks[:, :-1], 3, 1) == 0).all(-1)
    assert 0.7 < (sparks[:, 3:][due] > 0).mean() / 0.2 < 1.4
    assert (sparks > 1).sum() <= 0.03 * (sparks > 0).sum()


def test_a_dreamt_past_has_mistakes_only_near_changes():
    exp = trained(updates=1, tile=1)
    model, batch = exp.agent, prioritised(exp.trainer.replay, 200, WINDOW).batch
    tiles = batch.observation["observation"]
    true, dreamt = past_of(tiles, batch), dreamt_past(model.world, model.encoder, model.scene, batch, 200)
    wrong = dreamt["tiles"] != true["tiles"]
    assert wrong.any((0, 2)).all() and torch.equal(dreamt["actions"], true["actions"])
    assert not (wrong & batch.is_first[:, -4:-1, None]).any()
    assert not (wrong[:, 0] & ~model.world.near_change(past_of(tiles, batch, -4)["ages"])).any()
    changed = (dreamt["tiles"][:, -1] != dreamt["tiles"][:, -2]) | batch.is_first[:, -2, None]
    assert torch.equal(dreamt["ages"] == 0, changed)


@pytest.mark.filterwarnings("error")
def test_resuming_gives_the_weights_of_one_go(tmp_path):
    for _ in range(4):
        resumed = wb.Experiment(Catch, "tiles", folder=tmp_path, **SMALL)
        resumed.train(steps=23, progress=False)
    whole = wb.Experiment(Catch, "tiles", **SMALL)
    whole.train(steps=92, progress=False)
    assert whole.updates > 10 and same_weights(resumed, whole)


def test_every_call_takes_it():
    exp = trained(keep_every=2)
    episode = exp.record()
    assert np.array_equal(exp.reconstruct(episode), episode.observations)
    assert exp.rollout(episode, 1, np.zeros((3, 2), int)).returns.shape == (3,)
    assert exp.at(2).imagine(episode, 1, 2).observations.shape == (3, 5, 5, 1)
    assert views.dream(exp, episode, 1).error[0] == 0 and len(views.watch(exp).values) == 5
    assert views.curves(exp).charts
    check_env(exp.as_env(), skip_render_check=True)
    with views.Play(exp) as play:
        play.step(play.agent_action("dream"))
    cells, (row, column, _) = views.cells(exp, episode), np.argwhere(episode.observations[2] == 255)[0]
    assert cells.heat.shape == (5, 5, 5) and cells.heat[2, row, column] > 0 == cells.surprise[0]
    moved = cells.edit(2, erase=[(row, column)], copy=[((row, column), (1, 0))], steps=1, reach=0).observations[0]
    assert np.argwhere(moved == 255).tolist() == [[1, 0, 0]]
    with pytest.raises(ValueError, match="views.cells"):
        views.latents(exp, episode)


def test_a_fresh_agent_trains_in_the_frozen_dream():
    world = trained()
    fresh = trained(lambda: world.as_env(4, max_steps=5), loss_scales={"world": 0})
    assert "loss/agent" in fresh.metrics and not fresh.metrics.filter(like="world").size
    assert fresh.policy()(Catch().reset()[0]) in Catch.action_space


def test_bfloat16_gives_nearly_the_same_losses():
    exact, rough = (trained(updates=1, precision=x).metrics.loss.dropna().item() for x in ("float32", "bfloat16"))
    assert rough == pytest.approx(exact, rel=0.02) and rough != exact


def test_an_action_mask_is_obeyed():
    class Masked(Catch):
        def action_masks(self):
            return np.array([1, 0, 1])

        def step(self, action):
            assert action != 1
            return super().step(action)

    assert len(trained(Masked, 10, envs=8).evaluate(3)) == 3


def test_with_continuous_actions_it_learns_the_world_and_says_that_it_has_no_agent():
    exp = trained(lambda: gym.wrappers.TransformAction(Catch(), lambda x: round(x[0]), spaces.Box(0, 2, (1,))))
    assert "no agent" in exp.description() and "loss/agent" not in exp.metrics
    episode = exp.record(policy="random")
    assert len(exp.imagine(episode, 1, actions=episode.actions[1:])) == 3
    assert views.cells(exp, episode).edit(1, steps=2).observations.shape == (3, 5, 5, 1)
    with pytest.raises(ValueError, match="needs discrete actions.*policy='random'"):
        exp.evaluate(1)


@pytest.mark.parametrize("env, fix", [("CartPole-v1", "preset='quick'"), (nested_pendulum, "preset='grid'")])
def test_other_observations_are_refused_with_the_preset_that_fits(env, fix):
    with pytest.raises(ValueError, match=f"takes one image.*{fix}"):
        wb.Experiment(env, "tiles")


def test_an_update_and_an_action_fit_in_a_cuda_graph():
    trainer = trained().trainer
    agent, trainer.replay.device = trainer.model.to("meta"), torch.device("meta")
    learner, batch, state = Learner(agent), agent.sample(trainer.replay).batch, agent.first_state(4)
    step = batch.action[:, 0], Packed(each(batch.observation, lambda x: x[:, 0])), batch.is_first[:, 0]
    with HostWatch() as watch:
        assert learner.update(agent, batch).metrics.is_meta and agent.act(state, *step)[1].is_meta
    assert watch.found == []


def test_errors_are_scaled_by_whole_games_though_they_open_with_a_still_picture():
    def env():
        game = gym.make("CartPole-v1", max_episode_steps=100, sutton_barto_reward=True)
        game.unwrapped.theta_threshold_radians = game.unwrapped.x_threshold = np.inf
        space = spaces.Box(0, 255, (4, 4, 1), np.uint8)
        return gym.wrappers.TransformObservation(
            game, lambda _: np.full(space.shape, 200 * (game._elapsed_steps > 50), np.uint8), space
        )

    exp = wb.Experiment(env, "tiles", **SMALL | dict(envs=32, prefill=10_000))
    exp.train(steps=3200, progress=False)
    assert views.dream(exp, exp.record(policy="random"), 50, 1).baseline[1] == pytest.approx(4, rel=0.05)


@pytest.mark.slow
def test_the_shipped_pong_charges_a_miss_once():
    with wb.Experiment.load(Path(__file__).parents[2] / "notebooks/models/pong", replay=False, device="cpu") as exp:
        rewards = exp.rollout(exp.record(5), 5, np.full((4, 200), 2)).rewards  # the paddle stays at the top
    gaps = np.concatenate([np.diff(np.flatnonzero(row < 0)) for row in np.asarray(rewards)])
    assert set(np.unique(rewards)) <= {-1, 0, 1} and len(gaps) >= 4 and gaps.min() > 10


@pytest.mark.parametrize("loss, still", [("world", ("world.", "average.")), ("agent", ("player.", "slow."))])
def test_a_part_whose_losses_are_at_zero_stays_as_it_is(loss, still, tmp_path):
    before = dict(trained(updates=30, folder=tmp_path).agent.named_parameters())
    exp = wb.Experiment.load(tmp_path, Catch, loss_scales={loss: 0}, device="cpu")
    exp.train(updates=3, progress=False)
    moved = [name for name, weight in exp.agent.named_parameters() if not weight.equal(before[name])]
    assert moved and not any(name.startswith(still) for name in moved)
