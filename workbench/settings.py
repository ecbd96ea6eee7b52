"""The settings that every model shares. Each model adds its own in a subclass, and brings the presets."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import Field

from workbench.checks import Count, Index, NonNegative, Positive, Real, Share, Whole, check_names, plain_errors

Several = Annotated[Whole, Field(ge=2)]
Precision = Literal["auto", "float32", "bfloat16"]
if TYPE_CHECKING:  # by the time that a network is built, the size has given every width
    Width = int
else:
    Width = Count | None

UNSAVED = ("device", "precision", "graphs", "compile", "env_workers", "env_timeout")
WIDTHS = ("deter", "hidden", "stoch", "classes", "depth", "units", "layers")
# What other libraries call them, for the message that refuses such a name.
SYNONYMS = dict(model_size="size", learning_rate="lr", gamma="discount", num_envs="envs", buffer_size="replay_size")


def setting(default: Any, meaning: str, *, fixed: bool = False, limit: int | None = None) -> Any:
    """A saved run cannot change one that is `fixed`. Past its `limit`, even measuring a run's needs takes minutes."""
    return Field(default, description=meaning, json_schema_extra={"fixed": fixed, "limit": limit})


class RandomPlay(NamedTuple):
    """How one player departs from the actor's choices. Its games are logged under `name`."""

    name: str
    repeat_chance: float  # of taking its last action again, at each step
    random_chance: float  # of a uniform action, where it does not repeat


class Settings(pydantic.BaseModel):
    """The defaults are the paper's. The docs, the command line and Shift+Tab all take their words from here."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    seed: Index = setting(0, "Decides the first weights, the sampling and the environments' episodes.", fixed=True)

    # How this machine computes. These are not saved with a run.
    device: str = setting("auto", 'Where to compute: "cpu", "cuda" or "cuda:1". "auto" takes a GPU if there is one.')
    precision: Precision = setting("auto", '"float32" or "bfloat16". "auto" takes bfloat16 on the GPUs that have it.')
    graphs: bool = setting(True, "On a GPU, replay the update and the acting step as CUDA graphs.")
    compile: bool = setting(False, "Pass the losses through torch.compile, which makes the first update slow.")
    env_workers: Index = setting(0, "Processes among which the environments are shared. 0 steps them here.")
    env_timeout: Positive = setting(60.0, "Seconds that a worker may take over a step before it counts as hung.")

    # The model.
    model: str = setting("rssm", 'The world model: "rssm" (DreamerV3), "grid", "tiles" or your class.', fixed=True)
    size: str = setting("200m", 'A named size, such as "12m", which gives each width that you do not set.', fixed=True)
    key_kinds: dict[str, str] = setting({}, 'Reads a key as "image" or "vector", or says to "ignore" it.', fixed=True)
    learn_rewards: bool = setting(True, "Without it, the model has no reward head and no agent.", fixed=True)
    learn_agent: bool = setting(True, "Without it, only the world model learns, from random play.", fixed=True)
    discount: Share = setting(1 - 1 / 333, "γ, by which each later step's reward counts less.")
    reward_scale: Real = setting(1.0, "Multiplies the task's reward for the agent.")
    loss_scales: dict[str, NonNegative] = setting({}, 'Weights of the losses by name, such as {"rep": 0.5}.')

    # Data.
    envs: Count = setting(1, "Environments to collect from, in one batch.", fixed=True, limit=10_000)
    explorer_share: Annotated[Share, Field(lt=1)] = setting(0.0, "The share of those that always play at random.")
    prefill: Index = setting(1024, "Steps in replay before the first update.")
    train_ratio: Positive = setting(32.0, "Replayed steps for each collected step.")
    batch_size: Count = setting(16, "Sequences in a batch.", limit=100_000)
    batch_length: Several = setting(64, "Steps in each sequence.", limit=10_000)
    replay_size: Count | None = setting(None, "Steps that replay holds. None is 5 million, within 4 GiB.", fixed=True)

    # The optimiser.
    lr: NonNegative = setting(4e-5, "The learning rate.")
    muon_lr: Positive | None = setting(None, "Train hidden matrices with Muon at this rate. It follows a new lr.")
    warmup: Index = setting(1000, "Updates over which the learning rate rises from zero.")
    lr_decay: Count | None = setting(None, "The learning rate is divided by 1 + updates / lr_decay, and at most by 8.")

    # Records.
    log_every: Count = setting(10, "Updates that are averaged into one row of the metrics.")
    eval_every: Count | None = setting(None, "Steps between two evaluations, which are logged as eval/score.")
    eval_episodes: Count = setting(5, "Games in each of those evaluations.")
    keep_every: Count | None = setting(None, "Updates between two snapshots of the weights, kept to look at.")
    save_every: Positive = setting(300.0, "Seconds of training between two saves.")

    @classmethod
    def marked(cls, mark: Literal["fixed", "limit"]) -> dict[str, Any]:
        """The settings that are fixed, or those that have a limit, with that."""
        marks: dict[str, Any] = {name: field.json_schema_extra or {} for name, field in cls.model_fields.items()}
        return {name: found[mark] for name, found in marks.items() if found.get(mark)}

    @pydantic.model_validator(mode="after")
    def _within_limits(self) -> Self:
        for name, limit in self.marked("limit").items():
            if (value := getattr(self, name) or 0) > limit:
                raise ValueError(f"{name}={value:,} is past the limit of {limit:,}. Lower it.")
        return self

    @pydantic.field_validator("loss_scales")
    @classmethod
    def _without_prefix(cls, given: dict[str, float]) -> dict[str, float]:
        """A name means the same with or without the "loss/" that the metrics put before it."""
        scales = {name.strip().removeprefix("loss/"): scale for name, scale in given.items()}
        if len(scales) < len(given):
            raise ValueError(f"loss_scales names a loss twice, in {list(given)}. Give each one scale.")
        return scales

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with what would give it one."""
        return {}

    def random_play(self, players: int) -> list[RandomPlay]:
        """For the players of the last environments. Explorers hold each action for 2 to 16 steps on average.

        That carries them further than a new action at each step would (Dabney et al., 2021).
        """
        rows = int(self.explorer_share * self.envs) * players
        return [RandomPlay("explorer", 1 - 0.5 ** (1 + (row + 1) % 4), 1.0) for row in range(rows)]

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A checked copy with `changes`. `muon_lr` follows a new `lr`, unless it is given too."""
        check_names("setting", changes, type(self).model_fields, SYNONYMS)
        with plain_errors(title=type(self).__name__):
            new = type(self)(**{**dict(self), **changes})
        if self.muon_lr and self.lr and new.lr != self.lr and "muon_lr" not in changes:
            return new.replace({"muon_lr": float(f"{self.muon_lr * new.lr / self.lr:.6g}") or None})
        return new

    def saved(self) -> dict[str, Any]:
        """Those that belong to the run, and not to the machine."""
        return self.model_dump(exclude=set(UNSAVED))
