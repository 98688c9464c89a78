"""Preparing a screen."""

from sc_cirrl.pp._label_cells import label_cells

__all__ = ["label_cells"]
