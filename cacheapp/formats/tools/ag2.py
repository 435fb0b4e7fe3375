"""AG2: a diskcache for each seed. A key is the pickled request, and a value the pickled reply."""

from collections.abc import Iterator

from cacheapp import providers
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.formats import diskcache, interface
from cacheapp.formats.interface import DecodedEntry, EntryBytes, Format
from cacheapp.formats.pickles import Expected, recipes
from cacheapp.formats.pickles.classes import PRIVATE
from cacheapp.providers import base
from cacheapp.providers.base import Choice
from cacheapp.system import files

# What AutoGen 0.1 stores, and replays, for a call that timed out.
_TIMED_OUT = "-1"
_MODELS = "autogen.llm_clients.models"
EXPECTED = Expected(
    packages=("openai.types", "autogen.oai.oai_models", _MODELS),
    enums=frozenset({f"{_MODELS}.content_blocks.ContentType", f"{_MODELS}.unified_message.UserRoleEnum"}),
    recipes=recipes.OPENAI_OBJECT,
)


def _recognise(path: str) -> bool:
    keys = diskcache.first_keys(path)
    if not keys:
        return keys is not None and diskcache.empty_is_ag2s(path)
    # Older releases key by the request as JSON text.
    return any(pickled or key.startswith(b"{") for key, pickled in keys)


def _decode(stored: EntryBytes) -> DecodedEntry:
    key, value = diskcache.read(stored, EXPECTED)
    request, body = Node(key.value), Node(value.value)
    if request.text.startswith("{"):
        request = interface.parsed(request.text)
    if body.value == _TIMED_OUT:
        reply = Reply(finish_reason=base.ERROR)
    else:
        reply = _unified(body) if body["messages"] else interface.provider_reply(body)
    prompt = (request["messages"] or request["input"] or request["prompt"]).value
    options = {name: item for name, item in request.mapping.items() if item is not prompt}
    return DecodedEntry(
        interface.entry_of(stored, reply, prompt=prompt),
        contents=[key.texts, value.texts],
        settings=[options, body[PRIVATE].value],
        classes=key.classes | value.classes,
    )


def _unified(body: Node) -> Reply:
    """The provider-neutral response of AG2's newer clients."""
    finish = providers.finish_reason(body["finish_reason"] or body["status"])
    choices = [
        Choice(
            text="".join(block["text"].text for block in message["content"]),
            finish=finish,
            tool_calls=[
                base.tool_call(block["name"], block["arguments"])
                for block in message["content"]
                if block["type"].text == "tool_call"
            ],
            reasoning="".join(block["reasoning"].text for block in message["content"]),
        )
        for message in body["messages"]
    ]
    usage = base.reported(body["usage"]["prompt_tokens"].count, body["usage"]["completion_tokens"].count)
    return base.reply(body, choices, usage)


def _usual_places() -> Iterator[str]:
    return (child.path for child in files.children(".cache") if child.name.isdigit())


FORMAT = Format(
    "ag2",
    "AG2",
    recognise=_recognise,
    open=lambda root: diskcache.DiskCache("ag2", root),
    decode=_decode,
    usual_places=_usual_places,
    editor=diskcache.DiskcacheEditor(),
)
