"""Thread-safe evaluation of the map from y to the user's variables x, and of its derivative."""

import os
from typing import Any

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import Indices, Record, Vector, compiled, compiled_with_runtime
from pymc_geodesic.jit.loops import add_product, copy
from pymc_geodesic.jit.record import get_handle, make_record_reader
from pymc_geodesic.jit.threads import atomic_exchange
from pymc_geodesic.metrics.barrier import compute_log_det, factor_metric, solve_metric
from pymc_geodesic.metrics.postsolve import PostsolveMap, postsolve_position
from pymc_geodesic.transforms.bijection import EntropicMap
from pymc_geodesic.transforms.entropy import Entropy, compute_log_det_gradient, invert_map

_MAX_WORKSPACES = 8
"""Additional threads wait until a workspace is released."""


class _WorkspacePool(Record):
    workspaces: tuple[Entropy, ...]
    is_locked: Indices
    nonbasic_indices: Indices
    postsolve_map: PostsolveMap


_read_pool = make_record_reader(_WorkspacePool)


class Evaluator:
    """Owns the `handle` that `push_forward` and `pull_back` take. It can be copied and pickled."""

    def __init__(self, entropic_map: EntropicMap) -> None:
        self.entropic_map = entropic_map
        workspace_count = min(os.cpu_count() or 1, _MAX_WORKSPACES)
        self._pool = _WorkspacePool(
            workspaces=[entropic_map.create_workspace() for _ in range(workspace_count)],
            is_locked=np.zeros(workspace_count),
            nonbasic_indices=entropic_map.nonbasic_indices,
            postsolve_map=PostsolveMap.from_coordinates(entropic_map.space),
        )
        self.handle = get_handle(self._pool)

    def __reduce__(self) -> Any:
        return type(self), (self.entropic_map,)


@compiled_with_runtime
def push_forward(y: Vector, handle: Vector) -> Floats:
    """Map `y` to x, the log-Jacobian up to a constant, and the values that `pull_back` needs.

    The three are concatenated. If double precision cannot resolve the image of `y`, x is the
    typical point and the log-Jacobian is −∞.
    """
    pool = _read_pool(handle)
    x_size, size = len(pool.postsolve_map.offset), len(pool.workspaces[0].typical)
    out, dual, position = np.zeros(x_size + 1 + 2 * size), np.zeros(size), np.zeros(size)
    for i in range(len(y)):
        dual[pool.nonbasic_indices[i]] = y[i]
    index = _acquire_workspace(pool)
    entropy = pool.workspaces[index]
    if invert_map(entropy, dual, position):
        out[x_size] = -compute_log_det(entropy.metric)
        copy(entropy.metric.hessian_diagonal, out[x_size + 1 : x_size + 1 + size])
        compute_log_det_gradient(entropy, out[x_size + 1 + size :])
    else:
        out[x_size] = -np.inf
        copy(entropy.typical, position)
    atomic_exchange(pool.is_locked, index, 0)
    postsolve_position(pool.postsolve_map, position, out[:x_size])
    return out


@compiled_with_runtime
def pull_back(argument: Vector, handle: Vector) -> Floats:
    """Return the gradient in y of a weighted sum of x and the log-Jacobian.

    `argument` is the result of `push_forward`, with x and the log-Jacobian replaced by the weights.
    """
    pool = _read_pool(handle)
    x_size, size = len(pool.postsolve_map.offset), len(pool.workspaces[0].typical)
    hessian_diagonal = argument[x_size + 1 : x_size + 1 + size]
    position_gradient, dual_gradient = np.zeros(size), np.zeros(size)
    for i in range(size):
        position_gradient[i] = -argument[x_size] * argument[x_size + 1 + size + i]
    add_product(pool.postsolve_map.linear.transposed, argument[:x_size], position_gradient)
    index = _acquire_workspace(pool)
    metric = pool.workspaces[index].metric
    copy(hessian_diagonal, metric.hessian_diagonal)
    if hessian_diagonal[0] > 0 and factor_metric(metric):
        solve_metric(metric, position_gradient, dual_gradient)
    atomic_exchange(pool.is_locked, index, 0)
    out = np.zeros(len(pool.nonbasic_indices))
    for i in range(len(out)):
        out[i] = dual_gradient[pool.nonbasic_indices[i]]
    return out


@compiled
def _acquire_workspace(pool: _WorkspacePool) -> int:
    """Spin until a workspace is free, lock it, and return its index."""
    index = 0
    while atomic_exchange(pool.is_locked, index, 1):
        index = (index + 1) % len(pool.workspaces)
    return index
