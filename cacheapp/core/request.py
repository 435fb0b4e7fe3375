"""A model call as harnessr keys it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cacheapp.core.errors import BadInput
from cacheapp.core.jsontypes import whole_number
from cacheapp.core.keys.r_hash import current_hash, format_double, legacy_hash

_APIS = ("responses", "chat", "backend")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields that harnessr's key covers. The same request has the same key in R and in Python.

    `max_output` and `temperature` are the values that R resolves: the model's limit when no cap
    was asked for, and no temperature for a reasoning model. In `schema`, `extra_body` and
    `extra`, a tuple stands for an R vector and a list for an R list.
    """

    api: str
    base_url: str
    model: str
    max_output: int
    messages: Sequence[Mapping[str, str]]
    temperature: float | None = None
    client_id: str | None = None
    schema: Any = None
    schema_name: str = "result"
    extra_body: Any = None
    extra: Any = None
    effort: str | None = None
    draw_index: int = 0

    key: str = field(init=False, compare=False)
    """The current key: 64 hex digits."""

    legacy_key: str | None = field(init=False, compare=False)
    """The key from before harnessr's current scheme. Only draw 0 has one."""

    def __post_init__(self) -> None:
        self._check()
        # Callers go on appending to their list of messages; the key and the prompt must not follow.
        object.__setattr__(self, "messages", [dict(message) for message in self.messages])
        object.__setattr__(self, "key", self._key("harnessr-cache-v3", current_hash))
        legacy_key = None if self.draw_index else self._key("readgpt-cache-v2", legacy_hash)
        object.__setattr__(self, "legacy_key", legacy_key)

    def __hash__(self) -> int:
        return hash(self.key)

    def _key(self, version: str, hashed: Callable[[object], str]) -> str:
        parts = [
            version,
            self.api,
            self.base_url,
            "<url-addressed>" if self.client_id is None else self.client_id,
            self.model,
            str(int(self.max_output)),
            "<null>" if self.temperature is None else format_double(float(self.temperature)),
            "result" if self.schema_name is None else self.schema_name,
            "<no-schema>" if self.schema is None else hashed(self.schema),
            hashed([] if self.extra_body is None else self.extra_body),
            hashed([] if self.extra is None else self.extra),
        ]
        if self.effort:
            parts.append(f"effort:{self.effort}")
        if self.draw_index:
            parts.append(f"draw:{int(self.draw_index)}")
        for message in self.messages:
            parts += [message["role"], message["content"].replace("\r\n", "\n").replace("\r", "\n")]
        return hashed(tuple(parts))

    def _check(self) -> None:
        given = self.__dict__
        if self.api not in _APIS:
            raise BadInput(f"`api` must be responses, chat or backend, not {self.api!r:.40}.")
        for name in ("base_url", "model", "client_id", "schema_name", "effort"):
            if not isinstance(given[name], str) and (given[name] is not None or name in ("base_url", "model")):
                raise BadInput(f"`{name}` must be a string, not {given[name]!r:.40}.")
        if whole_number(given, "max_output") is None:
            raise BadInput("`max_output` is needed: the cap, or the model's own limit if there was none.")
        whole_number(given, "draw_index")
        temperature = given["temperature"]
        is_number = isinstance(temperature, int | float) and not isinstance(temperature, bool)
        if temperature is not None and not (is_number and abs(temperature) < 1e300):
            raise BadInput(f"`temperature` must be a number, not {temperature!r:.40}.")
        if not isinstance(self.messages, list | tuple):
            raise BadInput("`messages` must be a list of objects, each with `role` and `content`.")
        for position, message in enumerate(self.messages, 1):
            _check_message(position, message)


def _check_message(position: int, message: object) -> None:
    if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
        raise BadInput(f"Message {position} must be an object with `role` and `content`.")
    uncovered = [name for name in message if name not in ("role", "content") or not isinstance(message[name], str)]
    if uncovered:
        raise BadInput(
            f"harnessr's key covers only a message's role and text, so it would miss `{uncovered[0]!s:.40}` "
            f"in message {position}. Key such a call with canonical_key."
        )
