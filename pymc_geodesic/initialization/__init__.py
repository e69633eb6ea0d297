"""Find a feasible, dispersed initial position that is near the typical set."""
