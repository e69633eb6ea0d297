"""Test constraints as hypotheses: prior probabilities, marginal likelihoods and Bayes factors."""
