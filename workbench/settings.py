"""Every setting of a run. The presets that give them values belong to the models."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from workbench.checks import Count, Index, NonNegative, Positive, Real, Share, Whole, check_names, plain_errors

Several = Annotated[Whole, Field(ge=2)]
Precision = Literal["auto", "float32", "bfloat16"]
ImageNet = Literal["conv", "dense", "lines"]
if TYPE_CHECKING:  # by the time that a network is built, the size has given every width
    Width = int
else:
    Width = Count | None

BLOCKS = 8  # of the recurrent core
UNSAVED = ("device", "precision", "graphs", "compile", "env_workers", "env_timeout")
WIDTHS = ("deter", "hidden", "stoch", "classes", "depth", "units", "layers")
# What a saved run's weights, replay and random streams were built for.
FIXED: tuple[str, ...] = ("seed", "model", "size", *WIDTHS, "bins", "linked_prior", "memory", "image_net", "gain")
FIXED += ("tile", "balance", "reward_gain", "key_kinds", "envs", "replay_size", "learn_rewards", "learn_agent")
# Past these, even measuring what an experiment needs would take minutes.
LIMITS = {"envs": 10_000, "layers": 100, "batch_size": 100_000, "batch_length": 10_000, "horizon": 1000, "tries": 1000}
# What other libraries call them, for the message that refuses such a name.
SYNONYMS = dict(model_size="size", learning_rate="lr", gamma="discount", num_envs="envs", buffer_size="replay_size")


def _setting(default: Any, meaning: str) -> Any:
    return Field(default, description=meaning)


class Settings(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The defaults are the paper's. The docs, the command line and Shift+Tab all take their words from here."""

    seed: Index = _setting(0, "Decides the first weights, the sampling and the environments' episodes.")

    # How this machine computes. These are not saved with a run.
    device: str = _setting("auto", 'Where to compute: "cpu", "cuda" or "cuda:1". "auto" takes a GPU if there is one.')
    precision: Precision = _setting("auto", '"float32" or "bfloat16". "auto" takes bfloat16 on the GPUs that have it.')
    graphs: bool = _setting(True, "On a GPU, replay the update and the acting step as CUDA graphs.")
    compile: bool = _setting(False, "Pass the losses through torch.compile, which makes the first update slow.")
    env_workers: Index = _setting(0, "Processes among which the environments are shared. 0 steps them here.")
    env_timeout: Positive = _setting(60.0, "Seconds that a worker may take over a step before it counts as hung.")

    # Networks.
    model: str = _setting("rssm", 'The world model, by name ("rssm" is DreamerV3) or as a class of your own.')
    size: str = _setting("200m", 'A named size, such as "12m", which gives each width below that you do not set.')
    deter: Width = _setting(None, "The width of the recurrent state, a multiple of 8.")
    hidden: Width = _setting(None, "The width of the layers inside the RSSM.")
    stoch: Width = _setting(None, "The number of categorical latents.")
    classes: Width = _setting(None, "The number of classes of each latent.")
    depth: Width = _setting(None, "Scales the channels of the image networks.")
    units: Width = _setting(None, "The width of the layers outside the RSSM.")
    layers: Width = _setting(None, "Layers in the vector encoder and decoder, the actor and the critic.")
    bins: Count = _setting(255, "The odd number of bins over which rewards and values are predicted.")
    linked_prior: bool = _setting(False, "The prior draws each latent given those before it, not by itself.")
    memory: bool = _setting(False, "Adds the losses recall and rew/ahead, and gates that help the state to remember.")
    image_net: ImageNet = _setting("conv", 'The image encoder and decoder: "conv" as in the paper, "lines" or "dense".')
    tile: Count | None = _setting(None, "The side of the tile model's tiles, in pixels. None makes about 16 each way.")
    gain: Positive | None = _setting(None, "Standardises observations and weights their reconstruction loss.")
    balance: bool = _setting(False, "With gain, weights a key by the root of its size, and standardises one-hots.")
    reward_gain: Positive | None = _setting(None, "Standardises rewards and values, and weights rew and con.")
    rescale: bool = _setting(False, "With gain, standardise a key again when its values outgrow their scale.")
    key_kinds: dict[str, str] = _setting({}, 'Reads a key as an "image" or a "vector", or says to "ignore" it.')

    # Data.
    envs: Count = _setting(1, "Environments to collect from. Their actions are chosen in one batch.")
    explorer_share: Annotated[Share, Field(lt=1)] = _setting(0.0, "The share of those that always play at random.")
    lapse_share: Annotated[Share, Field(lt=1)] = _setting(0.0, "The share in which the agent plays with lapses.")
    prefill: Index = _setting(1024, "Steps in replay before the first update.")
    train_ratio: Positive = _setting(32.0, "Replayed steps for each collected step.")
    batch_size: Count = _setting(16, "Sequences in a batch.")
    batch_length: Several = _setting(64, "Steps in each sequence.")
    replay_size: Count | None = _setting(None, "Steps that replay holds. None is 5 million, within 4 GiB.")
    ending_share: Share = _setting(0.0, "The share of a batch's sequences that hold a recent terminal step.")
    event_share: Share = _setting(0.0, "The share that hold a recent change of reward or an ending.")
    reweight: bool = _setting(True, "Weights those two kinds of sequence down, so that chances stay true.")
    blind_share: Share = _setting(
        0.0, "The share of sequences that stop observing at a random step, and dream the rest."
    )

    # Losses.
    learn_rewards: bool = _setting(True, "Without it, the model has no reward head and no agent.")
    learn_agent: bool = _setting(
        True, "Without it, only the world model learns, and any environment is played at random."
    )
    discount: Share = _setting(1 - 1 / 333, "γ, by which each later step's reward counts less.")
    return_lambda: Share = _setting(0.95, "λ. Higher values trust imagined rewards more, and the critic less.")
    horizon: Count = _setting(15, "Steps in each imagined rollout, or for which each tried action is held.")
    imagine_last: Several | None = _setting(None, "Imagine from only this many last steps of each sequence.")
    tries: Several | None = _setting(None, "Train the actor by trying this many actions, not by REINFORCE.")
    entropy: NonNegative = _setting(3e-4, "The weight of the actor's entropy bonus.")
    free_nats: NonNegative = _setting(1.0, "A KL between posterior and prior below this costs nothing.")
    loss_scales: dict[str, NonNegative] = _setting({}, 'Weights of the losses by name, such as {"rep": 0.5}.')
    blind_weight: NonNegative = _setting(1.0, "The weight of a dreamt step's reconstruction, with blind_share.")
    reward_scale: Real = _setting(1.0, "Multiplies the task's reward for the actor and critic.")

    # Optimiser.
    lr: NonNegative = _setting(4e-5, "The learning rate.")
    muon_lr: Positive | None = _setting(None, "Train hidden matrices with Muon at this rate. It follows a new lr.")
    warmup: Index = _setting(1000, "Updates over which the learning rate rises from zero.")
    lr_decay: Count | None = _setting(None, "The learning rate is divided by 1 + updates / lr_decay, and at most by 8.")
    actor_lr_share: NonNegative = _setting(1.0, "The actor's share of the learning rate.")
    slow_rate: Share = _setting(0.02, "How far the slow critic moves towards the critic in each update.")

    # Records.
    log_every: Count = _setting(10, "Updates that are averaged into one row of the metrics.")
    eval_every: Count | None = _setting(None, "Steps between two evaluations, which are logged as eval/score.")
    eval_episodes: Count = _setting(5, "Games in each of those evaluations.")
    keep_every: Count | None = _setting(None, "Updates between two snapshots of the weights, kept to look at.")
    save_every: Positive = _setting(300.0, "Seconds of training between two saves.")

    @pydantic.field_validator(*LIMITS)
    @classmethod
    def _within_limits(cls, value: int | None, field: pydantic.ValidationInfo) -> int | None:
        if (value or 0) > (limit := LIMITS[str(field.field_name)]):
            raise ValueError(f"{field.field_name}={value:,} is past the limit of {limit:,}. Lower it.")
        return value

    @pydantic.field_validator("loss_scales")
    @classmethod
    def _without_prefix(cls, given: dict[str, float]) -> dict[str, float]:
        """A name means the same with or without the "loss/" that the metrics put before it."""
        scales = {name.strip().removeprefix("loss/"): scale for name, scale in given.items()}
        if len(scales) < len(given):
            raise ValueError(f"loss_scales names a loss twice, in {list(given)}. Give each one scale.")
        return scales

    @pydantic.model_validator(mode="after")
    def _widths_fit(self) -> Self:
        if (self.deter or 0) % BLOCKS:
            raise ValueError(f"deter must be a multiple of the core's {BLOCKS} blocks, not {self.deter}.")
        if self.bins < 3 or self.bins % 2 == 0:
            raise ValueError(f"bins must be odd and at least 3, so that the middle bin is zero, not {self.bins}.")
        return self

    @property
    def features(self) -> int:
        """The width of the RSSM's features."""
        return self.deter + self.stoch * self.classes

    @property
    def explorers(self) -> int:
        """How many of the environments play at random."""
        return int(self.explorer_share * self.envs)

    @property
    def lapsing(self) -> int:
        """How many environments before those have the agent play with lapses. The first never does."""
        return min(int(self.lapse_share * self.envs), self.envs - self.explorers - 1)

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A checked copy with `changes`. `muon_lr` follows a new `lr`, unless it is given too."""
        check_names("setting", changes, Settings.model_fields, SYNONYMS)
        with plain_errors():
            new = type(self)(**{**dict(self), **changes})
        if self.muon_lr and self.lr and new.lr != self.lr and "muon_lr" not in changes:
            return new.replace({"muon_lr": float(f"{self.muon_lr * new.lr / self.lr:.6g}") or None})
        return new

    def saved(self) -> dict[str, Any]:
        """Those that belong to the run, and not to the machine."""
        return self.model_dump(exclude=set(UNSAVED))
