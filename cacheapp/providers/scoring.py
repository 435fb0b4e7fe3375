"""The APIs that score or measure a text: reranking, moderation and token counts."""

from cacheapp.core import wording
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply, Usage
from cacheapp.providers import base
from cacheapp.providers.base import Api

_SCORES = ("relevance_score", "relevanceScore", "score", "logit")


def read_ranking(body: Node) -> Reply:
    lists = (body["results"], body["data"], body["records"], body["rankings"], body)
    results = next((each for each in lists if isinstance(each.value, list)), None)
    if results is None:
        return base.result(body, None)
    lines = [f"document {item['id'].text or item['index'].count}: {score(item)}" for item in results]
    is_scored = all(score(item) is not None for item in results)
    return base.result(body, ("\n".join(lines) or "no documents") if is_scored else None, _usage(body))


def score(item: Node) -> float | None:
    return next((item[name].value for name in _SCORES if type(item[name].value) in (int, float)), None)


def _read_moderation(body: Node) -> Reply:
    if action := body["action"].text:
        # Bedrock's guardrails give one verdict, and the text to show in place of the input.
        return base.result(body, "\n".join([action, *(output["text"].text for output in body["outputs"])]))
    return base.result(body, "\n".join(map(_verdict, body["results"])) or None, _usage(body))


def _verdict(result: Node) -> str:
    found = ", ".join(Node(name).text for name, value in result["categories"].mapping.items() if value)
    return f"flagged: {found}" if found else "flagged" if result["flagged"] else "not flagged"


def _usage(body: Node) -> Usage:
    usage = body["usage"]
    return base.reported(
        (usage["prompt_tokens"] or usage["total_tokens"] or body["meta"]["tokens"]["input_tokens"]).count, None
    )


def _error(status: int, code: str, message: str) -> object:
    """Has the message both where OpenAI's SDK looks and where those of AWS and Cohere do."""
    return {**base.plain_error(status, code, message), "error": {"message": message, "code": code}}


RERANK = Api(
    name="rerank",
    path=r"rerank|v1/reranking|rankingConfigs/[\w-]+:rank",
    shapes=("query documents", "query texts", "query passages", "query records", "queries sources"),
    read=read_ranking,
    expects_json=base.never,
    volatile_parameters=base.SIGNING_PARAMETERS,
    error=_error,
)
MODERATION = Api(
    name="moderation",
    path=r"(?:chat/)?moderations|guardrail/(?:arn:[\w:-]+/)?\w+/version/\w+/apply",
    shapes=("input", "source content"),
    read=_read_moderation,
    expects_json=base.never,
    volatile_parameters=base.SIGNING_PARAMETERS,
    error=_error,
)


def read_count(body: Node) -> Reply:
    count = base.total(body["input_tokens"], body["inputTokens"], body["totalTokens"])
    lists = [body["tokens"], body["token_ids"], *(item["tokenIds"] for item in body["tokensInfo"])]
    if count is None and (lengths := [len(each.value) for each in lists if isinstance(each.value, list)]):
        count = sum(lengths)
    return base.result(body, None if count is None else wording.counted(count, "token"))


COUNT = Api(
    name="tokens", path="responses/input_tokens|v1/tokenize|v1/tokenize-text", read=read_count, expects_json=base.never
)
