"""What a run's scores show, as sentences. Where the games so far leave any doubt, there is none."""

import statistics
from typing import Any

from workbench.models.nn.distributions import LARGEST_BIN
from workbench.training.trainer import Trainer

EVERY = 100  # updates between two checks by `train`
LONG_GAME = 1000  # steps of each environment, and twice as many in all
PATIENCE = 2000  # updates, before which a score is not judged
FEWEST_GAMES, MOST_GAMES = 10, 200  # whose scores are compared
LENGTHS = ("length", "explorer/length", "lapsing/length")  # every game logs one of these


def advice(trainer: Trainer) -> dict[str, str]:
    """What is wrong now, by a name that stays the same as the run goes on."""
    rows, steps, envs = list(trainer.rows), trainer.steps, trainer.settings.envs
    finished = sum(value for row in rows for name, value in row.items() if name in LENGTHS)
    if not finished and steps >= max(envs, 2) * LONG_GAME:
        return {
            "games": f"No game has finished in {steps // envs:,} steps of each environment, so there is no score yet. "
            "If games never end, set a time limit, as in env_options={'max_episode_steps': 500}."
        }
    settings, rewards = dict(trainer.settings), abs(trainer.replay.latest("reward").astype(float))
    has_bins = settings.get("heads") == "twohot" and not settings.get("reward_gain") and rewards.size
    if has_bins and max(rewards.max(), rewards.mean() / max(1 - settings["discount"], 1e-3)) > LARGEST_BIN:
        return {
            "rewards": f"The rewards, or their discounted sum, pass ±{LARGEST_BIN:.2g}, where the two-hot bins end. "
            "Divide them in the environment, as with gymnasium.wrappers.TransformReward."
        }
    seeks_score = any("entropy" in row and "extra_reward" not in row for row in rows)
    latest = [row for row in rows if "score" in row and _began(row, envs) > 0.75 * steps][-MOST_GAMES:]
    if trainer.updates < PATIENCE or not seeks_score or len(latest) < FEWEST_GAMES:
        return {}
    if (steps - finished) / envs > 2 * statistics.fmean(row["length"] for row in latest):
        return {}  # the games under way have outlasted those that ended, and may be far better
    explorers = [row["explorer/score"] for row in rows if "explorer/score" in row]
    random = explorers or [row["score"] for row in rows if "score" in row and not row["update"]]
    scores = [row["score"] for row in latest]
    if len(random) < FEWEST_GAMES or not _no_better(scores, random):
        return {}
    return {
        "score": f"After {trainer.updates:,} updates, the last {len(scores)} games score "
        f"{statistics.fmean(scores):.3g} on average. That is no better than the {statistics.fmean(random):.3g} of "
        f"{len(random):,} games {'played at random' if explorers else 'before the first update'}."
    }


def _began(game: dict[str, Any], envs: int) -> int:
    return game["step"] - envs * game["length"]


def _no_better(scores: list[float], random: list[float]) -> bool:
    """No gain is seen, and there are enough games to rule out one of half of random play's deviation."""
    if min(scores) >= max(random) > min(random):  # as good as the luckiest game, every time
        return False
    gain = statistics.mean(scores) - statistics.mean(random)
    margin = 2 * sum(statistics.variance(games) / len(games) for games in (scores, random)) ** 0.5
    return gain <= margin and gain + margin <= statistics.stdev(random) / 2
