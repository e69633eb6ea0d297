"""The coordinates, the metric and the target at one position, apart from any chain."""
