"""From an AnnData to arrays: labels, response, predictors, normalisation and row blocks."""
