import copy
import pickle

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from workbench.envs import AtariWrapper, make_env

GAMES = [env_id for env_id in gym.registry if env_id.startswith("ALE/")]
NOOP, FIRE = 0, 1


def emulator(game="Breakout", **options):
    return gym.make(f"ALE/{game}-v5", frameskip=1, **options)


def play(env, policy):
    """Every step to the end of the episode."""
    steps = [env.step(policy())]
    while not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(policy()))
    return steps


class Film(gym.Wrapper):
    """Keeps every frame that is played."""

    def __init__(self, env):
        super().__init__(env)
        self.frames = []

    def step(self, action):
        result = self.env.step(action)
        self.frames.append(result[0])
        return result


def test_there_are_104_games():
    assert len(GAMES) == 104


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.slow
def test_every_game_runs(game):
    with make_env(game, fire_on_reset=True) as env:
        observation, info = env.reset()
        assert observation.shape == (64, 64, 3)
        for action in range(env.action_space.n):
            start = info["episode_frame_number"]
            observation, reward, terminated, _, info = env.step(action)
            assert observation in env.observation_space
            assert reward == info["raw_reward"]
            assert terminated or info["episode_frame_number"] == start + 4


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("MsPacman", {}),
        ("Breakout", {"screen_size": 64, "grayscale_obs": False}),
        ("Pong", {"frame_skip": 1, "noop_max": 0, "scale_obs": True}),
        ("Adventure", {"frame_skip": 3, "screen_size": (40, 50)}),
        ("SpaceInvaders", {"frame_skip": 2, "grayscale_obs": False, "scale_obs": True}),
    ],
)
@pytest.mark.parametrize("inner", [lambda env: env, Film], ids=["bare", "wrapped"])
@pytest.mark.slow
def test_frames_and_rewards_equal_gymnasiums(game, options, inner):
    ours = AtariWrapper(inner(emulator(game)), clip_reward=False, **options)
    theirs = gym.wrappers.AtariPreprocessing(emulator(game), grayscale_newaxis=True, **options)
    assert ours.observation_space == theirs.observation_space
    ours.action_space.seed(0)
    for seed in (3, None):
        (frame, info), (expected, their_info) = ours.reset(seed=seed), theirs.reset(seed=seed)
        np.testing.assert_array_equal(frame, expected, strict=True)
        assert their_info.items() <= info.items()
        for _ in range(100):
            action = ours.action_space.sample()
            (frame, *rest, info), (expected, *their_rest, their_info) = ours.step(action), theirs.step(action)
            np.testing.assert_array_equal(frame, expected, strict=True)
            assert rest == their_rest
            assert their_info.items() <= info.items()


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("options", [{}, {"terminal_on_life_loss": True, "fire_on_reset": True, "scale_obs": True}])
def test_check_env(options):
    env = AtariWrapper(emulator(), **options)
    check_env(env, skip_render_check=True)
    assert env.observation_space.shape == (84, 84, 1)


def test_spec_pickle_and_copy_make_the_same_environment():
    env = make_env("pong", screen_size=32, max_episode_steps=2)
    expected = env.reset(seed=1)[0]
    for twin in (gym.make(env.spec), pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        np.testing.assert_array_equal(twin.reset(seed=1)[0], expected)
        assert len(play(twin, lambda: NOOP)) == 2


@pytest.mark.parametrize("frames", [61, 62, 63, 64])
def test_an_ending_inside_a_skip_pools_the_last_two_frames_played(frames):
    film = Film(emulator("Asteroids", max_num_frames_per_episode=frames))  # It draws rocks and ship by turns.
    options = {"noop_max": 0, "grayscale_obs": False}
    bare = AtariWrapper(emulator("Asteroids", max_num_frames_per_episode=frames), **options)
    for env in (AtariWrapper(film, **options), bare):
        env.reset(seed=0)
        last = play(env, lambda: NOOP)[-1][0]
        assert len(film.frames) == frames
        assert not np.array_equal(*film.frames[-2:])
        expected = cv2.resize(np.maximum(*film.frames[-2:]), (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(last, expected)


def test_a_lost_life_goes_on_with_the_same_game():
    whole, lives = make_env("breakout"), make_env("breakout", terminal_on_life_loss=True)
    whole.reset(seed=0)
    game = play(whole, lambda: FIRE)
    assert "game_over" not in game[-1][4]

    assert lives.reset(seed=0)[1]["lives"] == 5
    for left in (4, 3, 2, 1):
        frame, _, terminated, _, info = play(lives, lambda: FIRE)[-1]
        assert terminated and info["game_over"] is False
        next_frame, next_info = lives.reset()
        np.testing.assert_array_equal(next_frame, frame)
        assert (next_info["lives"], next_info["episode_frame_number"]) == (left, info["episode_frame_number"])
    info = play(lives, lambda: FIRE)[-1][4]
    assert info["game_over"] is True
    assert info["episode_frame_number"] == game[-1][4]["episode_frame_number"]
    assert lives.reset()[1]["lives"] == 5


@pytest.mark.parametrize("fire", [False, True])
def test_the_score_is_the_whole_games_unclipped(fire):
    env = make_env("ms_pacman", terminal_on_life_loss=True, clip_reward=True, fire_on_reset=fire)
    env.reset(seed=0)
    env.action_space.seed(0)
    steps = play(env, env.action_space.sample)
    first_life = steps[-1][4]["score"]
    while not steps[-1][4]["game_over"]:
        env.reset()
        steps += play(env, env.action_space.sample)
    raw = [info["raw_reward"] for *_, info in steps]
    assert max(raw) >= 10
    assert [step[1] for step in steps] == np.sign(raw).tolist()
    assert sum(raw) == steps[-1][4]["score"] > first_life
    assert env.reset()[1]["score"] == 0


def test_reward_earned_while_firing_at_reset_is_paid_by_the_next_step():
    firing, plain = make_env("skiing", fire_on_reset=True), make_env("skiing")  # Every frame costs time.
    firing.reset(seed=0), plain.reset(seed=0)
    assert firing.step(NOOP)[1] == plain.step(NOOP)[1] + plain.step(NOOP)[1] < 0


def test_negative_rewards_clip_to_minus_one():
    env = make_env("skiing", clip_reward=True)
    env.reset(seed=0)
    _, reward, _, _, info = env.step(NOOP)
    assert reward == -1 and info["raw_reward"] < -1


@pytest.mark.parametrize("seed", [0, None])
def test_a_seed_or_a_second_reset_starts_a_new_game(seed):
    env = make_env("breakout", terminal_on_life_loss=True)
    env.reset(seed=0)
    play(env, lambda: FIRE)
    if seed is None:
        env.reset()
    assert env.reset(seed=seed)[1]["lives"] == 5


def test_an_idle_agent_is_cut_off_unless_the_reset_fires():
    idle = make_env("breakout", terminal_on_life_loss=True, max_episode_steps=200)
    idle.reset(seed=0)
    steps = play(idle, lambda: NOOP)
    assert (len(steps), steps[-1][3], steps[-1][4]["lives"], steps[-1][4]["game_over"]) == (200, True, 5, True)

    firing = make_env("breakout", terminal_on_life_loss=True, fire_on_reset=True)
    for seed, left in ((0, 4), (None, 3)):
        firing.reset(seed=seed)
        assert play(firing, lambda: NOOP)[-1][4]["lives"] == left


def test_the_step_limit_counts_agent_steps_over_all_lives():
    env = make_env("breakout", terminal_on_life_loss=True, max_episode_steps=40)
    env.reset(seed=0)
    first = play(env, lambda: FIRE)
    env.reset()
    second = play(env, lambda: FIRE)
    assert len(first) + len(second) == 40
    assert second[-1][3] and second[-1][4]["game_over"]
    assert env.reset()[1]["lives"] == 5


def test_a_limit_that_counts_frames_is_pointed_out():
    with pytest.warns(UserWarning, match="counts frames.*agent steps"):
        AtariWrapper(emulator(max_episode_steps=100))


def test_one_seed_gives_varied_but_repeatable_starts():
    def starts(seed):
        env = make_env("pong")
        return [env.reset(seed=seed if i == 0 else None)[1]["episode_frame_number"] for i in range(6)]

    first = starts(7)
    assert first == starts(np.int64(7))
    assert len(set(first)) > 2 and all(1 <= frames <= 30 for frames in first)


def test_a_game_that_ends_during_the_no_ops_starts_again():
    env = make_env("pong", max_num_frames_per_episode=3)
    for seed in (0, None, None):
        assert env.reset(seed=seed)[1]["episode_frame_number"] < 3


def test_bad_actions_and_seeds_are_refused_before_anything_is_played():
    env = make_env("pong")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    start = env.reset(seed=0)[1]["episode_frame_number"]
    for action in (-1, 6, 1.0, None, "1", np.array([0, 1])):
        with pytest.raises(ValueError, match="action must be"):
            env.step(action)
    for seed in (-1, 0.5):
        with pytest.raises(ValueError, match="seed must be"):
            env.reset(seed=seed)
    env.step(np.uint8(5))
    assert env.step(np.array(2))[4]["episode_frame_number"] == start + 8


def test_continuous_actions():
    env = make_env("pong", continuous=True, fire_on_reset=True)
    start = env.reset(seed=0)[1]["episode_frame_number"]
    assert env.step(env.action_space.sample())[4]["episode_frame_number"] == start + 4


@pytest.mark.parametrize("obs_type", ["ram", "grayscale"])
def test_frames_do_not_depend_on_the_inner_observation(obs_type):
    frames = [AtariWrapper(emulator(obs_type=kind), grayscale_obs=False).reset(seed=0)[0] for kind in ("rgb", obs_type)]
    np.testing.assert_array_equal(*frames)


def test_observations_are_never_overwritten():
    env = make_env("pong", frame_skip=1, screen_size=(160, 210))  # Nothing to pool or resize.
    frame = env.reset(seed=0)[0]
    kept = frame.copy()
    later = [env.step(NOOP)[0] for _ in range(80)]
    np.testing.assert_array_equal(frame, kept)
    assert not np.array_equal(later[-1], kept)


def test_stages_lead_to_the_observation():
    env = AtariWrapper(emulator("Asteroids"))
    env.reset(seed=0)
    observation, stages = env.step(NOOP)[0], env.stages()
    assert list(stages) == ["screen", "grey", "previous", "pooled", "observation"]
    np.testing.assert_array_equal(stages["pooled"], np.maximum(stages["grey"], stages["previous"]))
    np.testing.assert_array_equal(stages["observation"], observation)


@pytest.mark.parametrize("env_id", ["ALE/Boxing-v5", "Boxing-v4"])
def test_an_environment_that_skips_frames_is_refused_with_the_fix(env_id):
    env = gym.make(env_id)
    for frame_skip in (1, 4):
        with pytest.raises(ValueError, match=f"make\\('{env_id}', frameskip=1\\)"):
            AtariWrapper(env, frame_skip=frame_skip)


def test_other_unfit_environments_and_options_are_refused():
    with pytest.raises(TypeError, match="needs an Atari environment"):
        AtariWrapper(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="already preprocessed"):
        AtariWrapper(make_env("pong"))
    env = emulator()
    bad = [("noop_max", -1), ("frame_skip", 0), ("frame_skip", 2.5), ("screen_size", (1, 2, 3)), ("screen_size", 0)]
    for option, value in [*bad, ("max_episode_steps", 0)]:
        with pytest.raises(ValueError, match=option):
            AtariWrapper(env, **{option: value})
