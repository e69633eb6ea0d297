import copy
import gc
import pickle
from typing import Annotated

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from pymc_geodesic.jit import Indices, Matrix, Record, ValueRecord, Vector

ROW_DTYPE = np.dtype([("count", np.int64), ("flag", bool)], align=True)


class Inner(ValueRecord):
    a: Vector
    b: Vector
    count: int
    scale: float
    flag: bool


class Outer(Record):
    matrix: Matrix
    indices: Indices
    table: Annotated[np.ndarray, ROW_DTYPE]
    first: Inner
    others: tuple[Inner, ...]
    callback: object


def build_inner(**fields):
    return Inner(**{"a": [1, 2], "b": [3, 4, 5]} | fields)


def build_outer(**fields):
    defaults = {
        "matrix": np.arange(6).reshape(3, 2).T,
        "indices": [2],
        "table": np.zeros(2, ROW_DTYPE),
        "first": build_inner(),
        "others": [build_inner(scale=2), build_inner(scale=3)],
        "callback": None,
    }
    return Outer(**defaults | fields)


def test_python_and_compiled_code_share_fields():
    @numba.njit
    def update_record(record):
        record.first.count, record.first.flag = len(record.first.b), record.callback == 0
        record.first.scale = record.matrix[1, record.indices[0]] * record.others[1].scale
        record.first.a[1] = 9
        record.table[1]["count"] += 4

    record = build_outer()
    gc.collect()
    update_record(record)
    assert (record.first.count, record.first.scale, record.first.a[1]) == (3, 15, 9)
    assert record.first.flag is True
    assert record.table["count"].tolist() == [0, 4]
    record.first = build_inner(b=np.zeros(7))
    update_record(record)
    assert record.first.count == 7


def rebind_array(record):
    record.first.a = record.first.b


def rebind_record(record):
    record.first = record.others[0]


def rebind_object(record):
    record.callback = 1


@pytest.mark.parametrize("rebind", [rebind_array, rebind_record, rebind_object])
def test_compiled_code_cannot_rebind_references(rebind):
    record = build_outer()
    with pytest.raises(TypingError, match="cannot rebind"):
        numba.njit(rebind)(record)
    assert record.first.b.tolist() == [3, 4, 5]


def test_invalid_fields_are_rejected():
    with pytest.raises(TypeError, match=r"requires the fields \['b'\]"):
        Inner(a=[1])
    with pytest.raises(TypeError, match="requires ndim=1, got ndim=2"):
        build_inner(a=np.eye(2))
    for invalid_fields in ({"first": build_outer()}, {"others": [None]}):
        with pytest.raises(TypeError, match="cannot hold"):
            build_outer(**invalid_fields)
    with pytest.raises(AttributeError, match="no field 'c'"):
        build_inner(c=1)
    with pytest.raises(AttributeError, match="may still read"):
        del build_inner().a


@pytest.mark.parametrize("duplicate", [copy.copy, lambda r: pickle.loads(pickle.dumps(r))])
def test_only_value_records_are_copyable(duplicate):
    record = build_inner(count=2, scale=0.5, flag=True)
    clone = duplicate(record)
    record.a[0], record.count = 8, 8
    assert (clone.a.tolist(), clone.count, clone.scale, clone.flag) == ([1, 2], 2, 0.5, True)
    with pytest.raises(TypeError, match="holds addresses"):
        duplicate(build_outer())
