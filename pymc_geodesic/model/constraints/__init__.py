"""Declare constraints in a model, and extract them from its graph."""
