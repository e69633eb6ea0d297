"""Distributions that are normalised by the probability of a Gaussian box."""
