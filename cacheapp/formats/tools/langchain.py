"""LangChain's `SQLiteCache`: one file, with a row for each choice that holds the prompt, the model and JSON."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from cacheapp import providers
from cacheapp.core.errors import Unusable
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.formats import interface, sqlite
from cacheapp.formats.interface import DecodedEntry, EntryBytes, EntryRef, Format, MovableEntry, Problem
from cacheapp.formats.rows import RowEditor
from cacheapp.formats.sqlite_writer import Row, Table
from cacheapp.providers import base
from cacheapp.providers.base import Choice

_LISTED = "prompt, llm, idx, response"
_FULL = Table("full_llm_cache", ("prompt", "llm", "idx", "response"), ("prompt", "llm"), _LISTED)
_MD5 = Table(
    "full_md5_llm_cache",
    ("id", "prompt_md5", "llm", "idx", "prompt", "response"),
    ("prompt_md5", "llm", "prompt"),
    _LISTED,
)
# The table of 2022, whose name many other programs use for tables of their own.
_FIRST = Table("llm_cache", ("prompt", "llm", "response"), ("prompt", "llm"), "prompt, llm, NULL, response")
_TABLES = {table.name: table for table in (_FULL, _MD5, _FIRST)}
_EXPECTED_CLASS = re.compile(
    r"(langchain\.schema\.output|langchain_core\.outputs\.(chat_)?generation)\.(Chat)?Generation(Chunk)?"
    r"|(langchain\.schema\.messages|langchain_core\.messages\.(ai|base|chat|function|human|system|tool))"
    r"\.(AI|Base|Chat|Function|Human|System|Tool)Message(Chunk)?"
).fullmatch
_RUN_ID = re.compile("lc_run--([0-9a-f]{8})-([0-9a-f]{4})-7").match
_QUOTED_PAIR = re.compile(r"""["']([\w-]{1,80})["'][,:] ["']([^"']{1,4000})["']""")
_OPTION = re.compile(r"\('(\w{1,40})', '([^']{1,200})'\)")
_MODEL_FIELDS = ("model_name", "model", "model_id", "repo_id", "model_path", "deployment_name", "engine")
_OPENS_AS_SERIALISED = re.compile(r'\s*\{\s*"(lc|id": \["langchain)"').match
_ROLES = {"human": "user", "ai": "assistant"}


def _recognise(path: str) -> bool:
    if not sqlite.is_database(path):
        return False
    with suppress(Unusable, OSError), closing(sqlite.Database(path)) as database:
        return database.has(_FULL.name) or database.has(_MD5.name) or database.columns(_FIRST.name) == {*_FIRST.columns}
    return "langchain" in os.path.basename(path)


class _Rows:
    def __init__(self, path: str) -> None:
        self.problems: dict[str, Problem] = {}
        self.unfinished = False
        self._path, self._name = path, os.path.basename(path)
        self._databases = sqlite.Databases(os.path.dirname(path))

    def change_stamp(self) -> int:
        return interface.stamp(sqlite.mark(self._path))

    def slots(self) -> Iterator[EntryRef]:
        return (EntryRef(*each[:3]) for each in self.movables())

    def movables(self) -> Iterator[MovableEntry]:
        for table in _TABLES.values():
            try:
                database = self._databases[self._name]
                if database.columns(table.name) >= {*table.columns} if table is _FIRST else database.has(table.name):
                    database.require_table(table.name, table.columns)
                    yield from (_slot(table.name, *found) for found in database.scan(table.name, table.listed))
            except Unusable as error:
                self.problems[self._name] = error.code, str(error)
                self.unfinished |= isinstance(error, sqlite.Changing)

    def load(self, slot: EntryRef) -> EntryBytes | None:
        table, _, rowid = slot.place.partition("#")
        stored = EntryBytes("langchain", slot.key, self._name, slot.stamp, 0, None, place=slot.place)
        try:
            row = self._databases[self._name].row(table, _TABLES[table].listed, int(rowid))
        except sqlite.Changing:
            return None
        except Unusable as error:
            return stored._replace(problem=(error.code, str(error)))
        if row is None:
            return None
        prompt, llm, _, response = (value if isinstance(value, bytes) else b"" for value in row)
        stamp, size = _slot(table, int(rowid), row).stamp, len(prompt) + len(llm) + len(response)
        return stored._replace(stamp=stamp, size=size, data=response, columns=(prompt, llm))

    def files(self) -> list[str]:
        return self._databases.with_side_files(self._name)

    def close(self) -> None:
        self._databases.close()


class _Editor(RowEditor):
    tables = tuple(_TABLES.values())

    def databases(self, root: str) -> list[str]:
        return [root]

    def locate(self, root: str, part: str) -> tuple[str, Table]:
        return root, _TABLES[part]

    def stamp(self, root: str, part: str, rowid: int, listed: Row | None) -> int:
        return _slot(part, rowid, listed).stamp


def _slot(table: str, rowid: int, row: tuple[Any, ...] | None) -> MovableEntry:
    """A row has no time, so only its content shows that it has changed."""
    place = f"{table}#{rowid}"
    parts = [value if isinstance(value, bytes) else str(value).encode() for value in row or [place]]
    key = hashlib.sha256(b"\0".join(parts[:3])).hexdigest()
    request = hashlib.sha256(b"\0".join(parts[:2])).hexdigest()
    return MovableEntry(key, interface.stamp(place, key, hashlib.sha256(parts[-1]).digest()), place, request)


def _decode(stored: EntryBytes) -> DecodedEntry:
    prompt, llm, response = (text.decode("utf-8", "replace") for text in (*stored.columns, stored.data or b""))
    problems, created = [], None
    try:
        generation = interface.parsed(response, _refuse_code)
        if "kwargs" not in generation.mapping:
            raise Unusable("It is JSON, but not a generation.", "wrong-shape")
    except Unusable as error:
        if error.code not in ("unreadable", "wrong-shape"):
            raise
        # Until mid-2023 a row held the reply's own text, and LangChain still reads it so.
        generation, reply = Node(None), Reply(response)
        if _OPENS_AS_SERIALISED(response):
            problems.append((error.code, f"{error} LangChain would give the row's own text as the reply."))
    else:
        reply = _reply(generation["kwargs"])
        if run := _RUN_ID(generation["kwargs"]["message"]["kwargs"]["id"].text):
            created = int(run[1] + run[2], 16) / 1000
    metadata = generation["kwargs"]["message"]["kwargs"]["response_metadata"]
    settings = [
        # The options are part JSON and part Python's repr. Both spell a pair of strings much alike.
        *({name: value} for name, value in _QUOTED_PAIR.findall(llm)),
        metadata["headers"].value,
        generation["kwargs"]["generation_info"]["headers"].value,
    ]
    reply = replace(reply, model=reply.model or _model(llm))
    entry = interface.entry_of(stored, reply, created=created, prompt=_messages(prompt))
    return DecodedEntry(entry, [prompt, llm, generation.value], settings, problems=problems)


def _model(llm: str) -> str | None:
    """The model that was asked for. The column has the model's JSON, if any, and then a repr of the options."""
    serialised, mark, options = llm.rpartition("}---")
    named: dict[str, Any] = {}
    with suppress(Unusable):
        named = interface.parsed(serialised + "}")["kwargs"].mapping if mark else {}
    named |= dict(_OPTION.findall(options))
    return next(filter(None, (Node(named.get(name)).text for name in _MODEL_FIELDS)), None)


def _refuse_code(found: dict[str, Any]) -> dict[str, Any]:
    """LangChain builds every object that has these marks, however deep it lies."""
    if found.get("lc") == 1 and found.get("id") is not None:
        path = ".".join(part.text for part in Node(found["id"])) or str(found["id"])
        if found.get("type") == "secret":
            raise Unusable(f"Loading it can put the environment variable {path:.200} into the reply.", "code")
        if found.get("type") == "constructor" and not _EXPECTED_CLASS(path):
            raise Unusable(f"Loading it would build {path:.200}, which is no part of a reply.", "code")
    return found


def _reply(generation: Node) -> Reply:
    message, info = generation["message"]["kwargs"], generation["generation_info"]
    metadata, usage, content = message["response_metadata"], message["usage_metadata"], message["content"]
    reasons = [place[name] for place in (info, metadata) for name in ("finish_reason", "stop_reason", "done_reason")]
    reasons += [metadata["incomplete_details"]["reason"], metadata["status"]]
    refused = message["additional_kwargs"]["refusal"] or any(block["type"].text == "refusal" for block in content)
    choice = Choice(
        # A chat model's caller gets the message, whatever the generation's own `text` says.
        text=_text(content) if message else generation["text"].text,
        finish=base.FILTERED if refused else providers.finish_reason(next(filter(None, reasons), Node(None))),
        tool_calls=[
            base.tool_call(call["name"], call["args"])
            for call in (*message["tool_calls"], *message["invalid_tool_calls"])
        ],
        reasoning="".join((block["reasoning"] or block["thinking"]).text for block in content),
    )
    counts = base.reported(
        usage["input_tokens"].count,
        usage["output_tokens"].count,
        usage["output_token_details"]["reasoning"].count,
        usage["input_token_details"]["cache_read"].count,
    )
    return base.reply(metadata, [choice], counts, model="model_name" if metadata["model_name"] else "model")


def _text(content: Node) -> str:
    return content.text or "".join(block.text or block["text"].text for block in content)


def _messages(prompt: str) -> Any:
    """A chat model's prompt is a list of serialised messages. Any other is the text itself."""
    with suppress(Unusable):
        messages = [message["kwargs"] for message in interface.parsed(prompt)] if prompt.startswith("[{") else []
        if messages and all(messages):
            return [
                {"role": _ROLES.get(each["type"].text, each["type"].text), "content": each["content"].value}
                | {name: each[name].value for name in ("tool_calls", "tool_call_id") if each[name]}
                for each in messages
            ]
    return prompt


FORMAT = Format(
    "langchain", "LangChain", _recognise, _Rows, _decode, lambda: [".langchain.db"], editor=_Editor(), is_one_file=True
)
