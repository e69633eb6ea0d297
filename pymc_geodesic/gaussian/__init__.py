"""A Gaussian restricted to a box: its probability, the gradient of that, and exact draws."""
