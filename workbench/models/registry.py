"""The list of models, and the way from a preset and a user's keywords to one of them."""

import pkgutil
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

import torch

from workbench.checks import check_names
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.dreamer import DreamerV3
from workbench.models.mixing import mixed
from workbench.models.observations import Observations
from workbench.models.parts import PARTS
from workbench.models.rng import as_global
from workbench.settings import SYNONYMS, Settings

# One line for each folder. Nothing else in the package imports a variant.
CLASSES: list[type[Model]] = [
    pkgutil.resolve_name("workbench.models.quick:Quick"),
    pkgutil.resolve_name("workbench.models.dreamer:DreamerV3"),
    pkgutil.resolve_name("workbench.models.grid:Grid"),
    pkgutil.resolve_name("workbench.models.tiles:Tiles"),
]
OWN = "own"  # the setting `model` of a run with a model of the user's
PRESETS = {preset: model for model in CLASSES for preset in model.presets}  # the class that brings each
_OWN_PRESETS = {values["model"]: name for one in CLASSES for name, values in one.presets.items() if "model" in values}
MODELS: dict[str, type[Model]] = {"rssm": DreamerV3} | {name: PRESETS[x] for name, x in _OWN_PRESETS.items()}
# The classes that those are built from, with settings of their own. Naming such a setting adds its class to a model,
# so that one departure at a time can be tried on the paper's algorithm.
DEPARTURES: list[type[Model]] = [
    base
    for base in dict.fromkeys(base for model in reversed(CLASSES) for base in model.__mro__ if issubclass(base, Model))
    if "settings_class" in vars(base) and base not in MODELS.values() and not issubclass(DreamerV3, base)
]
# Every setting of any model. Where two have one name, this is the paper's.
FIELDS = dict(ChainMap(DreamerV3.settings_class.model_fields, *(one.settings_class.model_fields for one in CLASSES)))


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `Experiment`, as its settings and the user's own parts. A class as `model` is such a part."""
    settings = {name: value for name, value in keywords.items() if name not in PARTS}
    parts = {name: keywords[name] for name in PARTS if keywords.get(name) is not None}
    if (model := settings.pop("model", None)) is None or isinstance(model, str):
        return settings | ({"model": model} if model else {}), parts
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise TypeError(f"model must be a name or a subclass of workbench.Model, not {model!r}.")
    if parts and not issubclass(model, DreamerV3):
        raise ValueError(f"A whole model of your own has no place for {', '.join(parts)}. Build that into it.")
    return settings | {"model": OWN}, parts | {"model": model}


def preset_for(preset: str, keywords: Mapping[str, Any]) -> str:
    """A model that is named with no preset and no size brings its own."""
    is_default = preset == "quick" and "size" not in keywords and isinstance(keywords.get("model"), str)
    return _OWN_PRESETS.get(keywords["model"], preset) if is_default else preset


def resolve_settings(
    preset: str, keywords: Mapping[str, Any], spaces: tuple[Observations, Actions] | None = None, recorded: bool = False
) -> Settings:
    """The checked settings of a new run, with every width spelt out. A preset may adapt to the `spaces`."""
    check_names("preset", [preset := preset_for(preset, keywords)], PRESETS)
    (given, parts), owner = split_keywords(keywords), PRESETS[preset]
    values = owner.presets[preset] if spaces is None else owner.adapt(preset, *spaces, keywords, recorded)
    model = _model({**values, **given}.get("model", "rssm"), parts)
    inherited = owner.settings_class.model_fields if "model" in parts else ()  # which the user's code may read
    kind = _settings_class(model, [*values, *inherited, *model.defaults])
    settings = kind().replace({name: x for name, x in values.items() if name in kind.model_fields})
    return with_widths(change(settings.replace(model.defaults), given, parts, final=spaces is not None), model)


def change(settings: Settings, changes: Mapping[str, Any], parts: Mapping[str, Any], final: bool = True) -> Settings:
    """`settings` with a user's `changes`, each of which is used or refused. Only `final` ones tell which are used."""
    model = _model(changes.get("model", settings.model), parts)
    kind = _settings_class(model, [*type(settings).model_fields, *changes])
    check_names("setting", changes, [*FIELDS | kind.model_fields, *PARTS], SYNONYMS)
    if unread := [name for name in changes if name not in kind.model_fields]:
        name = changes.get("model", settings.model)
        raise ValueError(
            f"The model {name!r} has no setting {unread[0]}. Leave it out; docs/settings.md lists its own."
        )
    before = kind(**{name: value for name, value in settings if name in kind.model_fields})
    after = before.replace(changes)
    for name, remedy in after.unused().items() if final else ():
        if name in changes and getattr(after, name) not in (getattr(before, name), kind.model_fields[name].default):
            raise ValueError(f"{name}={changes[name]!r} would have no effect here. It needs {remedy}.")
    return after


def settings_of(values: Mapping[str, Any], parts: Mapping[str, Any]) -> Settings:
    """From all their `values`, as a run saves them."""
    return _settings_class(_model(values.get("model", "rssm"), parts), values)().replace(values)


def with_widths(settings: Settings, model: type[Model]) -> Settings:
    """Each width that is not set comes from the named size, which may be typed in any letter case."""
    sizes = sizes_of(model)
    if (size := {name.lower(): name for name in sizes}.get(settings.size.strip().lower())) is None:
        raise ValueError(f"Unknown model size {settings.size!r}. The known sizes are {', '.join(sizes)}.")
    unset = {name: width for name, width in sizes[size].items() if getattr(settings, name) is None}
    return settings.replace({"size": size, **unset})


def sizes_of(model: type[Model]) -> dict[str, dict[str, int]]:
    lenders = [other for other in CLASSES if issubclass(other, DreamerV3) or not model.sizes] if _is_open(model) else []
    return {name: widths for other in (*lenders, model) for name, widths in other.sizes.items()}


def model_class(settings: Settings, parts: Mapping[str, Any]) -> Any:
    """The named model or the user's, with the departures that these `settings` come from."""
    model = _model(settings.model, parts)
    added = [one for one in DEPARTURES if isinstance(settings, one.settings_class) and not issubclass(model, one)]
    if not issubclass(model, DreamerV3):
        return mixed(model, *(one for one in added if not issubclass(one, DreamerV3)))
    return mixed(*[model] * (model is not DreamerV3), *added, DreamerV3)


def build_model(
    observations: Observations, actions: Actions, settings: Settings, parts: Mapping[str, Any], seed: int
) -> Model:
    """The `seed` decides its weights."""
    inner = {name: part for name, part in parts.items() if name != "model"}
    with as_global(torch.Generator().manual_seed(seed)):
        model = model_class(settings, parts)(observations, actions, settings, **inner)
    model.own = tuple(parts)
    return model.eval()  # a user's modules are in training mode only during an update


def _model(name: str, parts: Mapping[str, Any]) -> type[Model]:
    if "model" in parts:
        return parts["model"]
    check_names("model", [name], MODELS)
    return MODELS[name]


def _is_open(model: type[Model]) -> bool:
    """DreamerV3's relatives take departures. So does a model that the user has written from the ground up."""
    return issubclass(model, DreamerV3) or not model.sizes


def _settings_class(model: type[Model], names: Collection[str]) -> type[Settings]:
    """The model's, joined with that of each departure which is the first to have one of `names`."""
    kinds = [model.settings_class]
    lenders: list[Any] = [DreamerV3, *sorted(DEPARTURES, key=lambda one: not issubclass(one, DreamerV3))]
    lenders += [] if issubclass(model, DreamerV3) else CLASSES
    for lender in lenders if _is_open(model) else ():
        if (lender.settings_class.model_fields.keys() - mixed(*kinds).model_fields.keys()) & set(names):
            kinds.append(lender.settings_class)
    return mixed(*kinds)
