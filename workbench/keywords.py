"""The settings and parts as keywords that a notebook can complete and explain."""

import inspect
from typing import Any

from workbench.models.parts import PARTS
from workbench.models.registry import FIELDS


class _FromThePreset:
    def __repr__(self) -> str:
        return "<preset>"


def spell_out_keywords(constructor: Any) -> str:
    """Name each setting and part in the signature, for Tab. Gives their meanings, for Shift+Tab."""
    parameters = inspect.signature(constructor).parameters
    meanings = {name: field.description for name, field in FIELDS.items() if name not in parameters}
    defaults = dict.fromkeys(PARTS) | dict.fromkeys(meanings, _FromThePreset())
    named = [p.replace(annotation=p.empty) for p in parameters.values() if p.kind is not p.VAR_KEYWORD]
    named += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
    constructor.__signature__ = inspect.Signature(named)
    lines = ["\n\nSettings, each in place of the preset's value:", *(f"    {k}: {x}" for k, x in meanings.items())]
    lines.append("\nParts of your own, each a class or a function that makes a torch.nn.Module (docs/models.md):")
    return "\n".join(lines + [f"    {k}: Made as {k}({arguments}). {x}" for k, (arguments, x) in PARTS.items()])
