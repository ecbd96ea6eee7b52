"""Reading what earlier formats hold as today's (docs/runs.md). No file is rewritten until the run is saved."""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.nested import prefixed, under

# Format 1's names for the state in replay. A run keeps such files after it is saved again, until they are replaced.
STATE_FIELDS = {"deter": "state/deter", "stoch": "state/stoch"}

# Up to format 3, every run saved the settings of all designs. At these values, a departure from the paper is off.
_OFF: dict[str, Any] = dict.fromkeys(["gain", "reward_gain", "tries", "tile"]) | {
    "image_net": "conv",
    "actor_lr_share": 1,
}
_OFF |= dict.fromkeys(["rescale", "balance", "linked_prior", "memory", "ending_share", "event_share"], False)
_OFF |= {"reweight": True, "blind_share": 0, "blind_weight": 1, "lapse_share": 0}
_NOT_OF_TILES = {*_OFF, "deter", "stoch", "bins", "horizon", "imagine_last", "free_nats"}
_NOT_OF_TILES -= {"tile", "lapse_share", "actor_lr_share"}


def index(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of run.json."""
    if saved["format"] < 2:
        saved["env"] = env(saved["env"])
    if saved["format"] < 3:
        saved["settings"]["reweight"] = not any(map(saved["settings"].get, ("ending_share", "event_share")))
        saved["counters"]["pending_replay_steps"] = saved["counters"].pop("owed")
        if saved["collector"]:
            saved["collector"].setdefault("chosen", saved["collector"]["turn"] > 0)
    if saved["format"] < 4:
        _keep_own_settings(saved)
    return saved


def _keep_own_settings(saved: dict[str, Any]) -> None:
    old, given = saved["settings"], (saved.get("call") or {}).get("given", [])
    if old.setdefault("model", "rssm") == "tiles":
        saved["settings"] = {name: value for name, value in old.items() if name not in _NOT_OF_TILES}
        given[:] = [name for name in given if name not in _NOT_OF_TILES]
        return
    if old["model"] != "own":  # whose code may read any
        saved["settings"] = {k: x for k, x in old.items() if k != "tile" and (k not in _OFF or x != _OFF[k])}
    # Explorers turned the critic's loss on real steps off.
    saved["settings"]["repval_loss"] = bool(old.get("tries")) or old.get("explorer_share", 0) * old["envs"] < 1
    if saved["env"]["name"] == "your recordings":  # `from_data` chose these, which now belong to the preset
        given[:] = [name for name in given if (name, old.get(name)) not in [("gain", 5000), ("lr_decay", 100)]]


def env(source: dict[str, Any]) -> dict[str, Any]:
    """An environment's name and options, spelling out what they meant in format 1: DeepMind Control's free camera."""
    options = source["options"]
    if not (str(source["name"]).startswith("dm_control/") and options.get("pixels")):
        return source
    camera = {"camera_id": -1, "height": 240, "width": 320} | (options.get("render_kwargs") or {})
    return source | {"options": options | {"render_kwargs": camera}}


def call(settings: dict[str, Any], preset: str) -> dict[str, Any]:
    """Format 1 does not record the call that made a run. Of its presets, only `quick` had a gain."""
    was_quick = settings.get("gain") is not None
    return {"preset": "quick" if was_quick else "paper" if preset == "quick" else preset, "given": []}


def weights(saved: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A model's tensors. They tell their own format, since a run keeps its snapshots when it is saved again."""
    if "scene.similar" not in saved:
        return saved
    own = model.state_dict()  # With the newer maps at zero and no walls, format 3's tile model dreams as it did.
    newer = {name: x for name, x in own.items() if name.endswith((".far_place", ".stressed"))}
    newer |= {name: torch.zeros_like(x) for name, x in own.items() if ".far." in name or ".steer." in name}
    newer["scene.moves"] = torch.ones_like(saved["scene.usual"], dtype=torch.bool)
    return newer | {name: x for name, x in saved.items() if name != "scene.similar"}


def tensors(saved: dict[str, Any], index: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The content of the state file."""
    for part in "agent", "best":
        saved |= prefixed(part, weights(under(part, saved), model))
        saved.pop(f"{part}/scene.similar", None)
    if index["format"] < 3 and index["settings"].get("tries"):  # one buffer served both ways of training the actor
        saved["agent/value_spreads"] = saved["agent/return_range"].clone()
        saved["agent/return_range"].zero_()
    if index["format"] < 4 and "agent/return_range" in saved:
        saved["agent/advantage_moments"] = torch.zeros(3)
    if index["format"] > 1:
        return saved
    renamed = {f"collector/{old}": f"collector/{new}" for old, new in STATE_FIELDS.items()}
    saved = {renamed.get(name, name): value for name, value in saved.items()}
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    sizes = [weight.numel() for weight in trained.values()]
    for moment in saved.keys() & {"optimizer/mean", "optimizer/square"}:  # each was one vector, over all weights
        if len(saved[moment]) != sum(sizes):
            raise ValueError("This run's trainable weights do not fit. Pass parts like the saved ones.")
        for (name, weight), part in zip(trained.items(), saved.pop(moment).split(sizes), strict=True):
            saved[f"{moment}/{name}"] = part.view_as(weight)
    return saved
