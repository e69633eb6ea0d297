"""Each sampler takes a problem, seeds and a budget, and yields a run for each seed."""
