"""Writes api.md and settings.md from the package's docstrings, signatures and settings. `make docs` runs this."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from gymnasium.spaces import Box, Discrete

import workbench
from workbench import panels, views
from workbench.models.observations import Observations
from workbench.models.parts import PARTS
from workbench.settings import (
    FEW_CLASSES,
    FIXED,
    GPU_BATCH_FACTOR,
    PRESETS,
    UNSAVED,
    WIDE,
    Settings,
    resolve_settings,
)

NOTICE = "<!-- Written by `make docs`. To change this page, edit the package or docs/generate.py. -->"
MEANINGS = {setting.name: setting.metadata["help"] for setting in dataclasses.fields(Settings)}
# What the docs name is a promise. These members serve the package's own views and panels, so they are left out.
INTERNAL = {"Experiment.make_env", "Experiment.is_behind", "StudyPanel.refresh"}


def api():
    blocks = [
        "# API reference",
        NOTICE,
        "This page holds the docstrings that Shift+Tab shows in a notebook. "
        "For examples, start with [training](training.md) and [looking inside](looking.md).",
    ]
    for module in workbench, views, panels:
        names = sorted(module.__all__, key=lambda name: (name != "Experiment", name.isupper(), name))
        blocks += [f"## `{module.__name__}`", prose(module.__doc__)]
        blocks.append(", ".join(f"[`{name}`](#{name.lower()})" for name in names))
        for name in names:
            blocks += [f"### `{name}`", *entry(name, getattr(module, name))]
    return blocks


def entry(name, value):
    if value is views.METRICS:
        rows = [[f"`{column}`", meaning, f"It {healthy}"] for column, (_, meaning, healthy) in value.items()]
        return [table(["metric", "meaning", "when training is healthy"], rows)]
    if not callable(value):
        return [f"`{dict(value) if isinstance(value, Mapping) else value}`"]
    parameters, text = list(inspect.signature(value).parameters.values()), value.__doc__
    if value is workbench.Experiment:  # its further keywords have pages of their own
        parameters = [p for p in parameters if p.kind is not p.KEYWORD_ONLY or p.name not in MEANINGS | PARTS]
        parameters.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
        text = text[: text.index("\n\nSettings, each")]
        text += "\n    settings: Any [setting](settings.md), or [part of your own](models.md#your-own-parts)."
    heading = textwrap.fill(call(name, parameters), 120, subsequent_indent="    ")
    return [f"```text\n{heading}\n```", prose(text), *(members(name, value) if inspect.isclass(value) else [])]


def members(owner, cls):
    """The public methods and properties that the class itself defines and documents."""
    rows = []
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if name[0] != "_" and f"{owner}.{name}" not in INTERNAL and inspect.isfunction(function) and function.__doc__:
            parameters = list(inspect.signature(function).parameters.values())[1:]
            label = name if isinstance(member, property) else call(name, parameters)
            label = f"{owner}.{label}" if isinstance(member, classmethod) else label
            rows.append([f"`{label}`", " ".join(prose(function.__doc__).split())])
    return [table(["member", "meaning"], rows)] if rows else []


class Name(str):
    __repr__ = str.__str__


def call(name, parameters):
    """Annotations print differently from one Python to the next, and a function's repr holds its address."""
    plain = [p.replace(annotation=p.empty) for p in parameters]
    plain = [p.replace(default=Name(p.default.__name__)) if inspect.isfunction(p.default) else p for p in plain]
    return f"{name}{inspect.Signature(plain)}"


def prose(docstring):
    """A docstring as Markdown: its `Args:` become a list, and the pages that it names become links."""
    text = re.sub(r"docs/(\w+)\.md", r"[\1](\1.md)", inspect.cleandoc(docstring))
    text = re.sub(r"(?m)^ {4}\**(\w+(?:, \w+)*): ", r"- `\1`: ", text).replace("Args:\n", "")
    text = re.sub(r"(?m)^(Returns|Raises):\n( {4})?", lambda m: f"{m[1]}:" + (" " if m[2] else "\n\n"), text)
    return re.sub(r"(?m)^ {8}", "  ", text)


def settings():
    presets = {preset: resolve_settings(preset, {}) for preset in PRESETS}
    paper, quick = presets.pop("paper"), presets.pop("quick")
    rows = [[f"`{name}`", cell(paper, name), cell(quick, name), meaning] for name, meaning in MEANINGS.items()]
    cases = {
        "only `Discrete(16)`": resolve_settings("quick", {}, vectors=Observations(Discrete(16)).vectors),
        "wide vectors": resolve_settings("quick", {}, vectors=Observations(Box(0, 1, (WIDE + 1,))).vectors),
        "with images": resolve_settings("quick", {}, has_images=True),
        "with continuous actions": resolve_settings("quick", {}, continuous=True),
        "with both": resolve_settings("quick", {}, has_images=True, continuous=True),
        "on a GPU": resolve_settings("quick", {}, on_gpu=True),
    }
    return [
        "# Settings",
        NOTICE,
        'Each setting is a keyword of `Experiment`, as in `wb.Experiment("CartPole-v1", horizon=10)`, and replaces '
        "the value of the [preset](training.md#presets).\n[Training](training.md#settings) has notes on a few of them.",
        table(["setting", "`paper`", "`quick`", "meaning"], rows),
        f"A [saved run](runs.md) keeps its {listed(FIXED)}.",
        f"The settings {listed(UNSAVED)} describe the machine, and are not saved with a run.",
        "## How `quick` adapts",
        "The column of `quick` above is for vector observations and discrete actions on a CPU. One image among the "
        "observation's keys, or one continuous part of the action, is enough to change it.\n"
        f"Vectors are wide if they hold over {WIDE} numbers in all. Where every key is discrete, each component gets "
        f"one latent of three times the most classes; past {FEW_CLASSES} classes in all, the widths are those for wide "
        "vectors. Either kind of widths gives way if you set `size` or one of them. The settings for continuous "
        "actions go on top of both.\n"
        f"A GPU multiplies `batch_size` and `train_ratio` by {GPU_BATCH_FACTOR} in each case. "
        "A blank cell means the same as `quick` above.",
        differences(quick, cases),
        "## The benchmark presets",
        "A blank cell means the same as `paper`.",
        differences(paper, {f"`{preset}`": values for preset, values in presets.items()}),
    ]


def differences(base, cases):
    rows = [
        [f"`{name}`", *(cell(case, name) if cell(case, name) != cell(base, name) else "" for case in cases.values())]
        for name in MEANINGS
    ]
    return table(["setting", *cases], [row for row in rows if any(row[1:])])


def cell(values, name):
    value = getattr(values, name)
    return f"{value:g}" if isinstance(value, float) else f"`{value}`" if isinstance(value, str | dict) else str(value)


def listed(names):
    return ", ".join(f"`{name}`" for name in names[:-1]) + f" and `{names[-1]}`"


def table(header, rows):
    lines = ["| " + " | ".join(text.replace("|", r"\|") for text in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def pages():
    return {name: "\n\n".join(blocks) + "\n" for name, blocks in [("api.md", api()), ("settings.md", settings())]}


if __name__ == "__main__":
    for name, page in pages().items():
        Path(__file__).with_name(name).write_text(page, encoding="utf-8", newline="\n")
