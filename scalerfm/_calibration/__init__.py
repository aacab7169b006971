"""Stage 3: from a mean and a variance to quantiles that keep their promise."""
