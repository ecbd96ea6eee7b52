"""The base of every view: its figure and its export."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from workbench.checks import checked_number
from workbench.data.episode import Episode
from workbench.experiment import Experiment
from workbench.models.agent import Agent
from workbench.views import figures
from workbench.views.contents import Contents


@dataclass(kw_only=True, eq=False, repr=False)
class View(Contents):
    """What every view offers: it draws itself, and exports as PNG or GIF."""

    def figure(self, step: int | None = None) -> Figure:
        """The view at `step`. Without one, a dream is a film strip and any other view shows its middle step."""
        if step is None and self.start is not None:
            return figures.draw(self, None)[0]
        return figures.draw(self, len(self.steps) // 2 if step is None else self.index(step))[0]

    def export(self, path: str | os.PathLike[str], step: int | None = None, fps: float = 10) -> Path:
        """Write `figure(step)` to a .png file, or every step to a .gif."""
        path = Path(path).expanduser()
        if (kind := path.suffix.lower()) not in (".png", ".gif"):
            raise ValueError(f"Cannot export {path.name!r}. End its name with .png or .gif.")
        data = self.png(step) if kind == ".png" else figures.gif(self, checked_number("fps", fps, float, (0.1, 50)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def png(self, step: int | None = None) -> bytes:
        buffer = io.BytesIO()
        self.figure(step).savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()

    def __repr__(self) -> str:
        return f"<{self.title}>"

    def _repr_png_(self) -> bytes:
        return self.png()


def agent_of(exp: Experiment, *episodes: Episode) -> Agent:
    """The experiment's agent, once the arguments that views share have been checked."""
    if not isinstance(exp, Experiment):
        raise TypeError(f"Expected an Experiment, such as a panel's .experiment, not {type(exp).__name__}.")
    for episode in episodes:
        assert isinstance(episode, Episode)
    return exp.agent
