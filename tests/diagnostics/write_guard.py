"""Detect writes to a model, including those that are undone afterwards."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import graph_inputs


@contextmanager
def forbid_writes(model):
    """Fail if the block sets the data, dimensions or random generators of ``model``."""
    leaves = graph_inputs([*model.named_vars.values(), *model.dim_lengths.values()])
    shared = [leaf for leaf in leaves if isinstance(leaf, SharedVariable)]
    values, coords = [leaf.container.storage[0] for leaf in shared], dict(model.coords)
    error = AssertionError("The user's model was modified.")
    with ExitStack() as patches:
        patches.enter_context(patch.object(model, "set_dim", side_effect=error))
        for leaf in shared:
            patches.enter_context(patch.object(leaf, "set_value", side_effect=error))
        yield
    assert all(leaf.container.storage[0] is old for leaf, old in zip(shared, values, strict=True))
    assert model.coords == coords
