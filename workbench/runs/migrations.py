"""Reading what earlier formats hold as today's (docs/runs.md). No file is rewritten until the run is saved."""

from typing import Any

from torch import nn

# Format 1's names for the state in replay. A run keeps such files after it is saved again, until they are replaced.
STATE_FIELDS = {"deter": "state/deter", "stoch": "state/stoch"}


def index(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of run.json."""
    if saved["format"] < 2:
        saved["env"] = env(saved["env"])
    if saved["format"] < 3:
        saved["settings"]["reweight"] = not any(map(saved["settings"].get, ("ending_share", "event_share")))
        saved["counters"]["pending_replay_steps"] = saved["counters"].pop("owed")
        if saved["collector"]:
            saved["collector"].setdefault("chosen", saved["collector"]["turn"] > 0)
    return saved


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


def tensors(saved: dict[str, Any], index: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The content of the state file."""
    if index["format"] < 3 and index["settings"].get("tries"):  # one buffer served both ways of training the actor
        saved["agent/value_spreads"] = saved["agent/return_range"].clone()
        saved["agent/return_range"].zero_()
    if index["format"] > 1:
        return saved
    renamed = {f"collector/{old}": f"collector/{new}" for old, new in STATE_FIELDS.items()}
    saved = {renamed.get(name, name): value for name, value in saved.items()}
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    sizes = [weight.numel() for weight in weights.values()]
    for moment in saved.keys() & {"optimizer/mean", "optimizer/square"}:  # each was one vector, over all weights
        if len(saved[moment]) != sum(sizes):
            raise ValueError("This run's trainable weights do not fit. Pass parts like the saved ones.")
        for (name, weight), part in zip(weights.items(), saved.pop(moment).split(sizes), strict=True):
            saved[f"{moment}/{name}"] = part.view_as(weight)
    return saved
