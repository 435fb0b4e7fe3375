"""Calls that honest caches make to rebuild a value. Each is accepted only in the form that its library writes.

Within these forms, NumPy only copies bytes into an array of plain numbers, and `OpenAIObject` only fills a dict.
Outside them, a dtype can make NumPy take a stranger's bytes for pointers to objects.
"""

import re
from typing import Any

from cacheapp.formats.pickles import arrays
from cacheapp.formats.pickles.classes import PRIVATE, Global, Instance, Recipe

_DTYPE, _NDARRAY = "numpy.dtype", "numpy.ndarray"
_NUMBER_TYPE = re.compile("b1|[iu][1248]|f[248]").fullmatch
_MOST_AXES = 64


def _has_types(values: object, *types: type) -> bool:
    return isinstance(values, tuple) and tuple(map(type, values)) == types


def _is_shape(value: object) -> bool:
    return isinstance(value, tuple) and len(value) <= _MOST_AXES and all(map(_is_length, value))


def _is_length(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_dtype(value: Instance) -> bool:
    return value.made_by.name == _DTYPE and value.state is not None


def _accepts_dtype(arguments: tuple[Any, ...]) -> bool:
    """The last argument asks for a copy. Without it, the state would change the dtype that all arrays share."""
    return _has_types(arguments, str, bool, bool) and bool(_NUMBER_TYPE(arguments[0])) and arguments[2]


def _accepts_dtype_state(state: Any) -> bool:
    is_plain = _has_types(state, int, str, *[type(None)] * 3, int, int, int)
    return is_plain and state[0] == 3 and state[1] in ("<", ">", "|") and state[5:] == (-1, -1, 0)


def _accepts_buffer(arguments: tuple[Any, ...]) -> bool:
    if not _has_types(arguments[:4], bytes, Instance, tuple, str) or len(arguments) > 5:
        return False
    _, dtype, shape, order, *axes = arguments
    has_axes = all(each is None or _is_shape(each) for each in axes)
    return _is_dtype(dtype) and _is_shape(shape) and order in ("C", "F", "K") and has_axes


def _accepts_empty_array(arguments: tuple[Any, ...]) -> bool:
    if not _has_types(arguments, Global, tuple, bytes):
        return False
    return arguments[0].name == _NDARRAY and arguments[1:] == ((0,), b"b")


def _accepts_array_state(state: Any) -> bool:
    return _has_types(state, int, tuple, Instance, bool, bytes) and _is_shape(state[1]) and _is_dtype(state[2])


def _accepts_scalar(arguments: tuple[Any, ...]) -> bool:
    return _has_types(arguments, Instance, bytes) and _is_dtype(arguments[0])


def _numbers(data: bytes, dtype: Instance, shape: tuple[int, ...], by_column: bool = False) -> Any:
    return arrays.unpack(data, dtype.state[1], dtype.arguments[0], shape, by_column=by_column)


def _from_buffer(call: Instance) -> Any:
    data, dtype, shape, order, *_ = call.arguments
    return arrays.UNREAD if order == "K" else _numbers(data, dtype, shape, order == "F")


def _from_state(call: Instance) -> Any:
    return _numbers(call.state[4], call.state[2], call.state[1], call.state[3]) if call.state else []


def _from_scalar(call: Instance) -> Any:
    return _numbers(call.arguments[1], call.arguments[0], ())


def _openai_fields(call: Instance) -> Any:
    """The arguments are an id, and the API key, version, type and organisation of the call."""
    return {**(call.state or {}), PRIVATE: dict(zip(("id", "api_key"), call.arguments, strict=False))}


def _never(value: object) -> bool:
    return False


def _in_numpy(name: str, recipe: Recipe) -> dict[str, Recipe]:
    """NumPy 2 renamed `core` to `_core`."""
    return dict.fromkeys((f"numpy.core.{name}", f"numpy._core.{name}"), recipe._replace(holds_numbers=True))


NUMPY = {
    _DTYPE: Recipe(_accepts_dtype, _accepts_dtype_state, lambda call: call.arguments[0]),
    _NDARRAY: Recipe(_never, _never, _never),
    **_in_numpy("numeric._frombuffer", Recipe(_accepts_buffer, _never, _from_buffer)),
    **_in_numpy("multiarray._reconstruct", Recipe(_accepts_empty_array, _accepts_array_state, _from_state)),
    **_in_numpy("multiarray.scalar", Recipe(_accepts_scalar, _never, _from_scalar)),
}
OPENAI_OBJECT = {
    "openai.openai_object.OpenAIObject": Recipe(
        lambda arguments: len(arguments) <= 5 and all(isinstance(each, str | None) for each in arguments),
        lambda state: isinstance(state, dict),
        _openai_fields,
    )
}
