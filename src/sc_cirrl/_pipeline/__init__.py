"""Options, and one fit, prediction or comparison from start to finish."""
