"""Posteriors that hold no row: a GP on the centroids of clusters, with trees beside it."""
