"""A smooth bijection from a polytope to unconstrained coordinates, and a Gaussian fit in them."""
