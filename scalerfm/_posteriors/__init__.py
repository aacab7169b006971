"""Stage 2: Gaussian process posteriors in the learned metric."""
