"""Records: named fields that Python and compiled code share."""

import ctypes
import zlib
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from pymc_geodesic.common.equality import have_equal_values

Vector = np.ndarray[tuple[int], np.dtype[np.float64]]
Matrix = np.ndarray[tuple[int, int], np.dtype[np.float64]]
# Unsigned, so that Numba does not test each index for wrapping around.
Indices = np.ndarray[tuple[int], np.dtype[np.uint32]]

_WORD = ir.IntType(64)
_SCALARS = {float: types.float64, int: types.int64, bool: types.boolean}
_OBJECT = types.uint64


class _RecordType(types.Type):
    """A pointer to a table of 64-bit words: one per scalar, and an address and shape per array."""

    def __init__(self, record_class: type, fields: dict[str, Any]) -> None:
        self._record_class = record_class
        self.fields = {}
        self.word_count = 0
        self.required_fields = [
            field for field, field_type in fields.items() if field_type not in _SCALARS.values()
        ]
        self.dtypes = {
            field: as_dtype(field_type.dtype)
            for field, field_type in fields.items()
            if isinstance(field_type, types.Array) and not isinstance(field_type.dtype, _RecordType)
        }
        for field, field_type in fields.items():
            self.fields[field] = (field_type, self.word_count)
            self.word_count += 1 + getattr(field_type, "ndim", 0)
        # Numba compares types by name, so the name includes a checksum of the fields.
        super().__init__(f"{record_class.__name__}@{zlib.crc32(repr(fields).encode())}")

    def __reduce__(self) -> Any:
        # By reference, since each cached function and call site would repeat the nested fields.
        return getattr, (self._record_class, "_numba_type_")


class Record:
    """Annotated fields that compiled code reads in place.

    A record is passed as one pointer, however many arrays it has. Numba's own containers cost
    microseconds per call to unpack, or update a reference count at every access, and an integration
    step takes only microseconds.

    Scalars (``float``, ``int``, ``bool``) start at zero, and either side can set them. Every other
    field is required, and only Python can rebind it. Such a field is one of:

    - a `Vector`, `Matrix` or `Indices`;
    - a structured array, ``Annotated[np.ndarray, dtype]``;
    - a record, or a ``tuple[RecordClass, ...]`` of records;
    - an ``object``, which compiled code sees as an address, or as zero for None.
    """

    _numba_type_: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["_numba_type_"]
        fields = {name: _get_numba_type(hint) for name, hint in hints.items()}
        cls._numba_type_ = _RecordType(cls, fields)

    def __init__(self, **fields: Any) -> None:
        if missing := [name for name in self._numba_type_.required_fields if name not in fields]:
            raise TypeError(f"{type(self).__name__} requires the fields {missing}")
        table = np.zeros(self._numba_type_.word_count, dtype=np.int64)
        vars(self).update(
            _table=table, _float_table=table.view(float), _address=_get_array_address(table)
        )
        for name, value in fields.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        field_type, offset = self._get_field_layout(name)
        if (dtype := self._numba_type_.dtypes.get(name)) is not None:
            value = np.asarray(value, dtype, order="C")
            if value.ndim != field_type.ndim:
                raise TypeError(
                    f"the field {name!r} requires ndim={field_type.ndim}, got ndim={value.ndim}"
                )
            self._table[offset] = _get_array_address(value)
            for axis, length in enumerate(value.shape, 1):
                self._table[offset + axis] = length
        elif type(field_type) is _RecordType:
            self._table[offset] = _get_record_address(value, field_type, name)
        elif type(field_type) is types.Array:
            value = tuple(value)
            addresses = [_get_record_address(record, field_type.dtype, name) for record in value]
            array = vars(self)[f"_{name}"] = np.array(addresses, dtype=np.int64)
            self._table[offset : offset + 2] = _get_array_address(array), len(array)
        elif field_type is _OBJECT:
            self._table[offset] = 0 if value is None else id(value)
        else:
            (self._float_table if field_type is types.float64 else self._table)[offset] = value
            return
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        field_type, offset = self._get_field_layout(name)
        value = (self._float_table if field_type is types.float64 else self._table).item(offset)
        return bool(value) if field_type is types.boolean else value

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete the field {name!r}: compiled code may still read it")

    def __reduce__(self) -> Any:
        raise TypeError(f"{type(self).__name__} holds addresses, so it cannot be copied or pickled")

    @classmethod
    def _get_field_layout(cls, name: str) -> tuple[Any, int]:
        if name not in cls._numba_type_.fields:
            raise AttributeError(f"{cls.__name__} has no field {name!r}")
        return cls._numba_type_.fields[name]


class ValueRecord(Record):
    """A record that shares no array with another, so that it can be copied and compared."""

    def __reduce__(self) -> Any:
        return _rebuild_record, (type(self), self._get_values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and have_equal_values(
            self._get_values(), other._get_values()
        )

    def _get_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._numba_type_.fields}


def get_handle(record: Record) -> Vector:
    """Encode the address of ``record`` as the ``data`` of a function called by address.

    The handle does not keep ``record`` alive.
    """
    return np.array([record._address]).view(float)


def make_record_reader(record_class: type[Record]) -> Any:
    """Return an intrinsic that converts the result of `get_handle` back to a ``record_class``."""

    @intrinsic
    def read_record(context: Any, handle: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(handle)(context, builder, arguments[0]).data
            return builder.load(builder.bitcast(data, _WORD.as_pointer().as_pointer()))

        return record_class._numba_type_(handle), generate

    return read_record


def _rebuild_record(record_class: type[ValueRecord], fields: dict[str, Any]) -> ValueRecord:
    # A remote worker may receive read-only arrays.
    arrays = {name: value.copy() for name, value in fields.items() if isinstance(value, np.ndarray)}
    return record_class(**fields | arrays)


def _get_array_address(array: np.ndarray) -> int:
    """Read what ``PyArray_DATA`` does, without the object that ``array.ctypes`` allocates."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _get_record_address(record: Any, field_type: Any, name: str) -> int:
    if getattr(record, "_numba_type_", None) != field_type:
        raise TypeError(f"the field {name!r} cannot hold a value of type {type(record).__name__}")
    return record._address


def _get_numba_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is np.ndarray:
        shape, dtype = arguments
        return types.Array(numba.from_dtype(get_args(dtype)[0]), len(get_args(shape)), "C")
    if origin is Annotated:
        return types.Array(numba.from_dtype(arguments[1]), 1, "C")
    if origin is tuple:
        return types.Array(_get_numba_type(arguments[0]), 1, "C")
    if issubclass(hint, Record):
        return hint._numba_type_
    return _OBJECT if hint is object else _SCALARS[hint]


@register_model(_RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record_type: Any) -> None:
        super().__init__(manager, record_type, _WORD.as_pointer())


@unbox(_RecordType)
def _unbox_record(record_type: Any, record: Any, context: Any) -> Any:
    address = context.pyapi.object_getattr_string(record, "_address")
    table = context.builder.bitcast(context.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    context.pyapi.decref(address)
    return NativeValue(table)


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: Any, name: str) -> Any:
        return record.fields[name][0] if name in record.fields else None


def _get_slot_pointer(builder: Any, table: Any, offset: int, value_type: Any) -> Any:
    return builder.bitcast(builder.gep(table, [_WORD(offset)]), value_type.as_pointer())


@lower_getattr_generic(_RecordType)
def _lower_getattr(context: Any, builder: Any, record: Any, table: Any, name: str) -> Any:
    field_type, offset = record.fields[name]
    if not isinstance(field_type, types.Array):
        slot = _get_slot_pointer(builder, table, offset, context.get_data_type(field_type))
        return context.unpack_value(builder, field_type, slot)
    item = context.get_data_type(field_type.dtype)
    size = _WORD(context.get_abi_sizeof(item))
    shape = [
        builder.load(_get_slot_pointer(builder, table, offset + 1 + i, _WORD))
        for i in range(field_type.ndim)
    ]
    strides = [builder.mul(length, size) for length in shape[1:]] + [size]
    array = context.make_array(field_type)(context, builder)
    populate_array(
        array,
        data=builder.load(_get_slot_pointer(builder, table, offset, item.as_pointer())),
        shape=cgutils.pack_array(builder, shape),
        strides=cgutils.pack_array(builder, strides),
        itemsize=size,
        meminfo=None,
    )
    return array._getvalue()


@lower_setattr_generic(_RecordType)
def _lower_setattr(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (record, value_type), (table, value) = signature.args, arguments
    field_type, offset = record.fields[name]
    if field_type not in _SCALARS.values():
        # Only Python holds the references that keep arrays, records and objects alive.
        raise TypingError(f"compiled code cannot rebind the field {name!r}; copy into it instead")
    slot = _get_slot_pointer(builder, table, offset, context.get_data_type(field_type))
    context.pack_value(
        builder, field_type, context.cast(builder, value, value_type, field_type), slot
    )
