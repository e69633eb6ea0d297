"""The barrier metric, the back ends that factor it, and the planner that chooses between them."""
