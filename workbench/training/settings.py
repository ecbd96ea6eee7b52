"""Every setting of a run, the presets, and the one place that resolves them."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.checks import check_names, checked_number
from workbench.models.catalog import ARCHITECTURE_FIELDS
from workbench.models.observations import VectorKey
from workbench.models.parts import PARTS
from workbench.models.sizes import SIZES, Architecture, size_name

FROM_ZERO, SHARE, FROM_TWO = (0, math.inf), (0, 1), (2, math.inf)


def _setting(default: Any, meaning: str, limits: tuple[float, float] | None = None) -> Any:
    """A number must lie within `limits`, or be above zero if there are none."""
    value: dict[str, Any] = {"default_factory": dict} if default == {} else {"default": default}
    return field(**value, metadata={"help": meaning, "limits": limits})


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's. The docs, the command line and Shift+Tab all take their words from here."""

    seed: int = _setting(0, "Decides the first weights, the sampling and the environments' episodes.", FROM_ZERO)

    # How this machine computes. These are not saved with a run.
    device: str = _setting("auto", 'Where to compute: "cpu", "cuda" or "cuda:1". "auto" takes a GPU if there is one.')
    precision: str = _setting("auto", '"float32" or "bfloat16". "auto" takes bfloat16 on the GPUs that have it.')
    graphs: bool = _setting(True, "On a GPU, replay the update and the acting step as CUDA graphs.")
    compile: bool = _setting(False, "Pass the losses through torch.compile, which makes the first update slow.")
    env_workers: int = _setting(0, "Processes among which the environments are shared. 0 steps them here.", FROM_ZERO)
    env_timeout: float = _setting(60.0, "Seconds that a worker may take over a step before it counts as hung.")

    # Networks.
    model: str = _setting("rssm", 'The world model: "rssm" as in DreamerV3, or the "grid" of cells for images.')
    size: str = _setting("200m", 'A named size, such as "12m", which gives each width below that you do not set.')
    deter: int | None = _setting(None, "The width of the recurrent state, a multiple of 8.")
    hidden: int | None = _setting(None, "The width of the layers inside the RSSM.")
    stoch: int | None = _setting(None, "The number of categorical latents.")
    classes: int | None = _setting(None, "The number of classes of each latent.")
    depth: int | None = _setting(None, "Scales the channels of the image networks.")
    units: int | None = _setting(None, "The width of the layers outside the RSSM.")
    layers: int | None = _setting(None, "Layers in the vector encoder and decoder, the actor and the critic.")
    bins: int = _setting(255, "The odd number of bins over which rewards and values are predicted.")
    image_net: str = _setting("conv", 'The image encoder and decoder: "conv" as in the paper, "lines" or "dense".')
    gain: float | None = _setting(None, "Centres observations, and is the loss of predicting only a key's mean.")
    rescale: bool = _setting(False, "With gain, centre and scale a key anew when its values outgrow the prefill's.")
    key_kinds: dict = _setting({}, 'Treats an observation key as an "image" or a "vector", or says to "ignore" it.')

    # Data.
    envs: int = _setting(1, "Environments to collect from. Their actions are chosen in one batch.")
    prefill: int = _setting(1024, "Steps in replay before the first update.", FROM_ZERO)
    train_ratio: float = _setting(32.0, "Replayed steps for each collected step.")
    batch_size: int = _setting(16, "Sequences in a batch.")
    batch_length: int = _setting(64, "Steps in each sequence.", FROM_TWO)
    replay_size: int | None = _setting(None, "Steps that replay holds. None is 5 million or 4 GiB, whichever is less.")
    ending_share: float = _setting(0.0, "The share of a batch's sequences that hold a recent terminal step.", SHARE)
    event_share: float = _setting(0.0, "The share that hold a recent change of reward, or else an ending.", SHARE)
    blind_share: float = _setting(0.0, "The share that stop observing at a random step, and dream the rest.", SHARE)

    # Losses.
    discount: float = _setting(1 - 1 / 333, "γ, by which each later step's reward counts less.", SHARE)
    return_lambda: float = _setting(0.95, "λ. Higher values trust imagined rewards more, and the critic less.", SHARE)
    horizon: int = _setting(15, "Steps in each imagined rollout, or for which each tried action is held.")
    imagine_last: int | None = _setting(None, "Imagine from only this many last steps of each sequence.", FROM_TWO)
    tries: int | None = _setting(None, "Train the actor by trying this many actions, not by REINFORCE.", FROM_TWO)
    entropy: float = _setting(3e-4, "The actor's bonus for staying undecided.", FROM_ZERO)
    free_nats: float = _setting(1.0, "A KL between posterior and prior below this costs nothing.", FROM_ZERO)
    loss_scales: dict = _setting({}, 'Weights of the losses, by their names in the metrics, such as {"rep": 0.5}.')
    blind_weight: float = _setting(1.0, "The weight of a dreamt step's reconstruction, with blind_share.", FROM_ZERO)
    reward_scale: float = _setting(1.0, "Multiplies the task's reward for the actor and critic.", (-math.inf, math.inf))

    # Optimiser.
    lr: float = _setting(4e-5, "The learning rate.", FROM_ZERO)
    muon_lr: float | None = _setting(None, "Train the hidden matrices with Muon at this rate. It follows a new lr.")
    warmup: int = _setting(1000, "Updates over which the learning rate rises from zero.", FROM_ZERO)
    lr_decay: int | None = _setting(None, "The learning rate is divided by 1 + updates / lr_decay, and at most by 8.")
    actor_lr_share: float = _setting(1.0, "The actor's share of the learning rate.", FROM_ZERO)
    slow_rate: float = _setting(0.02, "How far the slow critic moves towards the critic in each update.", SHARE)

    # Records.
    log_every: int = _setting(10, "Updates that are averaged into one row of the metrics.")
    eval_every: int | None = _setting(None, "Steps between two evaluations, which the metrics hold as eval/score.")
    eval_episodes: int = _setting(5, "Games in each of those evaluations.")
    keep_every: int | None = _setting(None, "Updates between two snapshots of the weights, which are kept to look at.")
    save_every: float = _setting(300.0, "Seconds of training between two saves.")

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        object.__setattr__(self, "loss_scales", _loss_scales(self.loss_scales))
        object.__setattr__(self, "size", size_name(self.size))
        check_names("precision", [self.precision], ("auto", "float32", "bfloat16"), {"bf16": "bfloat16"})

    def replace(self, changes: Mapping[str, Any]) -> "Settings":
        words = _OTHER_WORDS | {part: part for part in PARTS}
        check_names("setting", changes, [setting.name for setting in dataclasses.fields(self)], words)
        changed = dataclasses.replace(self, **changes)
        if self.muon_lr and self.lr and changed.lr != self.lr and "muon_lr" not in changes:
            return dataclasses.replace(changed, muon_lr=float(f"{self.muon_lr * changed.lr / self.lr:.6g}") or None)
        return changed

    def with_widths(self) -> "Settings":
        """With every width spelt out, as a run records them."""
        unset = [name for name in ARCHITECTURE_FIELDS if getattr(self, name) is None]
        return self.replace({name: getattr(SIZES[self.size], name) for name in unset})

    def model_config(self) -> dict[str, Any]:
        """The `model_config_dict` of the catalog."""
        given = {name: value for name in ARCHITECTURE_FIELDS if (value := getattr(self, name)) is not None}
        return {"model_size": self.size, "key_kinds": self.key_kinds, **given}


UNSAVED = ("device", "precision", "graphs", "compile", "env_workers", "env_timeout")

# What a saved run's weights, replay and random streams were built for.
_SHAPING = [name for name in ARCHITECTURE_FIELDS if name != "free_nats"]
FIXED = ("seed", "size", *_SHAPING, "key_kinds", "envs", "replay_size")

# What other libraries call them, for the message that refuses such a name.
_OTHER_WORDS = {
    "model_size": "size",
    "learning_rate": "lr",
    "gamma": "discount",
    "num_envs": "envs",
    "buffer_size": "replay_size",
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(
        size="quick",
        bins=127,
        gain=100.0,
        rescale=True,
        envs=8,
        prefill=512,
        train_ratio=16.0,
        batch_size=32,
        batch_length=8,
        ending_share=0.25,
        return_lambda=1.0,
        horizon=30,
        imagine_last=2,
        entropy=0.01,
        free_nats=0.1,
        lr=5e-3,
        muon_lr=0.02,
        warmup=20,
        lr_decay=500,
        actor_lr_share=0.25,
        slow_rate=0.1,
    ),
    "grid": dict(
        model="grid",
        size="grid",
        bins=127,
        gain=60.0,
        rescale=True,
        envs=16,
        train_ratio=4.0,
        batch_size=8,
        batch_length=8,
        event_share=0.25,
        blind_share=0.5,
        blind_weight=0.25,
        discount=0.97,
        return_lambda=0.8,
        horizon=2,
        tries=3,
        entropy=0.03,
        lr=4e-3,
        muon_lr=0.02,
        warmup=20,
        lr_decay=1000,
        slow_rate=0.05,
    ),
    "paper": {},
    "atari100k": dict(train_ratio=256.0, replay_size=110_000),
    "dmc_proprio": dict(size="1m", train_ratio=1024.0, envs=16),
}
# How `quick` adapts. A later group overrides an earlier one.
QUICK_WITH_DISCRETE_KEYS = dict(
    envs=16,
    prefill=1024,
    train_ratio=4.0,
    batch_length=4,
    ending_share=0.0,
    event_share=0.25,
    discount=0.98,
    return_lambda=0.8,
    horizon=8,
    imagine_last=4,
    loss_scales={"obs": 5.0},
)
QUICK_WITH_WIDE_VECTORS = dict(
    gain=1000.0,
    envs=16,
    train_ratio=8.0,
    batch_size=64,
    batch_length=4,
    ending_share=0.0,
    discount=0.97,
    return_lambda=0.8,
    horizon=8,
    entropy=0.005,
    actor_lr_share=0.4,
)
QUICK_WITH_CONTINUOUS_ACTIONS = dict(
    layers=2,
    prefill=1024,
    train_ratio=24.0,
    batch_length=6,
    discount=0.98,
    return_lambda=0.9,
    horizon=10,
    imagine_last=4,
    entropy=1e-3,
    actor_lr_share=0.4,
)
QUICK_WITH_IMAGES = dict(
    size="quick_pixels",
    image_net="lines",
    gain=2000.0,
    envs=2,
    prefill=1024,
    train_ratio=32.0,
    batch_size=16,
    batch_length=8,
    horizon=15,
    free_nats=1.0,
    lr=4e-3,
    muon_lr=0.01,
    lr_decay=1000,
)
WIDE, FEW_CLASSES = 100, 100  # numbers in all the vector keys, and classes in all the discrete ones
# A GPU takes about as long for a far larger batch. The updates per step stay as they are.
GPU_BATCH_FACTOR = 4


def resolve_settings(
    preset: str,
    changes: Mapping[str, Any],
    has_images: bool = False,
    continuous: bool = False,
    on_gpu: bool = False,
    vectors: Sequence[VectorKey] = (),
) -> Settings:
    """The checked settings of a new run, with every width spelt out. Only `quick` depends on the last four."""
    check_names("preset", [preset], PRESETS)
    values = dict(PRESETS[preset])
    if preset == "quick":
        if not has_images:
            usual, widths = _quick_for(vectors)
            values |= usual | ({} if changes.keys() & {"size", *widths} else widths)
        values |= (QUICK_WITH_CONTINUOUS_ACTIONS if continuous else {}) | (QUICK_WITH_IMAGES if has_images else {})
        if on_gpu:
            values |= {name: GPU_BATCH_FACTOR * values[name] for name in ("batch_size", "train_ratio")}
            values["imagine_last"] = None
    settings = Settings(**values).replace(changes).with_widths()
    Architecture(**{name: getattr(settings, name) for name in ARCHITECTURE_FIELDS})  # checks that the widths fit
    return settings


def _quick_for(vectors: Sequence[VectorKey]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For an observation of these keys alone: settings, and widths that hold unless the user has chosen some."""
    width, counts = sum(key.shape[0] for key in vectors), [count for key in vectors for count in key.classes]
    larger = dict(deter=256, hidden=128, units=128, layers=2)
    if vectors and all(key.classes for key in vectors):
        latents = dict(stoch=len(counts), classes=3 * max(counts))
        return QUICK_WITH_DISCRETE_KEYS, latents if width <= FEW_CLASSES else larger
    return (QUICK_WITH_WIDE_VECTORS, larger) if width > WIDE else ({}, {})


def _checked(setting: dataclasses.Field, value: Any) -> Any:
    """`value` as the plain type that JSON can hold: 1e5 and NumPy's numbers pass for whole numbers."""
    name, kinds = setting.name, typing.cast(Any, typing.get_args(setting.type) or [setting.type])
    kind, *optional = kinds
    if value is None and optional:
        return None
    if kind is str:
        return str(value)
    if kind is bool:
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if kind is dict:
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict, not {value!r}.")
        return dict(value)
    return checked_number(name, value, kind, setting.metadata["limits"])


def _loss_scales(given: Mapping[Any, Any]) -> dict[str, float]:
    """A name means the same with or without the "loss/" that the metrics put before it."""
    scales = {
        str(name).strip().removeprefix("loss/"): checked_number(f"loss_scales[{name!r}]", scale, float, FROM_ZERO)
        for name, scale in given.items()
    }
    if len(scales) < len(given):
        raise ValueError(f"loss_scales names a loss twice, in {list(given)}. Give each one scale.")
    return scales
