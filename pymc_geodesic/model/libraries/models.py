"""Resolve a ``model`` argument to a PyMC model, and add a `constrain` call's term to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product, zip_longest
from typing import Any

import numpy as np
import pymc as pm
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from pymc_geodesic.model.constraints.declaration import add_constraint
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.polytope import Polytope

_MAX_LISTED_NAMES = 30


def is_from_package(package: str, instance: object) -> bool:
    """Return whether the class of ``instance``, or one of its bases, is defined in ``package``."""
    return any(base.__module__.partition(".")[0] == package for base in type(instance).__mro__)


def get_pymc_model(model: Any) -> pm.Model:
    """Return the PyMC model of ``model``, which for None is the one on the context stack."""
    if is_from_package("bambi", model):
        if not model.built:
            model.build()
        return model.backend.model
    if is_from_package("pymc_marketing", model):
        if not hasattr(model, "model"):
            raise ValueError(
                f"The {type(model).__name__} has no PyMC model yet. Call its `build_model` first."
            )
        return model.model
    if not isinstance(model, BaseModel | None):
        raise TypeError(
            "`model` must be a model of PyMC, Bambi or pymc-marketing, not a "
            f"{type(model).__name__}."
        )
    return pm.modelcontext(model)


class Parameters(Mapping[str, Variable]):
    """A model's tensors by name, as passed to a function that is given to `constrain`.

    A key may also be an element's label in a summary, such as ``"beta[b]"`` or ``"cov[0, 1]"``.
    ``dims`` holds the dims of the tensors that have any, and ``coords`` their labels.
    """

    def __init__(
        self,
        tensors: Mapping[str, Variable],
        dims: Mapping[str, Sequence[str | None]],
        coords: Mapping[Any, Sequence[object] | None],
    ) -> None:
        self._tensors, self._dims, self._coords = dict(tensors), dims, coords

    @classmethod
    def from_model(cls, model: pm.Model) -> Parameters:
        return cls(model.named_vars, model.named_vars_to_dims, model.coords)

    def __getitem__(self, key: str) -> Variable:
        if key in self._tensors:
            return self._tensors[key]
        # A name may itself contain brackets, as that of a Bambi term does.
        owners = [name for name in self._tensors if str(key).startswith(f"{name}[")]
        for name in owners:
            if (index := self._list_elements(name).get(key)) is not None:
                return self._tensors[name][index]
        known = list(self._list_elements(owners[0]) if owners else self._tensors)
        close_matches = get_close_matches(str(key), known, n=1)
        suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        listed = f"{known[:_MAX_LISTED_NAMES]}{' and more' * (len(known) > _MAX_LISTED_NAMES)}"
        raise KeyError(f"The model has no parameter {key!r}.{suggestion} It has {listed}.")

    def _list_elements(self, name: str) -> dict[str, tuple[int, ...]]:
        """Return the index of each element of the tensor ``name``, by its label."""
        shape = get_shape(self._tensors[name])
        axes = [
            range(length) if (labels := self._coords.get(dim)) is None else labels
            for length, dim in zip_longest(shape, self._dims.get(name, ()))
        ]
        return {
            f"{name}[{', '.join(map(str, labels))}]": index
            for labels, index in zip(product(*axes), np.ndindex(shape), strict=True)
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@dataclass(frozen=True)
class Statement:
    """The arguments of one call of `constrain`."""

    name: str
    relations: tuple[Any, ...]
    within: Polytope | None
    is_observed: bool

    @property
    def is_reusable(self) -> bool:
        """Whether all ``relations`` are functions, so that they also apply to a rebuilt model."""
        return bool(self.relations) and all(map(callable, self.relations))

    def add_to(self, model: pm.Model, parameters: Parameters | None = None) -> Variable:
        """Add the Potential to ``model``. Functions get ``parameters``, by default its own."""
        parameters = parameters or Parameters.from_model(model)
        relations = tuple(
            relation(parameters) if callable(relation) else relation for relation in self.relations
        )
        return add_constraint(self.name, relations, self.within, model, self.is_observed)
