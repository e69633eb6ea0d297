"""The exact Markov kernels, and the protocol that a chain uses. Nothing here adapts."""
