"""Convert between PyMC's points and the vector ``x``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pymc.blocking import PointType
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph.basic import Variable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.supports import list_transform_stages
from pymc_geodesic.model.density.terms import build_value_mappings
from pymc_geodesic.model.density.transforms import ForwardTransform, build_forward_transform
from pymc_geodesic.model.graph.affine import Shape
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.linearity import FormReader
from pymc_geodesic.model.graph.traversal import lower_xtensors, to_tensor


class _Slot(NamedTuple):
    key: str
    """The variable's name in a point."""
    span: slice
    shape: Shape
    transforms: list[ForwardTransform]
    dtype: str


class Coordinates:
    """A point stores every variable transformed; ``x`` stores constrained ones untransformed."""

    def __init__(self, region: Region) -> None:
        model, layout = region.model, region.layout
        reader = FormReader(model)
        self._slots: list[_Slot] = []
        self._expressions: list[Variable] = []
        for rv in region.variables:
            value = model.rvs_to_values[rv]
            stages = (
                list_transform_stages(model.rvs_to_transforms[rv], rv)
                if rv in region.natural
                else []
            )
            transforms = [build_forward_transform(stage, rv, layout, reader) for stage in stages]
            span, shape = layout.slices[rv.name], layout.shapes[rv.name]
            self._slots.append(_Slot(value.name, span, shape, transforms, value.dtype))
            self._expressions += model.replace_rvs_by_values([rv]) if stages else [value]
        self._expressions = lower_xtensors(list(map(to_tensor, self._expressions)))
        self._values = model.value_vars

    def read(self, point: PointType) -> Floats:
        """Return the ``x`` that corresponds to ``point``."""
        arrays = evaluate_graph(
            self._expressions, {value: point[value.name] for value in self._values}
        )
        for slot, array in zip(self._slots, arrays, strict=True):
            if np.shape(array) != slot.shape:
                raise ValueError(
                    f"The value given for {slot.key!r} implies the shape {np.shape(array)}, "
                    f"but the model has {slot.shape}. Check `initvals`."
                )
        return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)

    def write(self, x: Floats, point: PointType) -> float:
        """Write ``x`` into ``point``, which may keep views of it, and return the log-Jacobian."""
        values, (log_jacobian,) = self.transform_draws(x[None])
        point.update({key: value[0, ...] for key, value in values.items()})
        return log_jacobian

    def transform_draws(self, draws: Floats) -> tuple[PointType, Floats]:
        """Return the point's arrays with a row for each of ``draws``, and the log-Jacobians."""
        values, log_jacobians = {}, np.zeros(len(draws))
        for key, span, shape, transforms, dtype in self._slots:
            value = draws[:, span].reshape(len(draws), *shape)
            for transform in transforms:
                value, terms = transform(value, draws)
                log_jacobians += np.ascontiguousarray(terms).reshape(len(draws), -1).sum(axis=1)
            values[key] = np.ascontiguousarray(value, dtype)
        return values, log_jacobians


def build_evaluator(region: Region, outputs: list[Variable]) -> Callable[[Floats], list[Any]]:
    """Return a function from ``x`` to ``outputs`` that skips constrained variables' transforms."""
    mappings = build_value_mappings(region)
    graphs = lower_xtensors(list(map(to_tensor, replace_rvs_by_values(outputs, **mappings))))
    inputs = [mappings["rvs_to_values"][rv] for rv in region.variables]

    def evaluate_at(x: Floats) -> list[Any]:
        parts = zip(inputs, region.layout.split(x).values(), strict=True)
        return evaluate_graph(
            graphs, {value: np.asarray(part, value.dtype) for value, part in parts}
        )

    return evaluate_at
