"""Curves over seeds, from run folders (docs/studies.md)."""

from workbench.comparing.study import Study, compare

__all__ = ["Study", "compare"]
