"""Action masks, in the observation and in the info."""

import copy

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.common import same_weights, tiny, trained
from workbench import views
from workbench.data.masks import legal_actions
from workbench.models.actions import Actions
from workbench.models.nn.distributions import Categorical, Joint
from workbench.models.rng import Rng


class Doors(gym.Env):
    """In each room, that door and the next are open, and the next one pays. A `strict` game refuses the others."""

    def __init__(self, where, doors=5, strict=True):
        self.where, self.doors, self.strict = where, doors, strict
        self.action_space = spaces.Discrete(doors, start=1)
        mask = {"action_mask": spaces.MultiBinary(doors)} if where == "observation" else {}
        self.observation_space = spaces.Dict(room=spaces.Discrete(doors), **mask)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.enter()

    def step(self, action):
        assert self.mask[action - 1] or not self.strict
        reward, self.time = float(action - 1 == (self.room + 1) % self.doors), self.time + 1
        observation, info = self.enter()
        return observation, reward, False, self.time == 10, info

    def enter(self):
        self.room = self.np_random.integers(self.doors)
        self.mask = np.roll(np.arange(self.doors) < 2, self.room).astype(np.int8)
        observation, info = {"room": self.room}, {}
        {"observation": observation, "info": info}.get(self.where, {})["action_mask"] = self.mask
        return observation, info


class Pair(pettingzoo.ParallelEnv):
    possible_agents, metadata = ["a", "b"], {}

    def __init__(self, where):
        self.games = {name: Doors(where) for name in self.possible_agents}

    def observation_space(self, name):
        return self.games[name].observation_space

    def action_space(self, name):
        return self.games[name].action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return self.by_agent([game.reset((seed or 0) + seat) for seat, game in enumerate(self.games.values())])

    def step(self, actions):
        results = self.by_agent([game.step(actions[name]) for name, game in self.games.items()])
        self.agents = [name for name in self.agents if not results[3][name]]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.games, values, strict=True)) for values in zip(*results, strict=True))


@pytest.mark.parametrize("kind", [Doors, Pair])
@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_no_action_is_illegal(kind, where):
    exp = tiny(lambda: kind(where), envs=2)
    for _ in "untrained", "trained":
        exp.evaluate(1), exp.record(), exp.record(policy="random")
        env, policy = kind(where), exp.policy()
        observation, info = env.reset(seed=0)
        for _ in range(10):
            observation, *_, info = env.step(policy(observation, info) if where == "info" else policy(observation))
        exp.train(steps=30, progress=False)
    assert exp.metrics["loss/mask"].max() > 0


def test_taxi_only_takes_actions_that_do_something():
    exp = trained("taxi")
    for states in exp.record(30).observations, exp.trainer.replay.arrays["obs/observation"][0, :20].argmax(-1):
        assert np.diff(states).all()
    with pytest.warns(UserWarning, match=r"policy\(observation, info\)"):
        assert exp.policy()(5) in range(6)
    (other := tiny("taxi")).agent.load_state_dict(exp.agent.state_dict())
    assert same_weights(exp, other)


@pytest.mark.slow
def test_imagination_takes_the_actions_that_the_model_expects_to_be_legal():
    settings = dict(size="quick", batch_size=16, train_ratio=64, free_nats=10, horizon=2, actor_lr_share=0)
    exp = trained(lambda: Doors("info"), 150, **settings)
    episode = exp.record()
    taken = np.array([[exp.imagine(episode, at, 1, seed=seed).actions[0] for at in range(11)] for seed in range(4)])
    assert ((taken - 1 - episode.observations["room"]) % 5 < 2).mean() > 0.85  # the actor alone would have 0.4
    assert exp.metrics.entropy.dropna().iloc[-1] < 1  # of log 5 = 1.6


@pytest.mark.slow
def test_imagination_takes_only_actions_that_the_policy_allows():
    agent = trained(lambda: Doors("info"), 1).agent
    agent.legal.out.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    agent.legal.out.bias.data -= 4  # so that some states have no legal action
    with torch.no_grad(), Rng(0).active():
        features, actions = agent.imagine_sequence(agent.initial(16), 6)
    assert agent.policy(features[:-1]).log_prob(actions).min() > -10


@pytest.mark.filterwarnings("error")
def test_masked_runs_resume_exactly(tmp_path):
    for _ in range(3):
        resumed = trained(lambda: Doors("info"), 3, folder=tmp_path)
    assert same_weights(resumed, trained(lambda: Doors("info"), 9))


@pytest.mark.filterwarnings("error")
def test_a_run_that_was_saved_without_masks_takes_them_up(tmp_path):
    before = trained(lambda: Doors(None, strict=False), folder=tmp_path)
    env = Doors("info", strict=False)  # the episode under way is repeated, with its illegal actions
    exp = wb.Experiment.load(tmp_path, lambda: env)
    assert same_weights(exp, before)
    exp.train(steps=10, progress=False)
    env.strict = True
    exp.train(steps=20, progress=False)
    loaded = wb.Experiment.load(tmp_path, lambda: Doors("info"))
    np.testing.assert_array_equal(
        loaded.trainer.replay.arrays["mask"][0, :99], exp.trainer.replay.arrays["mask"][0, :99]
    )


def test_recorded_episodes_bring_their_masks():
    exp = tiny(lambda: Doors("observation"))
    exp.add_episodes(episode := exp.record())
    np.testing.assert_array_equal(exp.trainer.replay.arrays["mask"][0, :11], episode.observations["action_mask"])
    exp.train(updates=1, collect=False, progress=False)
    assert exp.metrics["loss/mask"].item() == pytest.approx(5 * np.log(2))


MIXED = spaces.Dict([("turn", spaces.Discrete(2)), ("push", spaces.Box(0, 1, (1,))), ("grip", spaces.Discrete(3))])


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), [True, False, True], [1, 0, 1]),
        (spaces.Discrete(3), torch.tensor([0.0, 1, 1]), [0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 1, 0, 1]), [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.array([0, 1]), np.array([1, 0, 1])), [0, 1, 1, 0, 1]),
        (MIXED, {"turn": [0, 1], "push": None, "grip": [1, 0, 0]}, [1, 0, 0, 1, 0, 1]),
        (MIXED, [0, 1, 1, 0, 0], [1, 0, 0, 1, 0, 1]),
    ],
)
def test_the_forms_of_a_mask(space, mask, expected):
    assert legal_actions(Actions(copy.deepcopy(space)), None, {"action_mask": mask}).tolist() == expected


@pytest.mark.parametrize("mask", [[1, 0], [1], [0, -np.inf, 0], "101"])
def test_a_mask_that_does_not_fit_is_named(mask):
    with pytest.warns(UserWarning, match="action_mask is not obeyed.*3 choices"):
        assert legal_actions(Actions(spaces.Discrete(3)), {"action_mask": mask}) is None


def test_a_masked_distribution(monkeypatch):
    policy = Joint([Categorical(torch.tensor([[0.0, 0, 90]] * 2))])
    masked = policy.masked(torch.tensor([[True, True, False], [False] * 3]))
    torch.testing.assert_close(masked.entropy(), torch.tensor([np.log(2), 0]).float())
    monkeypatch.setattr("workbench.models.rng.uniform", lambda shape, _: torch.full(shape, 1.001))  # past the sum
    assert masked.sample().tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("where", ["observation", "info"])
def test_views_obey_masks(where):
    exp = tiny(lambda: Doors(where))
    assert ((views.watch(exp).policy["action"][:-1] > 0).sum(-1) == 2).all()
    with views.Play(exp) as play:
        for sees in ["game", "dream"] * 5:
            play.step(play.agent_action(sees))
