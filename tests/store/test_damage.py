import copy

import anndata as ad
import numpy as np
import pytest
from helpers import assert_refused

from sc_cirrl import get


def leaves(entry, parents=()):
    for name, value in entry.items():
        yield from leaves(value, (*parents, name)) if isinstance(value, dict) else [(parents, name)]


def damaged(entry, parents):
    """An AnnData with a copy of the model, and the dict in it at this path."""
    part = entry = copy.copy(entry)
    for parent in parents:
        part[parent] = copy.copy(part[parent])
        part = part[parent]
    return ad.AnnData(uns={"cirrl": entry}), part


def test_every_missing_or_misshapen_part_is_named(fitted):
    for parents, name in leaves(stored := fitted.uns["cirrl"]):
        adata, part = damaged(stored, parents)
        if (value := part.pop(name)) is None or parents[:1] == ("reading",):
            continue  # the first is put back, and the second is about the cells
        if np.ndim(value) and len(value) and name != "contents":
            part[name] = value[1:]
        with pytest.raises(ValueError, match=f"damaged.*{'/'.join([*parents, name])}"):
            get.risk_bound(adata)


def test_a_newer_format_is_refused(fitted):
    fitted.uns["cirrl"]["format_version"] = 99
    assert_refused(fitted, "newer sc_cirrl", get.errors)
