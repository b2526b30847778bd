"""Explicit float32 vectors for numba, and the matrix product that the CPU kernels are built on.

numba's own vectoriser stops at half width on AVX-512 and cannot hold a tile of sums in
registers. LLVM vectors do both, and compile for any processor. Nothing here uses fast-math or
checks bounds: give kernels arrays from `padded`.
"""

import operator
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from normlab.disk import lock

Array = NDArray[np.float32]
Vec = Any  # LANES floats; exists only inside kernels

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
ROOMY = "+avx512f" in _FEATURES  # registers of 16 floats instead of 8, and 32 of them instead of 16
LANES = 32 if ROOMY else 16  # two registers, so that each scalar fetched does twice the work
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer n, and leaves n + 127 in the low bits
_PROCESSOR = f"{config.CPU_NAME or binding.get_host_cpu_name()} {_FEATURES}"
_BUILD_HASH = zlib.crc32(Path(__file__).read_bytes() + _PROCESSOR.encode())
_CACHED_KERNELS: list[Any] = []
# Kernels allocate nothing, so they can do without counting references to every array they pass.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inline: Callable[[Any], Any] = njit(forceinline=True, **_OPTIONS)


def kernel(function: Any) -> Any:
    """Compile on first use and cache on disk."""
    # numba notices edits to a kernel's own file only, and a cluster's nodes share the cache but
    # not the lock on it. So an entry is named after this file and the processor.
    function.__qualname__ += f"_{_BUILD_HASH:x}"
    try:
        _CACHED_KERNELS.append(njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # neither this package's folder nor the user's cache can be written to
        return njit(nogil=True, **_OPTIONS)(function)
    return _CACHED_KERNELS[-1]


def compile_kernels(first_call: Callable[[], object]) -> None:
    """Make their first call under a lock, since numba's disk cache races between processes."""
    path = Path(tempfile.gettempdir(), f"normlab-kernels-{os.getuid()}.lock")
    with lock(path, "set TMPDIR to a folder"):
        try:
            first_call()
        except (EOFError, pickle.UnpicklingError):  # a crash or a full disk cut a cached file short
            for cached in _CACHED_KERNELS:
                cached.recompile()  # which empties its cache
            first_call()


def padded(rows: int, columns: int) -> Array:
    """Zeros, widened to whole vectors, with rows that start on a cache line."""
    width = -(-columns // LANES) * LANES
    # An odd number of lines, so that a column spreads over the cache's sets. Never just the width,
    # since numba would compile again for a contiguous array.
    stride = (width + 16) | 16
    memory = np.zeros(rows * stride + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * stride].reshape(rows, stride)[:, :width]


class _VecType(types.Type):
    pass


_vec = _VecType("Vec")
register_model(_VecType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _vec:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
    name = f"llvm.{name}.v{LANES}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), vectors)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """An intrinsic whose scalar arguments fill every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return _vec(*kinds), generate


def _address(context: Any, builder: Any, kind: Any, values: Any, vector: Any = _FLOATS) -> Any:
    """Of the vector at array[row, column]."""
    array = context.make_array(kind)(context, builder, values[0])
    offset = builder.mul(values[1], builder.extract_value(array.strides, 0))
    row = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
    address = builder.gep(builder.bitcast(row, array.data.type), [values[2]])
    return builder.bitcast(address, vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + LANES]"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values), align=4)

    return _vec(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, array, values), align=4)

    return types.void(array, types.intp, types.intp, _vec), generate


@intrinsic
def item(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column], without numba's test for negative indices."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        return builder.load(cgutils.get_item_pointer(context, builder, array, view, values[1:]))

    return types.float32(array, types.intp, types.intp), generate


@intrinsic
def load_repeated(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + LANES // 8], eight times over."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        few = ir.VectorType(ir.FloatType(), LANES // 8)
        x = builder.load(_address(context, builder, array, values, few), align=4)
        return builder.shuffle_vector(x, x, _INTS([lane % few.count for lane in range(LANES)]))

    return _vec(array, types.intp, types.intp), generate


@intrinsic
def _transpose_block(_: Any, array: Any, row: Any, column: Any, out: Any) -> Any:
    """Of 8 x 8 items: interleaving the rows three times over turns them into columns."""
    eight = ir.VectorType(ir.FloatType(), 8)
    lows = [0, 8, 1, 9, 2, 10, 3, 11]
    halves = [ir.VectorType(ir.IntType(32), 8)([n + up for n in lows]) for up in (0, 4)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def address(which: int, i: Any, j: Any, down: int) -> Any:
            place = [values[which], builder.add(i, i.type(down)), j]
            return _address(context, builder, signature.args[which], place, eight)

        rows = [builder.load(address(0, values[1], values[2], n), align=4) for n in range(8)]
        for _ in range(3):
            rows = [builder.shuffle_vector(*rows[n::4], half) for n in range(4) for half in halves]
        for n, one in enumerate(rows):
            builder.store(one, address(3, values[2], values[1], n), align=4)

    return types.void(array, types.intp, types.intp, out), generate


@intrinsic
def vector_rows(_: Any, array: Any) -> Any:
    """A contiguous (n, LANES) array, with its strides made constants that fold into addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view, size = context.make_array(array)(context, builder, values[0]), cgutils.intp_t
        view.strides = cgutils.pack_array(builder, [size(4 * LANES), size(4)])
        return view._getvalue()

    return array.copy(layout="A")(array), generate


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Stop LLVM from unrolling the enclosing loop, which would spill its registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.void(), generate


@intrinsic
def splat(_: Any, x: Any) -> Any:
    return _lanewise(lambda builder, x: x, x)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z, rounded once where the processor can."""
    return _lanewise(lambda builder, *xyz: _llvm(builder, "fmuladd", *xyz), x, y, z)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _lanewise(lambda builder, x: _llvm(builder, "sqrt", x), x)


@intrinsic
def if_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)

    return _lanewise(emit, x, y, then, otherwise)


@intrinsic
def _low_bits_as_exponent(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, _INTS), _INTS([23] * LANES)), _FLOATS)

    return _lanewise(emit, x)


def _define_operator(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), x, y)

    overload(function)(lambda x, y: (lambda x, y: apply(x, y)) if _vec in (x, y) else None)


for _name, _instruction in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Fold a vector in halves, down to one float."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, half = values[0], LANES
        while half := half // 2:
            swapped = builder.shuffle_vector(x, x, _INTS([lane ^ half for lane in range(LANES)]))
            x = combine(builder, x, swapped)
        return builder.extract_element(x, ir.IntType(32)(0))

    return intrinsic(lambda _, x: (types.float32(_vec), generate))


lane_sum = _reduction(lambda builder, x, y: builder.fadd(x, y))
lane_max = _reduction(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x))


@inline
def maximum(x: Vec, y: Vec) -> Vec:
    """NaN where x is."""
    return if_less(x, y, y, x)


@inline
def exp(x: Vec) -> Vec:
    """For -87 < x < 88, to within two units in the last place, and exactly 1 at 0."""
    shifted = fma(x, 1 / np.log(2.0), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, 0.693359375 - np.log(2.0), fma(n, -0.693359375, x))  # x - n ln 2, in two parts
    taylor = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    taylor = fma(fma(fma(fma(taylor, r, 1 / 6), r, 1 / 2), r, 1), r, 1)
    return taylor * _low_bits_as_exponent(shifted)


@inline
def exp2(x: Vec) -> Vec:
    """For -126 < x < 127, to within 3e-7: half the work of `exp`."""
    shifted = x + _ROUNDER
    r = x - (shifted - _ROUNDER)
    # The polynomial that meets 2^r at six Chebyshev points of [-1/2, 1/2].
    fit = fma(fma(fma(r, 0.00133908634, 0.00967603192), r, 0.0555035711), r, 0.240221075)
    return fma(fma(fit, r, 0.693147188), r, 1.00000008) * _low_bits_as_exponent(shifted)


@inline
def gelu(x: Vec) -> tuple[Vec, Vec]:
    """x Phi(x) and its slope. Phi is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    log2_density = fma(x * x, -0.5 / np.log(2.0), -0.5 * np.log2(2 * np.pi))
    density = exp2(maximum(log2_density, -60))
    r = 1 / fma(maximum(x, 0 - x), 0.2316419, 1)
    series = fma(fma(fma(r, 1.330274429, -1.821255978), r, 1.781477937), r, -0.356563782)
    tail = fma(series, r, 0.319381530) * (r * density)
    phi = if_less(x, 0, tail, 1 - tail)
    return x * phi, fma(x, density, phi)


@kernel
def transpose(x: Array, out: Array) -> None:
    """out = x.T, several times faster than NumPy. Each row of both must be contiguous."""
    rows, columns = x.shape
    whole_rows, whole_columns = rows - rows % 8, columns - columns % 8
    for i in range(0, whole_rows, 8):
        for j in range(0, whole_columns, 8):
            _transpose_block(x, i, j, out)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            out[j, i] = x[i, j]


@kernel
def matmul(a: Array, b: Array, out: Array, add: bool) -> None:
    """out = a @ b, or out += a @ b. `a` may have any strides; `b` and `out` are `padded`.

    On blocks that fit the cache this beats BLAS, which would repack its operands on every call.
    """
    # Six rows of one vector fill AVX2's registers, and of two vectors AVX-512's.
    in_pairs = out.shape[1] - out.shape[1] % (2 * LANES) if ROOMY else 0
    for j in range(0, in_pairs, 2 * LANES):
        _columns(a, b, out, j, add, True)
    for j in range(in_pairs, out.shape[1], LANES):
        _columns(a, b, out, j, add, False)


@inline
def _columns(a: Array, b: Array, out: Array, j: int, add: bool, pair: bool) -> None:
    last = len(a) - 1
    for i in range(0, len(a), 6):
        # Rows past the end repeat the last.
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        i4, i5 = min(i + 4, last), min(i + 5, last)
        s0 = s1 = s2 = s3 = s4 = s5 = t0 = t1 = t2 = t3 = t4 = t5 = splat(0)
        for k in range(a.shape[1]):
            keep_rolled()
            x, y = load(b, k, j), load(b, k, j + LANES * pair)
            s0, t0 = fma(item(a, i, k), x, s0), fma(item(a, i, k), y, t0)
            s1, t1 = fma(item(a, i1, k), x, s1), fma(item(a, i1, k), y, t1)
            s2, t2 = fma(item(a, i2, k), x, s2), fma(item(a, i2, k), y, t2)
            s3, t3 = fma(item(a, i3, k), x, s3), fma(item(a, i3, k), y, t3)
            s4, t4 = fma(item(a, i4, k), x, s4), fma(item(a, i4, k), y, t4)
            s5, t5 = fma(item(a, i5, k), x, s5), fma(item(a, i5, k), y, t5)
        _put(out, i, j, (s0, s1, s2, s3, s4, s5), len(a) - i, add)
        if pair:
            _put(out, i, j + LANES, (t0, t1, t2, t3, t4, t5), len(a) - i, add)


@inline
def _put(out: Array, i: int, j: int, rows: tuple[Vec, ...], count: int, add: bool) -> None:
    for r in range(6):
        if r < count:
            store(out, i + r, j, rows[r] + load(out, i + r, j) if add else rows[r])
