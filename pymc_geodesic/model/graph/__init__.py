"""Analysis and rewriting of PyTensor graphs."""
