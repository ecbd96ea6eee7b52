"""The widgets for JupyterLab. Whatever they show, a plain call on `Experiment` returns as arrays."""

from workbench.panels.atari import AtariExplorer
from workbench.panels.picker import EnvironmentPicker
from workbench.panels.reconstruction import ReconstructionViewer
from workbench.panels.spaces import ObservationDictExplorer, SpaceExplorer
from workbench.panels.training import TrainingPanel

__all__ = [
    "AtariExplorer",
    "EnvironmentPicker",
    "ObservationDictExplorer",
    "ReconstructionViewer",
    "SpaceExplorer",
    "TrainingPanel",
]
