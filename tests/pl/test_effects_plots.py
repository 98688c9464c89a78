import numpy as np
import pytest
from helpers import fit

from sc_cirrl import pl, tl


@pytest.fixture(scope="module")
def panel(original):
    return fit(original.copy(), response=["fitness", "score", "gene3"])


@pytest.fixture(scope="module")
def table(panel):
    return tl.effects(panel)


def labels(ticks):
    return [tick.get_text() for tick in ticks]


def test_the_ranking_draws_the_clearest_intervals(table):
    ax = pl.effects(table, response="fitness", n_perturbations=5)
    top = table[:5].set_index("perturbation").loc[labels(ax.get_yticklabels())]
    segments = np.vstack([lines.get_segments() for lines in ax.collections])
    assert top["effect"].is_monotonic_decreasing
    np.testing.assert_allclose(segments[segments[:, 0, 1].argsort(), :, 0], top[["effect_low", "effect_high"]])


def test_each_square_of_the_heat_map_is_its_labels_effect(table):
    ax = pl.effects(table)
    expected = table.pivot(index="perturbation", columns="response", values="effect")
    shown = expected.loc[labels(ax.get_yticklabels()), labels(ax.get_xticklabels())]
    np.testing.assert_allclose(ax.images[0].get_array(), shown)
    assert len(ax.lines[0].get_xdata()) == (table["padj"] < 0.05).sum()


def test_the_scatter_has_observed_across_and_predicted_up(table):
    points = np.vstack([line.get_xydata() for line in pl.effects(table, kind="scatter").lines[:-1]])
    np.testing.assert_allclose(points[points[:, 0].argsort()], table.sort_values("observed")[["observed", "predicted"]])


def test_residuals_are_called_residuals(panel):
    assert "residual" in pl.rank_perturbations(panel, response="gene3").get_xlabel()


def test_refusals(table, panel):
    for arguments, match in [
        ({"table": panel}, "must be what"),
        ({"table": table, "kind": "ranked"}, "one response"),
        ({"table": table, "kind": "volcano"}, "one of"),
        ({"table": table, "response": "scor"}, "Did you mean 'score'"),
        ({"table": table.assign(observed=np.nan), "kind": "scatter"}, "not measured"),
    ]:
        with pytest.raises((ValueError, KeyError), match=match):
            pl.effects(**arguments)


@pytest.mark.parametrize("level", [0.9, 0.9999])
def test_an_interval_through_zero_is_never_coloured_as_a_hit(panel, level):
    ax = pl.effects(tl.effects(panel, response="fitness", level=level), fdr=0.3)
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert labels(ax.get_legend().get_texts())[0].startswith("hit")
    assert (ends.prod(axis=1) > 0).all()


def test_contexts_are_drawn_side_by_side(panel):
    table = tl.effects(panel, groupby="batch")
    ax = pl.effects(table, response="score", n_perturbations=4)
    names, own = labels(ax.get_yticklabels()), table[table["response"] == "score"].set_index(["group", "perturbation"])
    for group, lines in zip(labels(ax.get_legend().get_texts()), ax.collections, strict=False):
        segments = np.array(lines.get_segments())
        expected = own.loc[group].loc[[names[row] for row in segments[:, 0, 1].round().astype(int)]]
        np.testing.assert_allclose(segments[..., 0], expected[["effect_low", "effect_high"]])
    ax = pl.effects(table)
    columns = [name.split(", ") for name in labels(ax.get_xticklabels())]
    assert [group for _, group in columns] == ["batch1", "batch2"] * 3
    expected = table.pivot(index="perturbation", columns=["response", "group"], values="effect")
    np.testing.assert_allclose(
        ax.images[0].get_array(), expected.loc[labels(ax.get_yticklabels()), list(map(tuple, columns))]
    )
    assert len(pl.effects(table, kind="scatter").lines) > 1
