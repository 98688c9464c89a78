"""Migrations from formats 1 and 2, with a file for each part of a model. Nothing else knows of those formats."""

from sc_cirrl._store._old._latents import OLD_ENCODERS
from sc_cirrl._store._old._migrate import migrated_model, migrated_result
from sc_cirrl._store._old._predictor import stored_predictor
