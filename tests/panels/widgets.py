"""Reach into a panel as its user does: by what it shows."""

import base64
import io
import re
import time

import ipywidgets as widgets
import numpy as np
from PIL import Image

from workbench.panels.stage import Screen


def inside(widget):
    return [widget, *(found for child in getattr(widget, "children", ()) for found in inside(child))]


def find(panel, kind):
    return [widget for widget in inside(panel.widget) if type(widget) is kind]


def control(panel, description):
    return next(widget for widget in inside(panel.widget) if getattr(widget, "description", None) == description)


def text(panel):
    return " ".join(widget.value for widget in inside(panel.widget) if isinstance(widget, widgets.HTML | Screen))


def pictures(panel):
    encoded = re.findall(r'<img [^>]*base64,([^"]+)', text(panel))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))) for png in encoded]


def wait_for(worker):
    """Wait until its work ends, without asking it to."""
    deadline = time.monotonic() + 60
    while worker.running and time.monotonic() < deadline:
        time.sleep(0.01)


def train_a_little(panel, button="Start training", until=None):
    """Press a training panel's `button`, and stop after an update or once `until()` holds. Gives the experiment."""
    earlier = {panel.experiment: panel.experiment.updates}
    until = until or (lambda: panel.experiment.updates > earlier.get(panel.experiment, 0))
    control(panel, button).click()
    while not until():
        assert panel.worker.running, panel.error.value
        time.sleep(0.01)
    panel.stop()
    assert panel.error.value == ""
    return panel.experiment
