"""Writes api.md and settings.md from the package's docstrings, signatures and settings. `make docs` runs this."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import workbench
from workbench import panels, views
from workbench.models.dreamer.settings import PRESETS as PAPERS
from workbench.models.parts import PARTS
from workbench.models.quick import settings as quick
from workbench.models.registry import FIELDS, resolve_settings
from workbench.settings import UNSAVED, Settings

NOTICE = "<!-- Written by `make docs`. To change this page, edit the package or docs/generate.py. -->"
MEANINGS = {name: field.description for name, field in FIELDS.items()}
# What the docs name is a promise. These members serve the package's own views and panels, so they are left out.
INTERNAL = {
    "Experiment.make_env",
    "Experiment.rendering_env",
    "Experiment.example",
    "Experiment.is_behind",
    "StudyPanel.refresh",
}


def api():
    blocks = [
        "# API reference",
        NOTICE,
        "```python\nhelp(wb.Experiment.train)  # Or Shift+Tab in a notebook.\n```",
        "This page has each signature, and the start of its docstring. The line above shows the rest.",
    ]
    for module in workbench, views, panels:
        names = sorted(module.__all__, key=lambda name: (name != "Experiment", name.isupper(), name))
        blocks.append(f"## `{module.__name__}`")
        for name in names:
            blocks += [f"### `{name}`", *entry(name, getattr(module, name))]
    return blocks


def entry(name, value):
    if value is views.METRICS:
        return ["\n".join(f"- `{column}`: {meaning}" for column, (_, meaning, _) in value.items())]
    if not callable(value):
        return [f"`{dict(value) if isinstance(value, Mapping) else value}`"]
    parameters, text = list(inspect.signature(value).parameters.values()), value.__doc__
    if value is workbench.Experiment:  # its further keywords have pages of their own
        parameters = [p for p in parameters if p.kind is not p.KEYWORD_ONLY or p.name not in MEANINGS | PARTS]
        parameters.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
    heading = textwrap.fill(call(name, parameters), 120, subsequent_indent="    ")
    return [f"```text\n{heading}\n```", summary(text), *(members(name, value) if inspect.isclass(value) else [])]


def members(owner, cls):
    """The public methods and properties that the class itself defines and documents."""
    rows = []
    bases = [base for base in reversed(cls.__mro__) if base.__name__ in (owner, "ReadOnlyModel")]
    for name, member in (item for base in bases for item in vars(base).items()):
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if name[0] != "_" and f"{owner}.{name}" not in INTERNAL and inspect.isfunction(function) and function.__doc__:
            parameters = list(inspect.signature(function).parameters.values())[1:]
            label = name if isinstance(member, property) else call(name, parameters)
            label = f"{owner}.{label}" if isinstance(member, classmethod) else label
            rows.append(f"- `{label}`: {summary(function.__doc__)}")
    return ["\n".join(rows)] if rows and cls is not workbench.Model else []  # whose contract is in models.md


class Name(str):
    __repr__ = str.__str__


def call(name, parameters):
    """Annotations print differently from one Python to the next, and a function's repr holds its address."""
    plain = [p.replace(annotation=p.empty) for p in parameters]
    plain = [p.replace(default=Name(p.default.__name__)) if inspect.isfunction(p.default) else p for p in plain]
    return f"{name}{inspect.Signature(plain)}"


def summary(docstring):
    """The first paragraph, in which the pages that it names become links."""
    return re.sub(r"docs/(\w+)\.md", r"[\1](\1.md)", " ".join(inspect.cleandoc(docstring).split("\n\n")[0].split()))


def settings():
    presets = {name: resolve_settings(name, {}) for name in ("paper", "quick", "grid", "tiles")}
    fields = {name: type(values).model_fields for name, values in presets.items()}
    adapted = {
        f"Vectors of over {quick.WIDE} numbers": quick.FOR_WIDE,
        "Any image": quick.FOR_IMAGES,
        "Recordings of vectors": quick.FOR_LOGS,
        "An environment with no image": quick.FOR_VECTORS,
        "There, if every key is carried": quick.FOR_CARRIED,
        "There, with a continuous action, a `real_share`, or no carried key": quick.FOR_VALUES,
        "And then, with a continuous action": quick.FOR_SLOPES,
    }

    def of(names, known=()):
        """The settings of the first of these presets that are not `known`, with their values in each."""
        kind, rows = type(presets[names[0]]), []
        for name, field in kind.model_fields.items():
            if name not in known:
                limit = f" At most {most:,}." if (most := kind.marked("limit").get(name)) else ""
                label = f"`{name}`" + "†" * (name in kind.marked("fixed"))
                rows.append([label, *(cell(presets[preset], name) for preset in names), field.description + limit])
        return table(["setting", *(f"`{preset}`" for preset in names), "meaning"], rows)

    return [
        "# Settings",
        NOTICE,
        '```python\nexp = wb.Experiment("CartPole-v1", horizon=10)  # In place of the preset\'s value.\n```',
        "A setting that the model would not read is refused. `paper`, `quick` and `grid` also take each other's, so "
        '`Experiment(env, "paper", gain=50)` tries one departure. A [saved run](runs.md) cannot change those with a †. '
        f"{listed(UNSAVED)} describe the machine, and are not saved.",
        "## Every model",
        of(list(presets), fields["paper"].keys() - Settings.model_fields.keys()),
        "## DreamerV3",
        of(["paper", "quick", "grid"], Settings.model_fields),
        "The authors' other presets differ from `paper` so:",
        differences({f"`{name}`": values for name, values in PAPERS.items() if values}),
        "## `quick`",
        of(["quick"], fields["paper"]),
        "It adapts to the observations, and its widths give way if you set `size`:",
        differences(adapted),
        "## `grid`",
        of(["grid"], fields["paper"]),
        "## `tiles`",
        of(["tiles"], Settings.model_fields),
    ]


def differences(cases):
    return "\n".join(
        f"- {label}: " + ", ".join(f"`{k}={x!r}`" for k, x in case.items()) for label, case in cases.items()
    )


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
