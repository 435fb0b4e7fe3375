"""NumPy's `.npy` bytes, in which DSPy stores embeddings."""

import re
import struct

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import MAX_VALUES, VALUES_LIMIT

_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '([<>|])([a-zA-Z]\d*)', 'fortran_order': (?:True|False), "
    rb"'shape': \((?:(\d{1,10}), )?(\d{1,10}),?\), \}",
    re.DOTALL,
).match
_FLOATS = {b"f2": "e", b"f4": "f", b"f8": "d"}


def read(data: bytes) -> list[list[float]] | list[float] | str:
    """A vector or matrix of floats as lists. Any other array is only named: DSPy loads it without pickle."""
    header = _HEADER(data)
    if header is None or header[3] not in _FLOATS:
        return "(a NumPy array)"
    rows, length = int(header[4] or 1), int(header[5])
    if rows * max(length, 1) > MAX_VALUES:
        raise Unusable(f"It holds an array past {VALUES_LIMIT}.", "too-large")
    layout = f"{'>' if header[2] == b'>' else '<'}{rows * length}{_FLOATS[header[3]]}"
    try:
        numbers = list(struct.unpack_from(layout, data, 10 + int.from_bytes(header[1], "little")))
    except struct.error:
        raise Unusable("It holds an array that ends early.") from None
    return [numbers[row * length : (row + 1) * length] for row in range(rows)] if header[4] else numbers
