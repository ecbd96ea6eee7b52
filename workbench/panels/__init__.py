"""The widgets for JupyterLab. Whatever they show, `Experiment` or `workbench.views` returns as arrays."""

from workbench.panels.atari import AtariExplorer
from workbench.panels.browser import RunBrowser, saved_runs
from workbench.panels.episodes import CellsPanel, DreamPanel, LatentsPanel, ReconstructionViewer, WatchPanel
from workbench.panels.picker import EnvironmentPicker
from workbench.panels.play import PlayPanel
from workbench.panels.spaces import ObservationDictExplorer, SpaceExplorer
from workbench.panels.study import StudyPanel
from workbench.panels.training import TrainingPanel

__all__ = [
    "AtariExplorer",
    "CellsPanel",
    "DreamPanel",
    "EnvironmentPicker",
    "LatentsPanel",
    "ObservationDictExplorer",
    "PlayPanel",
    "ReconstructionViewer",
    "RunBrowser",
    "SpaceExplorer",
    "StudyPanel",
    "TrainingPanel",
    "WatchPanel",
    "saved_runs",
]
