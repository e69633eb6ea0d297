"""A model's log-density, compiled for the kernel."""
