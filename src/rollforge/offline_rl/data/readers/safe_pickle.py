"""Safely reads the pickles in RLlib's datasets. No global is imported: an allowlist maps names to local builders."""

import binascii
import io
import math
import pickle
import pickletools
from functools import partial
from typing import Any

import numpy as np
from lz4.frame import LZ4FrameDecompressor

from rollforge.errors import InputError
from rollforge.offline_rl.data.spaces import Array

MAX_UNPACKED_BYTES = 512 << 20
_PACKED_PREFIX = "BCJNG"  # an LZ4 frame's first bytes, in base64
_MAX_CACHED_LAYOUTS = 64

# Pickle length -> the bytes before and after the array's data, and the array's dtype and shape.
_layout_cache: dict[int, tuple[bytes, bytes, np.dtype[Any], tuple[int, ...]]] = {}


def is_packed(value: object) -> bool:
    """Return whether `value` is a base64-encoded LZ4 frame, as RLlib writes compressed columns."""
    return isinstance(value, str) and value.startswith(_PACKED_PREFIX)


def unpack_value(text: str) -> Any:
    """Decode a base64-encoded, LZ4-compressed pickle. Raise InputError if it is corrupt or too large.

    A dataset has thousands of pickles that differ only in their array data, so their byte layouts are cached.
    """
    decompressor = LZ4FrameDecompressor()
    try:
        packed = binascii.a2b_base64(text)
        # The library preallocates the maximum output size, and LZ4's compression ratio is at most 256.
        pickled = decompressor.decompress(packed, min(256 * len(packed), MAX_UNPACKED_BYTES))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the packed value is damaged ({error}).") from error
    if not decompressor.eof:
        too_large = len(pickled) >= MAX_UNPACKED_BYTES
        raise InputError(
            "it unpacks to more than the limit, 512 MiB." if too_large else "the packed value is truncated."
        )
    if layout := _layout_cache.get(len(pickled)):
        prefix, suffix, dtype, shape = layout
        if pickled.startswith(prefix) and pickled.endswith(suffix):
            return np.ndarray(shape, dtype, pickled, len(prefix))
    value = load_pickle(pickled)
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and len(_layout_cache) < _MAX_CACHED_LAYOUTS:
        raw = value.tobytes()
        if len(raw) >= 4 and (offset := pickled.find(raw)) == pickled.rfind(raw) > 0:
            _layout_cache[len(pickled)] = pickled[:offset], pickled[offset + len(raw) :], value.dtype, value.shape
    return value


def load_pickle(pickled: bytes) -> Any:
    """Unpickle numbers, containers and numeric arrays. Raise InputError for any other global, or for corrupt data."""
    try:
        # The unpickler allocates memory for any length or memo index that a pickle declares, so validate those first.
        for operation, argument, _ in pickletools.genops(pickled):
            if operation.name.endswith("PUT") and argument > len(pickled):  # type: ignore[operator]
                raise ValueError("a slot is out of range")
        return materialize_value(_RestrictedUnpickler(io.BytesIO(pickled)).load())
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"its pickle is damaged ({type(error).__name__}: {error}).") from error


def materialize_value(value: Any) -> Any:
    """Return the array of a `_DeferredArray`, or any other value unchanged."""
    return value.array if isinstance(value, _DeferredArray) else value


def build_array(raw: bytes | bytearray, code: str, shape: Any, order: Any = "C") -> Array:
    """Return an array view of `raw`. Raise InputError unless the dtype `code` is numeric and the size matches."""
    dtype = np.dtype(code)
    if dtype.kind not in "biuf":
        raise InputError(f"it holds an array of {dtype.name}, and only arrays of numbers are read.")
    if math.prod(shape) * dtype.itemsize != len(raw):
        raise InputError(f"an array of shape {list(shape)} has {len(raw)} bytes.")
    return np.ndarray(shape, dtype, raw, order=order)


class _Dtype:
    """Replaces `numpy.dtype` during unpickling, recording only the type code and byte order."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = str(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = str(state[1]) + self.code


class _DeferredArray:
    """Replaces `numpy.ndarray` during unpickling. `__setstate__` supplies the data after construction."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, raw = state
        self.array = build_array(raw, dtype.code, shape, "F" if is_fortran else "C")


_BUILDERS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _DeferredArray,
    "numpy.core.numeric._frombuffer": lambda raw, dtype, shape, order: build_array(raw, dtype.code, shape, order),
    "numpy.core.multiarray._reconstruct": lambda *_: _DeferredArray(),
    "numpy.core.multiarray.scalar": lambda dtype, raw: build_array(raw, dtype.code, ()).item(),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
    "collections.OrderedDict": dict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        builder = _BUILDERS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if builder is None:
            raise InputError(f"its pickle asks to run {module}.{name}. Only numbers and arrays are read, never code.")
        return partial(builder)  # a pickle can set attributes on whatever it is given
