"""Token counts. The count is the reply's text and not its usage, since counting is free."""

from cacheapp.core import wording
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply
from cacheapp.providers import base
from cacheapp.providers.base import Api


def read(body: Node) -> Reply:
    count = base.total(body["input_tokens"], body["inputTokens"], body["totalTokens"])
    lists = [body["tokens"], body["token_ids"], *(item["tokenIds"] for item in body["tokensInfo"])]
    if count is None and (lengths := [len(each.value) for each in lists if isinstance(each.value, list)]):
        count = sum(lengths)
    return base.result(body, None if count is None else wording.counted(count, "token"))


COUNT = Api(
    name="tokens", path="responses/input_tokens|v1/tokenize|v1/tokenize-text", read=read, expects_json=base.never
)
