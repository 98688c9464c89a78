"""Plots. Each takes `ax`, `show` and `return_fig`, and returns its axes, or its figure with `return_fig=True`."""

from sc_cirrl.pl._compare import compare
from sc_cirrl.pl._effects import effects
from sc_cirrl.pl._fold_changes import fold_changes
from sc_cirrl.pl._gamma_path import gamma_path
from sc_cirrl.pl._gene_effects import gene_effects, gene_paths
from sc_cirrl.pl._latents import latents
from sc_cirrl.pl._ood_mse import ood_mse
from sc_cirrl.pl._perturbations import perturbations
from sc_cirrl.pl._programs import programs
from sc_cirrl.pl._rank_perturbations import rank_perturbations
from sc_cirrl.pl._training import elbow, history

__all__ = [
    "compare",
    "effects",
    "elbow",
    "fold_changes",
    "gamma_path",
    "gene_effects",
    "gene_paths",
    "history",
    "latents",
    "ood_mse",
    "perturbations",
    "programs",
    "rank_perturbations",
]
