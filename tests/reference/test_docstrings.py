"""The examples in the docstrings of `pymc_geodesic.reference` run and print what they show."""

import doctest

import pytest

from pymc_geodesic import reference


@pytest.mark.parametrize("name", reference.__all__)
def test_docstring_examples(name):
    tests = doctest.DocTestFinder().find(getattr(reference, name))
    assert tests[0].examples
    assert sum(doctest.DocTestRunner().run(test).failed for test in tests) == 0
