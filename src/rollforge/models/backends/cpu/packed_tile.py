"""The innermost loop of the packed matrix multiplication, generated as LLVM vector instructions.

A packed weight is [panels, in_features, words]. A panel holds PANEL_WIDTH output features, which fill two vector
registers. In float32 a word is one weight. In bfloat16 an int32 word holds two: the low half belongs to the first
register and the high half to the second, so widening costs one shift and one mask.

Numba's on-disk cache does not track this file: after a change here, touch the files that call `multiply_tile`.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_, _, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()  # the key of Numba's on-disk cache
VECTOR_LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
PANEL_WIDTH = 2 * VECTOR_LANES
MAX_TILE_ROWS = 6  # twelve accumulators, two weight vectors, one input and the mask fill AVX2's sixteen registers

_FLOATS = ir.VectorType(ir.FloatType(), VECTOR_LANES)
_WORDS = ir.VectorType(cgutils.int32_t, VECTOR_LANES)


@intrinsic
def multiply_tile(
    _: Any, rows: Any, weight: Any, out: Any, row_span: Any, panel: Any, depth_span: Any, accumulate: Any, prefetch: Any
) -> Any:
    """Multiply the `row_span` of `rows`, at most MAX_TILE_ROWS, by one `panel` of `weight`, into `out`.

    A span is (start, count). `depth_span` selects the input features. With `accumulate`, the sums start from `out`.
    `prefetch` is (address, stride), in bytes: one address is prefetched for each input feature.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args[:3], arguments[:3], strict=True)
        ]
        is_bfloat16 = signature.args[1].dtype == numba.int32
        emitter = _TileEmitter(builder, arrays, arguments[3:], is_bfloat16)
        for row_count in range(1, MAX_TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", emitter.row_count, cgutils.intp_t(row_count))):
                emitter.emit_tile(row_count)

    pair = numba.types.UniTuple(numba.int64, 2)
    return numba.void(rows, weight, out, pair, numba.int64, pair, numba.boolean, pair), generate_ir


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of the cache line at `pointer`. An invalid address is harmless."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    options = [cgutils.int32_t(value) for value in (0, 2, 1)]  # read access, L2 locality, data cache
    function_type = ir.FunctionType(ir.VoidType(), [address.type, *(option.type for option in options)])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), [address, *options])


class _TileEmitter:
    """Emits the instructions of `multiply_tile`. Each sum runs in the order of the input features."""

    def __init__(self, builder: Any, arrays: list[Any], scalars: list[Any], is_bfloat16: bool) -> None:
        self._builder = builder
        self._rows, self._weight, self._out = arrays
        row_span, self._panel, depth_span, self._accumulate, prefetch = scalars
        self._row_start, self.row_count = cgutils.unpack_tuple(builder, row_span)
        self._depth_start, self._depth_count = cgutils.unpack_tuple(builder, depth_span)
        self._prefetch_address, self._prefetch_stride = cgutils.unpack_tuple(builder, prefetch)
        self._is_bfloat16 = is_bfloat16

    def emit_tile(self, row_count: int) -> None:
        """Emit the loop for exactly `row_count` rows, with two accumulators per row."""
        builder = self._builder
        row_indices = [builder.add(self._row_start, cgutils.intp_t(row)) for row in range(row_count)]
        # Opaque pointers keep a register each. LLVM would recompute them from the row stride in every iteration.
        inputs = [self._make_opaque(self._get_pointer(self._rows, row, self._depth_start)) for row in row_indices]
        first_column = builder.mul(self._panel, cgutils.intp_t(PANEL_WIDTH))
        outputs = [
            self._get_vector_pointer(self._get_pointer(self._out, row, first_column), half, _FLOATS)
            for row in row_indices
            for half in range(2)
        ]
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in outputs]
        with builder.if_then(self._accumulate):
            for output, total in zip(outputs, sums, strict=True):
                builder.store(builder.load(output, align=4), total)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{VECTOR_LANES}f32"
        )
        panel = self._get_pointer(self._weight, self._panel, self._depth_start, cgutils.intp_t(0))
        # With a constant mask, LLVM would emit a blend, which takes a multiplier's port.
        high_mask = self._broadcast_scalar(self._make_opaque(cgutils.int32_t(-1 << 16)))
        with cgutils.for_range(builder, self._depth_count) as loop:
            address = builder.add(self._prefetch_address, builder.mul(loop.index, self._prefetch_stride))
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
            weights = self._load_weights(panel, loop.index, high_mask)
            for row, pointer in enumerate(inputs):
                value = self._broadcast_scalar(builder.load(builder.gep(pointer, [loop.index])))
                for vector, total in zip(weights, sums[2 * row : 2 * row + 2], strict=True):
                    builder.store(builder.call(multiply_add, [value, vector, builder.load(total)]), total)
        for output, total in zip(outputs, sums, strict=True):
            builder.store(builder.load(total), output, align=4)

    def _load_weights(self, panel: Any, depth: Any, high_mask: Any) -> list[Any]:
        """Return the two float32 vectors of the input feature at `depth` from the pointer `panel`."""
        builder = self._builder
        word_count = VECTOR_LANES if self._is_bfloat16 else PANEL_WIDTH
        pointer = builder.gep(panel, [builder.mul(depth, cgutils.intp_t(word_count))])
        if not self._is_bfloat16:
            return [builder.load(self._get_vector_pointer(pointer, half, _FLOATS), align=4) for half in range(2)]
        words = builder.load(self._get_vector_pointer(pointer, 0, _WORDS), align=4)
        low = builder.shl(words, _WORDS([16] * VECTOR_LANES))
        high = builder.and_(words, high_mask)
        return [builder.bitcast(low, _FLOATS), builder.bitcast(high, _FLOATS)]

    def _make_opaque(self, value: Any) -> Any:
        """Return `value` through an empty assembly statement, which the optimizer cannot analyze."""
        return self._builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)

    def _broadcast_scalar(self, value: Any) -> Any:
        undefined = ir.VectorType(value.type, VECTOR_LANES)(ir.Undefined)
        vector = self._builder.insert_element(undefined, value, cgutils.int32_t(0))
        return self._builder.shuffle_vector(vector, undefined, _WORDS(None))

    def _get_pointer(self, array: Any, *indices: Any) -> Any:
        shape, strides = (cgutils.unpack_tuple(self._builder, values) for values in (array.shape, array.strides))
        return cgutils.get_item_pointer2(None, self._builder, array.data, shape, strides, "C", indices)

    def _get_vector_pointer(self, pointer: Any, vector_index: int, vector_type: Any) -> Any:
        element = self._builder.gep(pointer, [cgutils.intp_t(vector_index * VECTOR_LANES)])
        return self._builder.bitcast(element, vector_type.as_pointer())
