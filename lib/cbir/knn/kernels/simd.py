"""The SIMD steps of a scan, as intrinsics, because Numba does not keep a tile in registers."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

from cbir.knn.kernels.vector_ir import (
    DOUBLES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANE_COUNT,
    Accumulator,
    DoublesLoader,
    FloatVector,
    broadcast_scalar,
    call_intrinsic,
    compute_minimum,
    define_intrinsic,
    emit_column_loop,
    get_pointer,
    load_vector,
    select_lanes,
    store_vector,
)

_CPU_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
USES_VNNI = "+avx512vnni" in _CPU_FEATURES
USES_AVX2 = not USES_VNNI and "+avx2" in _CPU_FEATURES

MASK_SIZE = 64  # scores that are compared at once; each has one bit of an int64 mask
TILE_SIZE = 64 if USES_VNNI else 16  # stored rows that are interleaved
# Queries that share each load of a tile. All their accumulators must fit in the registers.
QUERY_GROUP_SIZE = 6 if USES_VNNI else 4
_WORDS_PER_VECTOR = 8 if USES_AVX2 else 16

# AVX2 is twice as fast if it accumulates in int16: one sum for the low halves of a block of words,
# and one for their high halves. Rounding adds at most √64 / 2 to the norm of the codes in either,
# and then neither sum exceeds 2¹⁵. On every path, a block's squared codes sum exactly in float32.
BLOCK_WORD_COUNT = 32 if USES_AVX2 else 256
MAX_HALF_NORM = 177.0 if USES_AVX2 else math.inf

_AVX2_PAIRS = ir.VectorType(I16, 16)


@define_intrinsic(types.UniTuple(types.float64, 2))
def subtract_centre(
    builder: Any,
    rows: Any,
    row: Any,
    row_scale: Any,
    centre: Any,
    start: Any,
    stop: Any,
    residuals: Any,
) -> Any:
    """Write columns `start:stop` of `row_scale * rows[row] - centre` to `residuals`, zero-padded.

    Returns the magnitude that must map to a code of at most 127, and the larger sum of squares of
    the low and of the high halves of the words.
    """
    maxima = Accumulator(builder, DOUBLES, FloatVector.select_maximum)
    squares = Accumulator(builder, DOUBLES)
    scales = FloatVector(builder, broadcast_scalar(builder, row_scale))

    def subtract_columns(column: Any, load_doubles: DoublesLoader) -> None:
        values = load_doubles(rows, row) * scales - load_doubles(centre, I64(0))
        store_vector(builder, values.value, get_pointer(builder, residuals, I64(0), column))
        magnitudes = abs(values)
        if USES_AVX2:  # which adds two products with saturation in int16, at most 255 × 128
            neighbours = select_lanes(builder, magnitudes.value, [i ^ 1 for i in range(LANE_COUNT)])
            magnitudes += FloatVector(builder, neighbours)
        maxima.add(magnitudes)
        squares.add(values * values)

    emit_column_loop(builder, start, stop, subtract_columns)
    max_square = _sum_word_halves(squares).reduce_lanes(FloatVector.select_maximum)
    return cgutils.pack_array(builder, [maxima.reduce_lanes(), max_square])


@define_intrinsic(types.UniTuple(types.float32, 2))
def quantise_residuals(
    builder: Any,
    residuals: Any,
    inverse_step: Any,
    start: Any,
    stop: Any,
    words: Any,
    offsets: Any,
    slot: Any,
) -> Any:
    """Round columns `start:stop` of `residuals * inverse_step` to the bytes of `words[slot]`.

    The columns are one block. Its entry in `offsets[slot]` becomes the initial value of a dot
    product that cancels the 128 that is added to each stored code. Returns the sum of squares of
    the codes, and the squared rounding error.
    """
    sums, squares, errors = (Accumulator(builder, FLOATS) for _ in range(3))
    factors = broadcast_scalar(builder, inverse_step)
    with cgutils.for_range_slice(builder, start, stop, I64(LANE_COUNT)) as (column, _):
        doubles = load_vector(builder, get_pointer(builder, residuals, I64(0), column))
        values = FloatVector(builder, builder.fptrunc(builder.fmul(doubles, factors), FLOATS))
        codes = values.round_lanes()
        code_bytes = builder.fptosi(codes.value, ir.VectorType(I8, LANE_COUNT))
        word = builder.lshr(column, I64(2))
        store_vector(builder, code_bytes, get_pointer(builder, words, slot, word))
        sums.add(codes)
        squares.add(codes * codes)
        errors.add((values - codes) * (values - codes))
    half_sums = builder.fptosi(_sum_word_halves(sums).value, ir.VectorType(I32, 2))
    half_offsets = builder.mul(half_sums, half_sums.type([-128, -128]))
    if USES_AVX2:
        offset = builder.bitcast(builder.trunc(half_offsets, ir.VectorType(I16, 2)), I32)
    else:
        offset = builder.add(*(builder.extract_element(half_offsets, I32(i)) for i in range(2)))
    block = builder.udiv(start, I64(4 * BLOCK_WORD_COUNT))
    builder.store(offset, get_pointer(builder, offsets, slot, block))
    return cgutils.pack_array(builder, [squares.reduce_lanes(), errors.reduce_lanes()])


@define_intrinsic(types.void)
def score_tile(
    builder: Any,
    tiles: Any,
    coefficients: Any,
    tile: Any,
    query_words: Any,
    query_offsets: Any,
    query_factors: Any,
    scores: Any,
) -> None:
    """Set `scores[slot, row] = bias - step * query_factors[0, slot] * dot(query, row)` for `tile`.

    `tiles[tile, word, row]` contains four unsigned codes of a row, and `coefficients[:, row]` its
    bias and step. `query_words[slot, word]` contains four signed codes of a query, and
    `query_offsets[slot, block]` is the initial dot product of each block of words.
    """
    word_count = builder.extract_value(tiles.shape, 1)
    vector_type = ir.VectorType(I32, _WORDS_PER_VECTOR)
    row_offsets = [I64(offset) for offset in range(0, TILE_SIZE, _WORDS_PER_VECTOR)]
    slots = [I64(slot) for slot in range(QUERY_GROUP_SIZE)]

    def broadcast_element(array: Any, *indices: Any) -> Any:
        element = builder.load(get_pointer(builder, array, *indices))
        return broadcast_scalar(builder, element, _WORDS_PER_VECTOR)

    def load_elements(array: Any, *indices: Any) -> Any:
        return load_vector(builder, get_pointer(builder, array, *indices), _WORDS_PER_VECTOR)

    def allocate_accumulators(initial_values: Any) -> list[Any]:
        return [cgutils.alloca_once_value(builder, initial_values) for _ in row_offsets]

    totals = [allocate_accumulators(vector_type(None)) for _ in slots]
    with cgutils.for_range(builder, builder.extract_value(query_offsets.shape, 1)) as block:
        start = builder.mul(block.index, I64(BLOCK_WORD_COUNT))
        stop = compute_minimum(builder, builder.add(start, I64(BLOCK_WORD_COUNT)), word_count)
        block_sums = [
            allocate_accumulators(broadcast_element(query_offsets, slot, block.index))
            for slot in slots
        ]
        with cgutils.for_range_slice(builder, start, stop, I64(1)) as (word, _):
            row_vectors = [load_elements(tiles, tile, word, offset) for offset in row_offsets]
            for slot, accumulators in zip(slots, block_sums, strict=True):
                query_vector = broadcast_element(query_words, slot, word)
                for accumulator, row_vector in zip(accumulators, row_vectors, strict=True):
                    sums = _add_products(
                        builder, builder.load(accumulator), row_vector, query_vector
                    )
                    builder.store(sums, accumulator)
        for slot_totals, accumulators in zip(totals, block_sums, strict=True):
            for total, accumulator in zip(slot_totals, accumulators, strict=True):
                products = _finish_dot_products(builder, builder.load(accumulator))
                builder.store(builder.add(builder.load(total), products), total)
    for index, offset in enumerate(row_offsets):
        row = builder.add(builder.mul(tile, I64(TILE_SIZE)), offset)
        biases = load_elements(coefficients, I64(0), row)
        steps = load_elements(coefficients, I64(1), row)
        for slot, slot_totals in zip(slots, totals, strict=True):
            products = builder.sitofp(builder.load(slot_totals[index]), steps.type)
            factors = builder.fmul(steps, broadcast_element(query_factors, I64(0), slot))
            scaled_products = builder.fmul(factors, products, flags=["contract"])
            result = builder.fsub(biases, scaled_products, flags=["contract"])
            store_vector(builder, result, get_pointer(builder, scores, slot, row))


@define_intrinsic(types.int64)
def compare_scores(builder: Any, scores: Any, slot: Any, start: Any, threshold: Any) -> Any:
    """Return a mask whose bit `i` is set if `scores[slot, start + i] <= threshold`."""
    values = load_vector(builder, get_pointer(builder, scores, slot, start), MASK_SIZE)
    is_within = builder.fcmp_ordered("<=", values, broadcast_scalar(builder, threshold, MASK_SIZE))
    return builder.bitcast(is_within, I64)


@define_intrinsic(types.UniTuple(types.float32, 2))
def find_score_range(builder: Any, scores: Any, slot: Any, start: Any, threshold: Any) -> Any:
    """Return the minimum of `MASK_SIZE` scores, and their maximum ≤ `threshold`, or else -∞."""
    values = load_vector(builder, get_pointer(builder, scores, slot, start), MASK_SIZE)
    is_within = builder.fcmp_ordered("<=", values, broadcast_scalar(builder, threshold, MASK_SIZE))
    masked_values = builder.select(is_within, values, values.type([-math.inf] * MASK_SIZE))
    negated_values = FloatVector(builder, builder.fneg(values))
    minimum = builder.fneg(negated_values.reduce_lanes(FloatVector.select_maximum))
    maximum = FloatVector(builder, masked_values).reduce_lanes(FloatVector.select_maximum)
    return cgutils.pack_array(builder, [minimum, maximum])


@define_intrinsic(types.int64)
def count_set_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@define_intrinsic(types.int64)
def count_trailing_zeros(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, cgutils.true_bit)


@define_intrinsic(types.void)
def prefetch_row(builder: Any, matrix: Any, row: Any) -> None:
    """Prefetch the first kilobyte of `matrix[row]`. The hardware prefetcher loads the rest."""
    start = builder.bitcast(get_pointer(builder, matrix, row, I64(0)), cgutils.voidptr_t)
    row_stride = builder.extract_value(matrix.strides, 0)
    byte_count = compute_minimum(builder, row_stride, I64(1024))
    stop = builder.add(byte_count, I64(63))
    with cgutils.for_range_slice(builder, I64(0), stop, I64(64)) as (offset, _):
        cache_line = builder.gep(start, [offset])
        call_intrinsic(
            builder, "llvm.prefetch.p0", ir.VoidType(), cache_line, I32(0), I32(3), I32(1)
        )


def _add_products(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane of `total` the products of its `unsigned` and `signed` bytes.

    With AVX2 a lane holds two int16 sums, modulo 2¹⁶, until `_finish_dot_products`.
    """
    if USES_VNNI:
        name = "llvm.x86.avx512.vpdpbusd.512"
        return call_intrinsic(builder, name, total.type, total, unsigned, signed)
    if USES_AVX2:
        operands = (builder.bitcast(words, ir.VectorType(I8, 32)) for words in (unsigned, signed))
        pairs = call_intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", _AVX2_PAIRS, *operands)
        return builder.bitcast(builder.add(builder.bitcast(total, _AVX2_PAIRS), pairs), total.type)
    # LLVM matches this pattern to a multiply-add of int16 pairs, which every target has.
    int16_type = ir.VectorType(I16, 2 * LANE_COUNT)
    int32_type = ir.VectorType(I32, 2 * LANE_COUNT)
    unsigned, signed = builder.bitcast(unsigned, int16_type), builder.bitcast(signed, int16_type)
    shift = int16_type([8] * int16_type.count)
    for x, y in (unsigned, signed), (builder.shl(unsigned, shift), builder.shl(signed, shift)):
        x, y = builder.lshr(x, shift), builder.ashr(y, shift)
        products = builder.mul(builder.sext(x, int32_type), builder.sext(y, int32_type))
        even = select_lanes(builder, products, range(0, int32_type.count, 2))
        odd = select_lanes(builder, products, range(1, int32_type.count, 2))
        total = builder.add(total, builder.add(even, odd))
    return total


def _finish_dot_products(builder: Any, sums: Any) -> Any:
    """Return the int32 totals of the `sums` from `_add_products`."""
    if not USES_AVX2:
        return sums
    pairs, ones = builder.bitcast(sums, _AVX2_PAIRS), _AVX2_PAIRS([1] * _AVX2_PAIRS.count)
    return call_intrinsic(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, ones)


def _sum_word_halves(accumulator: Accumulator) -> FloatVector:
    """Return two lanes: the sums of the columns in the low and in the high halves of the words."""
    word = accumulator.load().fold_lanes(FloatVector.__add__, 4)
    reordered = FloatVector(word.builder, select_lanes(word.builder, word.value, [0, 2, 1, 3]))
    return reordered.fold_lanes(FloatVector.__add__, 2)
