"""Building blocks for intrinsics. They run at compile time, and emit LLVM vector IR.

Matrices are C-contiguous. A row is passed as a matrix and an index, because Numba would
reference-count a view.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANE_COUNT = 16

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
DOUBLES = ir.VectorType(ir.DoubleType(), LANE_COUNT)
FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)


@dataclass(frozen=True)
class FloatVector:
    """An LLVM vector of floats, whose arithmetic is never fused or reassociated."""

    builder: Any
    value: Any

    def __add__(self, other: FloatVector) -> FloatVector:
        return FloatVector(self.builder, self.builder.fadd(self.value, other.value))

    def __sub__(self, other: FloatVector) -> FloatVector:
        return FloatVector(self.builder, self.builder.fsub(self.value, other.value))

    def __mul__(self, other: FloatVector) -> FloatVector:
        return FloatVector(self.builder, self.builder.fmul(self.value, other.value))

    def __abs__(self) -> FloatVector:
        return self._apply_intrinsic("fabs")

    def round_lanes(self) -> FloatVector:
        return self._apply_intrinsic("rint")

    def _apply_intrinsic(self, function_name: str) -> FloatVector:
        vector_type = self.value.type
        name = f"llvm.{function_name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        result = call_intrinsic(self.builder, name, vector_type, self.value)
        return FloatVector(self.builder, result)

    def select_maximum(self, other: FloatVector) -> FloatVector:
        is_greater = self.builder.fcmp_ordered(">", self.value, other.value)
        return FloatVector(self.builder, self.builder.select(is_greater, self.value, other.value))

    def reduce_lanes(self, operator: BinaryOperator) -> Any:
        return self.builder.extract_element(self.fold_lanes(operator, 1).value, I32(0))

    def fold_lanes(self, operator: BinaryOperator, lane_count: int) -> FloatVector:
        """Apply `operator` to the low and high halves until `lane_count` lanes remain."""
        builder, value = self.builder, self.value
        while (half_count := value.type.count // 2) >= lane_count:
            low = select_lanes(builder, value, range(half_count))
            high = select_lanes(builder, value, range(half_count, 2 * half_count))
            value = operator(FloatVector(builder, low), FloatVector(builder, high)).value
        return FloatVector(builder, value)


BinaryOperator = Callable[[FloatVector, FloatVector], FloatVector]
DoublesLoader = Callable[[Any, Any], FloatVector]  # takes a matrix and a row


class Accumulator:
    """A mutable vector that starts at zero, and that `operator` combines with others."""

    def __init__(
        self, builder: Any, vector_type: Any, operator: BinaryOperator = FloatVector.__add__
    ) -> None:
        self._builder, self._operator = builder, operator
        self._pointer = cgutils.alloca_once_value(builder, vector_type(None))

    def add(self, terms: FloatVector) -> None:
        self._builder.store(self._operator(self.load(), terms).value, self._pointer)

    def reduce_lanes(self) -> Any:
        return self.load().reduce_lanes(self._operator)

    def load(self) -> FloatVector:
        return FloatVector(self._builder, self._builder.load(self._pointer))


def emit_column_loop(
    builder: Any, start: Any, stop: Any, emit_body: Callable[[Any, DoublesLoader], None]
) -> None:
    """Call `emit_body(column, load_doubles)` every `LANE_COUNT` columns. Excess lanes are 0."""

    def emit_iteration(column: Any, load_lanes: Any) -> None:
        def load_doubles(matrix: Any, row: Any) -> FloatVector:
            vector = load_lanes(builder, get_pointer(builder, matrix, row, column))
            is_double = vector.type == DOUBLES
            return FloatVector(builder, vector if is_double else builder.fpext(vector, DOUBLES))

        emit_body(column, load_doubles)

    tail_start = builder.and_(stop, I64(-LANE_COUNT))
    with cgutils.for_range_slice(builder, start, tail_start, I64(LANE_COUNT)) as (column, _):
        emit_iteration(column, load_vector)
    with builder.if_then(builder.icmp_signed("<", tail_start, stop)):
        tail_length = builder.sub(stop, tail_start)
        emit_iteration(tail_start, partial(_load_masked_vector, count=tail_length))


def create_row_reduction(
    map_operator: BinaryOperator, reduce_operator: BinaryOperator = FloatVector.__add__
) -> Any:
    """Return an intrinsic `(a, i, b, j)` that reduces `map_operator(a[i], b[j])` in float64.

    The reduction order is fixed, so the result is bitwise identical for every caller and CPU. Rows
    are zero-padded to a multiple of `LANE_COUNT`, and the accumulator starts at zero.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, i, b, j = _unpack_arguments(context, builder, signature, values)
        accumulator = Accumulator(builder, DOUBLES, reduce_operator)

        def accumulate_columns(_: Any, load_doubles: DoublesLoader) -> None:
            accumulator.add(map_operator(load_doubles(a, i), load_doubles(b, j)))

        emit_column_loop(builder, I64(0), builder.extract_value(a.shape, 1), accumulate_columns)
        return accumulator.reduce_lanes()

    def resolve_signature(typing_context: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
        return types.float64(a, types.int64, b, types.int64), generate_code

    return intrinsic(resolve_signature)


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit_ir(builder, *arguments)` callable from a kernel."""

    def decorate_function(emit_ir: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            flat_signature = return_type(*signature.args[0])
            flat_values = cgutils.unpack_tuple(builder, values[0])
            arguments = _unpack_arguments(context, builder, flat_signature, flat_values)
            result = emit_ir(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
            return return_type(types.StarArgTuple(argument_types)), generate_code

        return intrinsic(resolve_signature)

    return decorate_function


def _resolve_view_signature(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """Return the array at `address`. Unlike `numba.carray`, it needs no reference counting."""
    array_type = types.Array(dtype.dtype, len(shape), "C")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        sizes, strides = cgutils.unpack_tuple(builder, values[1]), [I64(dtype.dtype.bitwidth // 8)]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    return array_type(types.int64, types.UniTuple(types.int64, len(shape)), dtype), generate_code


view_memory = intrinsic(_resolve_view_signature)


def compute_minimum(builder: Any, first: Any, second: Any) -> Any:
    return call_intrinsic(builder, "llvm.smin.i64", I64, first, second)


def _unpack_arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return `values`, with each array as a struct that has `data`, `shape` and `strides`."""
    return [
        context.make_array(argument_type)(context, builder, value)
        if isinstance(argument_type, types.Array)
        else value
        for argument_type, value in zip(signature.args, values, strict=True)
    ]


def get_pointer(builder: Any, array: Any, *indices: Any) -> Any:
    shape = cgutils.unpack_tuple(builder, array.shape)
    offset = indices[0]
    for size, index in zip(shape[1:], indices[1:], strict=True):
        offset = builder.add(builder.mul(offset, size), index)
    return builder.gep(array.data, [offset])


def load_vector(builder: Any, pointer: Any, count: int = LANE_COUNT) -> Any:
    vector_type = ir.VectorType(pointer.type.pointee, count)
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _load_masked_vector(builder: Any, pointer: Any, count: Any) -> Any:
    """Load the first `count` lanes without reading past them. The other lanes are zero."""
    vector_type = ir.VectorType(pointer.type.pointee, LANE_COUNT)
    lane_indices = ir.VectorType(I64, LANE_COUNT)(list(range(LANE_COUNT)))
    mask = builder.icmp_signed("<", lane_indices, broadcast_scalar(builder, count))
    name = f"llvm.masked.load.v{LANE_COUNT}{vector_type.element.intrinsic_name}.p0"
    return call_intrinsic(builder, name, vector_type, pointer, I32(1), mask, vector_type(None))


def broadcast_scalar(builder: Any, value: Any, count: int = LANE_COUNT) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return select_lanes(builder, vector, [0] * count)


def select_lanes(builder: Any, vector: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)
