"""An episode beside its reconstruction, as the training panel and the scrubber both show it."""

import ipywidgets as widgets
import numpy as np

from workbench.experiment import Experiment
from workbench.models.nested import pick
from workbench.panels import charts, pictures
from workbench.panels.base import note, row
from workbench.training.episode import Episode
from workbench.training.looking import relative_error


class Comparison:
    """`videos` are (time, height, width, ...) by label, three for each image; `traces` has a chart for each value."""

    def __init__(self, experiment: Experiment, episode: Episode) -> None:
        observations, reconstructed = experiment.agent.observations, experiment.reconstruct(episode)
        self.length = len(episode) + 1
        self.videos: dict[str, np.ndarray] = {}
        self.traces: list[charts.Chart] = []
        errors = []
        for key in observations.keys:
            real, model = pick(episode.observations, key.path), pick(reconstructed, key.path)
            errors.append(relative_error(real, model))
            if key.kind == "image":
                real, model = (_viewable(key.pack(video).numpy()) for video in (real, model))
                error = np.maximum(real, model) - np.minimum(real, model)
                prefix = f"{key.name}: " if len(observations.images) > 1 else ""
                shown = {"Real": real, "Reconstructed": model, "Error": error.max(-1)}
                self.videos |= {prefix + label: video for label, video in shown.items()}
            else:
                for index in np.ndindex(real.shape[1:]):
                    lines = {"real": real[:, *index], "model": model[:, *index]}
                    title = key.name + (str(list(index)) if index else "")
                    self.traces.append(charts.Chart(title, np.arange(self.length), lines))
        moving = [error for error in errors if not np.isnan(error)]
        self.relative_error = float(np.mean(moving)) if moving else float("nan")

    def frames(self, step: int) -> dict[str, np.ndarray]:
        return {label: video[step] for label, video in self.videos.items()}


class FrameRow:
    """Labelled pictures side by side, in `widget`."""

    def __init__(self) -> None:
        self.widget = row().add_class("wb-frames")
        self._images: dict[str, widgets.Image] = {}

    def show(self, frames: dict[str, np.ndarray]) -> None:
        if frames.keys() != self._images.keys():
            self._images = {label: pictures.image(height=192) for label in frames}
            self.widget.children = [widgets.VBox([note(label), image]) for label, image in self._images.items()]
        for label, frame in frames.items():
            self._images[label].value = pictures.to_png(frame)


def _viewable(video: np.ndarray) -> np.ndarray:
    """RGB, the newest of a stack of RGB frames, or else up to four channels side by side in grey."""
    if video.shape[-1] % 3 == 0:
        return video[..., -3:]
    return np.concatenate(np.moveaxis(video[..., -4:], -1, 0), -1)[..., None].repeat(3, -1)
