"""The head for a number, with its noise and its quantiles."""
