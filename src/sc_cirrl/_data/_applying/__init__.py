"""Reading new data for a fitted model, and holding them against what it was trained on."""
