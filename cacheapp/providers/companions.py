"""What goes with a model call: uploads, jobs and their results, conversations, lists of models, redirects."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from cacheapp.core import jsontext, wording
from cacheapp.core.errors import BadInput
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import BILLED_COUNTS, NO_USAGE, Entry, Raw, Reply, reply_as_text
from cacheapp.providers import base, hosted, interactions, responses, streams
from cacheapp.providers.base import Api, Role, Route

# Gemini puts a prefix before each of these.
_RUNNING = ("validating", "queued", "pending", "in_progress", "running", "processing", "finalizing", "requested")
_FAILED = ("failed", "cancelled", "cancelling", "canceling", "expired", "exceeded")
_MAX_RESULTS = 200_000
_CHANGES_BY_ITSELF = re.compile(rb'"(?:created|created_at)": ?\d+|modelperm-\w+')


def state_of(body: Node) -> str:
    thing = body["file"] if body["file"].mapping else body
    return (thing["status"] or thing["processing_status"] or thing["metadata"]["state"] or thing["state"]).text.lower()


def is_running(body: Node) -> bool:
    return state_of(body).endswith(_RUNNING)


def has_failed(body: Node) -> bool:
    """A batch may end well though every request failed. One that has replies is kept, unless someone cancelled it."""
    counts = body["request_counts"]
    failed = counts["expired"] or counts["errored"] or counts["failed"] or body["failed_requests"]
    answered = counts["succeeded"] or counts["completed"] or body["succeeded_requests"]
    has_no_reply = failed and not (answered or is_running(body))
    return state_of(body).endswith(_FAILED) or bool(counts["canceled"] or has_no_reply)


def link_to_upload(raw: Raw) -> str | None:
    """The signed URL in the answer to `GET files/ID/url`, through which anyone can read the file for a while."""
    with suppress(BadInput):
        if raw.api == STATE.name and (body := Node(jsontext.parse(raw.content))).mapping.keys() == {"url"}:
            return body["url"].text or None
    return None


def says_the_same(one: bytes, other: bytes) -> bool:
    """vLLM dates its list of models anew for each request."""
    return _CHANGES_BY_ITSELF.sub(b"", one) == _CHANGES_BY_ITSELF.sub(b"", other)


def _read_object(body: Node) -> Reply:
    """A file, a conversation or a job. Gemini's batches and Mistral's may hold their results."""
    thing = body["file"] if body["file"].mapping else body
    name = (thing["id"] or thing["name"]).text
    inline = (body["metadata"]["output"] or body["response"])["inlinedResponses"]["inlinedResponses"] or body["outputs"]
    if inline:
        return replace(_read_rows(list(inline)), response_id=name or None)
    facts = thing["object"].text or thing["type"].text, name, thing["filename"].text, state_of(body)
    return Reply(" ".join(filter(None, facts)) or "No content.", response_id=name or None)


def _read_results(media_type: str, data: bytes) -> Reply:
    """The replies of a batch, one on each line. Any other file is described."""
    stream = streams.split("application/jsonl", data) if data.lstrip().startswith(b"{") else None
    if stream and stream.events and not stream.cut_off and all(map(_is_result, stream.events)):
        return _read_rows(stream.events)
    return base.media_reply(media_type, data)


def _is_result(row: Node) -> bool:
    return not row.mapping.keys().isdisjoint(("response", "result", "error"))


def _read_rows(rows: list[Node]) -> Reply:
    if len(rows) > _MAX_RESULTS:
        raise BadInput(f"past the limit of {_MAX_RESULTS:,} results", "too-large")
    texts, replies = [], []
    for number, row in enumerate(rows, 1):
        body = row["response"]["body"] or row["result"]["message"] or row["response"]
        streams.check_items([body])
        replies.append(reply := hosted.read(body) if body and not base.is_error(body) else Reply(ok=False))
        said = reply_as_text(Entry("", reply, as_seen=bool(body)))
        problem = row["error"] or body["error"] or row["result"]["error"]
        label = (row["custom_id"] or row["key"] or row["metadata"]["key"]).text or number
        texts.append(f"[{label}]\n{said}" + (f"\n{Node(jsontext.dump(problem.value)).text}" if problem else ""))
    sums: Any = {
        name: base.total(*(Node(getattr(reply.usage, name)) for reply in replies))
        for name in ("input", "output", "reasoning", "cached_input", *BILLED_COUNTS)
    }
    model = next((reply.model for reply in replies if reply.model), None)
    return Reply("\n\n".join(texts), model, base.STOP, base.reported(**sums, tier="batch") if replies else NO_USAGE)


def _read_models(body: Node) -> Reply:
    """A program's own app may list models of cars, which is not `ok`."""
    items = [*body["data"], *body["models"]] or [body]
    telling = (
        "owned_by",
        "digest",
        "modelfile",
        "model_path",
        "supportedGenerationMethods",
        "inferenceProviderMapping",
    )
    is_list = body["object"].text == "list" or any(
        "model" in (item["object"].text, item["type"].text) or not item.mapping.keys().isdisjoint(telling)
        for item in items
    )
    names = [name for item in items if (name := (item["id"] or item["name"]).text)]
    return Reply("\n".join([wording.counted(len(names), "model"), *names]), ok=is_list)


OBJECT = Api(name="object", path="", read=_read_object, expects_json=base.never)
STATE = replace(OBJECT, name="job-state", is_unfinished=lambda body: is_running(body) or has_failed(body))
RESULTS = replace(OBJECT, name="job-results", read_whole=_read_results)
MODELS = replace(OBJECT, name="models", read=_read_models)
REDIRECT = replace(OBJECT, name="redirect", read_whole=lambda kind, data: Reply(data.decode(errors="replace")))
APIS = (OBJECT, STATE, RESULTS, MODELS, REDIRECT)

_ID = r"[\w.-]+"
_FILES = r"(?:v\d\w*|openai)/files"
_BATCHES = "(?:batches|batch/jobs|v1/videos)"
_ITEMS = rf"conversations/(?P<conversation>{_ID})/items"
_SERVER_FACTS = r"api/(?:tags|version)|props|tokenizer_info|get_model_info|api/models/[\w.-]+/[\w.-]+"
_ROUTES = (
    ("POST", rf"{_FILES}|v1/conversations|v1\w*/cachedContents|{_ITEMS}", OBJECT, Role.CREATE),
    ("POST", rf"{_BATCHES}|models/{_ID}:(?:batchGenerateContent|asyncBatchEmbedContent)", OBJECT, Role.JOB),
    ("GET", rf"{_BATCHES}/{_ID}", STATE, Role.RESULT),
    ("GET", rf"(?:files|videos)/{_ID}(?:/content|:download)|batches/{_ID}/results", RESULTS, Role.RESULT),
    ("GET", rf"responses/{_ID}", responses.RESPONSES, Role.RESULT),
    ("GET", rf"interactions/{_ID}", interactions.INTERACTIONS, Role.RESULT),
    ("GET", rf"{_FILES}/{_ID}(?:/url)?|cachedContents/{_ID}|{_ITEMS}", STATE, Role.ABOUT),
    (
        "DELETE",
        rf"(?:{_FILES}|cachedContents|conversations|batches|responses|interactions|{_ITEMS})/{_ID}",
        OBJECT,
        Role.ABOUT,
    ),
    ("GET", rf"(?:v\d\w*|openai)/models(?:/[\w.:/-]+)?|(?<=^/)models|{_SERVER_FACTS}", MODELS, Role.LIST),
    ("POST", "api/show", MODELS, Role.LIST),
)


@cache
def _endings() -> list[tuple[str, Callable[[str], re.Match[str] | None], Api, Role]]:
    return [(method, re.compile(rf"/(?:{path})/?\Z").search, api, role) for method, path, api, role in _ROUTES]


def route(method: str, path: str) -> Route | None:
    for wanted, ending, api, role in _endings():
        if method == wanted and (match := ending(path)):
            return Route.of(api, match, role)
    return None


def paths() -> Iterator[tuple[str, str]]:
    """Each method with the pattern for the end of its path."""
    return ((method, path) for method, path, _, _ in _ROUTES)


def state_path(path: str, job: str) -> str:
    """Where the state of a job is asked for, given the path that started it."""
    return f"{path.rpartition('/models/')[0]}/{job}" if job.startswith("batches/") else f"{path.rstrip('/')}/{job}"


def result_id(path: str) -> str | None:
    """The id of the job or the file whose results a path fetches. None for any other path."""
    found = route("GET", path)
    is_result = found and found.role is Role.RESULT
    return bare_id(re.sub(r"(?:/content|/results|:download)?/?\Z", "", path)) if is_result else None


def bare_id(name: str | None) -> str:
    """Gemini's names are paths, such as `files/abc`."""
    return (name or "").rpartition("/")[2]


def is_for_a_model(fields: dict[str, Any]) -> bool:
    """Whether the body of an upload or a job shows that it goes to a provider."""
    first = base.first(Node(fields)["requests"])
    return {"purpose", "file"} <= fields.keys() or "input_file_id" in fields or bool(first["params"]["model"])


def holds_replies(reply: Reply) -> bool:
    """Whether a model wrote it, so that it counts as a call."""
    return not (reply.raw and any(reply.raw.api == api.name for api in APIS)) or reply.finish_reason == base.STOP
