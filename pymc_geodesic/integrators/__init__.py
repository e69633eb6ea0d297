"""Integrators that advance a position and a momentum by one step."""
