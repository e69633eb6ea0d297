"""Summaries and plots of a constrained trace, and a comparison of `GeodesicWalk` with NUTS."""
