from functools import partialmethod

import pytest

from pymc_geodesic import Polytope


@pytest.fixture(params=["geodesic", "billiard"])
def each_move(request, monkeypatch):
    """Run a test once with each value of ``move`` as the default."""
    monkeypatch.setattr(Polytope, "sample", partialmethod(Polytope.sample, move=request.param))
