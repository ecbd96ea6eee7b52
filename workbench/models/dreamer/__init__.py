"""DreamerV3 (Hafner et al., 2025), as its authors' code computes it.

Read ../rssm.py, then agent.py, losses.py and returns.py. docs/update.md walks through them.
"""

from workbench.models.dreamer.losses import DreamerV3

__all__ = ["DreamerV3"]
