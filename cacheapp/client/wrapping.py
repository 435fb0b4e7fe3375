"""A function whose calls are cached under a key made of all its arguments."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from types import MethodType
from typing import Any

from cacheapp.client import calls
from cacheapp.client.calls import Call
from cacheapp.client.session import Session
from cacheapp.core import jsontext
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import whole_number
from cacheapp.core.limits import MAX_JSON_DEPTH


class Wrapped:
    """Call it as you would the function, adding `draw_index=` for another sample. It gives a `Reply`."""

    def __init__(self, session: Session, function: Callable[..., Any], id: str | None) -> None:
        if id is not None and not (isinstance(id, str) and id.strip()):
            raise BadInput("A wrapper's id must be a string that is not blank.")
        functools.update_wrapper(self, function, updated=())
        self._session, self._function = session, function
        self._id = os.urandom(16).hex() if id is None else id

    def __call__(self, *args: Any, draw_index: int | None = None, **kwargs: Any) -> Any:
        draw_index = (self._session.draw or 0) if draw_index is None else draw_index
        signature = inspect.signature(self._function)
        if "draw_index" in signature.parameters and "draw_index" not in signature.bind_partial(*args).arguments:
            kwargs["draw_index"] = draw_index
        draw = whole_number({"draw_index": draw_index}, "draw_index") or 0
        call = Call(self._session, key="", draw=draw)
        if self._session.store is not None:
            self._describe(call, signature.bind(*args, **kwargs), draw)
        compute = functools.partial(self._function, *args, **kwargs)
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        return (calls.afetch if is_async else calls.fetch)(call, compute)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method's decorator. The instance is then an argument like any other."""
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Used as a decorator, this object has taken the function's name, and pickles by that name.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return super().__reduce_ex__(protocol)

    def _describe(self, call: Call, bound: inspect.BoundArguments, draw: int) -> None:
        given = set(bound.arguments)
        bound.apply_defaults()
        arguments = {}
        for name, value in bound.arguments.items():
            try:
                arguments[name] = _plain(value, 0, strict=name in given)
            except BadInput as error:
                raise BadInput(f"The argument `{name}` cannot be part of a key: {error}") from None
        # A partial's keywords show as defaults, but its positional arguments do not show at all.
        fixed = _plain(self._function.args if isinstance(self._function, functools.partial) else (), 0, strict=False)
        text = json.dumps(["cacheapp-wrap-v1", self._id, draw, fixed, arguments], separators=(",", ":"), sort_keys=True)
        call.key = hashlib.sha256(text.encode()).hexdigest()
        named = {**bound.kwargs, **bound.arguments}
        call.model = named["model"] if isinstance(named.get("model"), str) else None
        if self._session.keeps_prompts:
            with suppress(TypeError, ValueError):
                call.prompt = jsontext.parse(jsontext.dump(named.get("messages", next(iter(bound.args), None))))


def _plain(value: object, depth: int, *, strict: bool, ordered: bool = False) -> object:
    """JSON that differs whenever the value does. Objects are tagged lists, so none can pose as another.

    A default such as `client=client` is part of the function, which the id stands for. So unless
    `strict`, an object that is not data counts by its type alone.
    """
    if depth > MAX_JSON_DEPTH:
        raise BadInput(f"it is nested past the limit of {MAX_JSON_DEPTH} levels.")
    inner = functools.partial(_plain, depth=depth + 1, strict=strict)
    if isinstance(value, enum.Enum):
        return inner(value.value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return ["list", *map(inner, value)]
    if isinstance(value, Mapping):
        # Equal dicts have one key, but for a schema's properties, whose order sets that of the reply.
        pairs = [[inner(name), inner(item, ordered=name == "properties")] for name, item in value.items()]
        return ["dict", *(pairs if ordered else sorted(pairs, key=lambda pair: json.dumps(pair[0])))]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(map(inner, value), key=json.dumps)]
    if isinstance(value, bytes):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if isinstance(value, date | timedelta | Decimal):
        return [type(value).__name__, str(value)]
    if isinstance(value, type):
        if hasattr(value, "model_json_schema"):
            return ["schema", inner(value.model_json_schema())]
    elif hasattr(value, "model_dump"):
        return ["object", type(value).__name__, inner(value.model_dump(mode="json"))]
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ["object", type(value).__name__, inner(fields)]
    if not strict:
        return ["opaque", str(value) if isinstance(value, os.PathLike) else type(value).__name__]
    raise BadInput(
        f"it holds a {type(value).__name__}. Pass plain data, or wrap a partial or bound method that holds the object."
    )
