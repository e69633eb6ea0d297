"""Groups of Ops that are treated alike when a graph is analysed."""

import pytensor.scalar as ps
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

IDENTITY_OPS = (TypeCastingOp, DeepCopyOp, SpecifyShape, CheckAndRaise)
"""Ops whose output equals their first input."""

RESHAPING_OPS = (*IDENTITY_OPS, DimShuffle, Reshape, JoinDims, SplitDims, Alloc)
"""Ops that reorder or broadcast their first input, so that all its elements are in the output."""

REARRANGING_OPS = (*RESHAPING_OPS, Subtensor, AdvancedSubtensor, ExtractDiag, Split, Repeat)
"""Ops whose output elements are all elements of their first input, some of which may be omitted."""

STEP_OPS = (
    ps.Floor,
    ps.Ceil,
    ps.Trunc,
    ps.RoundHalfToEven,
    ps.RoundHalfAwayFromZero,
    ps.Sign,
    ps.IntDiv,
)
"""Scalar Ops with a floating-point output that is piecewise constant."""
