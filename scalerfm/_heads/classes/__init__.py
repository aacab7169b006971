"""The head for classes, with their probabilities and their sets."""
