"""Looking inside a world model. Each view holds arrays, draws itself, and exports as PNG, GIF or MP4."""

from workbench.views.comparing import reconstruction
from workbench.views.dreaming import dream, horizon_error
from workbench.views.inside import cells, latents
from workbench.views.metrics import METRICS, curves
from workbench.views.playing import Play, watch

__all__ = ["METRICS", "Play", "cells", "curves", "dream", "horizon_error", "latents", "reconstruction", "watch"]
