import numpy as np
import pandas as pd

from sc_cirrl import get


def comparison(**errors):
    """Each method's MSE in three perturbations, which is also its effects' squared error."""
    table = pd.DataFrame(errors).melt(var_name="method", value_name="mse", ignore_index=False)
    table = table.rename_axis("perturbation").reset_index()
    return table.assign(response="y", gamma=np.nan, effect=table["mse"] ** 0.5, observed_effect=0.0)


def test_a_large_lead_that_may_be_chance_is_said_to_be_both():
    said = get.verdict(comparison(cirrl=[1, 1, 1], control_mean=[3, 3.1, 3], ridge=[1.1, 1.1, 23]))
    assert said.count("lower than every baseline's. Its lead over ridge (8.4 times the error) varies too much") == 2
    assert "ot clearly worse" not in said


def test_no_lead_is_claimed_where_a_baseline_is_better():
    said = get.verdict(comparison(cirrl=[1, 1, 1], boosting=[0.5, 0.51, 0.5], ridge=[1.1, 1.1, 23]))
    assert "Better than cirrl: boosting (0.5 times the error). Worse, perhaps by chance: ridge" in said
    assert "every baseline" not in said
