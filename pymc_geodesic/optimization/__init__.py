"""Newton's method along the barrier's central path, to a typical point or to the mode."""
