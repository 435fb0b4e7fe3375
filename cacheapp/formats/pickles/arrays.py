"""Reads NumPy's arrays, in which DSPy stores embeddings."""

import math
import re
import struct
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_VALUES, VALUES_LIMIT

UNREAD = "(a NumPy array)"

_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '([<>|])([a-zA-Z]\d*)', 'fortran_order': (True|False), "
    rb"'shape': \((?:(\d{1,10}), )?(\d{1,10}),?\), \}",
    re.DOTALL,
).match
_CODES = dict(zip("f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split(), "efdbhiqBHIQ", strict=True))  # noqa: SIM905


def read(data: bytes) -> Any:
    """The array in `.npy` bytes. One of any other kind is only named: DSPy loads it without pickle."""
    header = _HEADER(data)
    if header is None:
        return UNREAD
    start, shape = 10 + int.from_bytes(header[1], "little"), tuple(map(int, filter(None, header.groups()[4:])))
    return unpack(data[start:], header[2].decode(), header[3].decode(), shape, by_column=header[4] == b"True")


def unpack(data: bytes, byte_order: str, kind: str, shape: tuple[int, ...], *, by_column: bool) -> Any:
    """A number, or a vector or matrix of them as lists. Any other array is only named."""
    if kind not in _CODES or len(shape) > 2:
        return UNREAD
    if math.prod(max(length, 1) for length in shape) > MAX_VALUES:
        raise Unusable(f"It holds an array past {VALUES_LIMIT}.", "too-large")
    try:
        numbers = list(struct.unpack_from(f"{'>' if byte_order == '>' else '<'}{math.prod(shape)}{_CODES[kind]}", data))
    except struct.error:
        raise Unusable("It holds an array that ends early.") from None
    if len(shape) < 2:
        return numbers if shape else numbers[0]
    rows, length = shape
    return [numbers[row::rows] if by_column else numbers[row * length : (row + 1) * length] for row in range(rows)]
