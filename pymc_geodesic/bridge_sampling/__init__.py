"""Normalising constants, by bridge sampling from a Gaussian in the map's coordinates."""
