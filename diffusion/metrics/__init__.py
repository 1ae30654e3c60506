"""Distances between sets of samples, and the networks whose features they compare."""
