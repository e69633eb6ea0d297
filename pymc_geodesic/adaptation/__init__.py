"""Warm-up: the estimators, their schedule, and the transition that collects their data."""
