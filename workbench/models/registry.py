"""The list of models, and the way from a preset and a user's keywords to one of them."""

from collections.abc import Mapping
from typing import Any

import torch

from workbench.checks import check_names
from workbench.models.actions import Actions
from workbench.models.agent import Agent
from workbench.models.base import Model
from workbench.models.grid import Grid
from workbench.models.observations import Observations
from workbench.models.parts import PARTS
from workbench.models.rng import as_global
from workbench.models.tiles import Tiles
from workbench.settings import SYNONYMS, Settings

MODELS: dict[str, type[Model]] = {"rssm": Agent, "grid": Grid, "tiles": Tiles}
PRESETS = {preset: model for model in MODELS.values() for preset in model.presets}  # the model that brings each
OWN = "own"  # the setting `model` of a run with a model of the user's


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `Experiment`, as its settings and the user's own parts. A class as `model` is such a part."""
    settings = {name: value for name, value in keywords.items() if name not in PARTS}
    parts = {name: keywords[name] for name in PARTS if keywords.get(name) is not None}
    if (model := settings.pop("model", None)) is None or isinstance(model, str):
        return settings | ({"model": model} if model else {}), parts
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise TypeError(f"model must be a name or a subclass of workbench.Model, not {model!r}.")
    if parts and not issubclass(model, Agent):
        raise ValueError(f"A whole model of your own has no place for {', '.join(parts)}. Build that into it.")
    return settings | {"model": OWN}, parts | {"model": model}


def resolve_settings(
    preset: str, keywords: Mapping[str, Any], spaces: tuple[Observations, Actions] | None = None, on_gpu: bool = False
) -> Settings:
    """The checked settings of a new run, with every width spelt out. A preset may adapt to the `spaces`."""
    check_names("preset", [preset], PRESETS)
    given, parts = split_keywords(keywords)
    check_names("setting", given, [*Settings.model_fields, *PARTS], SYNONYMS)
    owner = PRESETS[preset]
    values = owner.presets[preset] if spaces is None else owner.adapt(preset, *spaces, on_gpu, given)
    model = model_class({**values, **given}.get("model", "rssm"), parts)
    if not issubclass(model, owner):  # whose losses have other names
        values = values | {"loss_scales": {}}
    return with_widths(Settings().replace(values).replace(model.defaults).replace(given), model)


def with_widths(settings: Settings, model: type[Model]) -> Settings:
    """Each width that is not set comes from the named size, which may be typed in any letter case."""
    names = {name.lower(): name for name in model.sizes}
    if (size := names.get(settings.size.strip().lower())) is None:
        raise ValueError(f"Unknown model size {settings.size!r}. The known sizes are {', '.join(model.sizes)}.")
    unset = {name: width for name, width in model.sizes[size].items() if getattr(settings, name) is None}
    return settings.replace({"size": size, **unset})


def model_class(name: str, parts: Mapping[str, Any]) -> type[Model]:
    if "model" in parts:
        return parts["model"]
    check_names("model", [name], MODELS)
    return MODELS[name]


def build_model(
    observations: Observations, actions: Actions, settings: Settings, parts: Mapping[str, Any], seed: int
) -> Model:
    """The `seed` decides its weights."""
    inner = {name: part for name, part in parts.items() if name != "model"}
    with as_global(torch.Generator().manual_seed(seed)):
        model = model_class(settings.model, parts)(observations, actions, settings, **inner)
    model.own = tuple(parts)
    return model.eval()  # a user's modules are in training mode only during an update
