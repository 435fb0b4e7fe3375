"""The demo's three runs, made by the real client against a made-up model: an eval, a rerun, and one that misses."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import httpx

from cacheapp.client.cache import Cache
from cacheapp.client.transports import CacheTransport
from cacheapp.formats import harnessr, layout
from cacheapp.runs.log.on_medium import FileRunLog
from cacheapp.runs.record import HIT, RunRecord
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.disk import Disk

_URL = "https://api.openai.com/v1/chat/completions"
_EPOCHS = 3
_SOLVER = "You solve word problems. Work step by step, use the calculator for any product, and end with `Answer: N`."
_GRADER = "You grade answers to word problems. Reply with JSON: `correct`, true or false, and a short `reason`."
_CALCULATOR = {"name": "calculator", "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}}}
_THINGS = ("crates of 24 bottles", "trays of 12 seedlings", "boxes of 36 tiles", "packs of 15 stamps")
_OPENINGS = ("Multiplying gives", "The calculator shows", "Taken together, that is", "In all there are")
# Each run's name, how many minutes ago it began, and what its grader's prompt gains.
_RUNS = (("eval", 190, ""), ("eval, rerun", 75, ""), ("eval, next day", 4, " Today is Monday."))


def make(root: str) -> None:
    random = Random(7)
    with Cache(root) as cache:
        transport = CacheTransport(cache, httpx.MockTransport(lambda request: _model(request, random)))
        with httpx.Client(transport=transport) as client:
            for name, _, addition in _RUNS:
                with cache.run(name):
                    _evaluate(client, _GRADER + addition)
    _backdate(root, random)


def _evaluate(client: httpx.Client, grader: str) -> None:
    def ask(messages: list[dict[str, object]], **more: object) -> dict[str, object]:
        answer = client.post(_URL, json={"model": "gpt-4.1", "messages": messages, **more})
        return dict(answer.json()["choices"][0]["message"])

    for question in _questions():
        for _ in range(_EPOCHS):
            turns: list[dict[str, object]] = [
                {"role": "system", "content": _SOLVER},
                {"role": "user", "content": question},
            ]
            options = {"temperature": 0.7, "tools": [{"type": "function", "function": _CALCULATOR}]}
            turns += [
                ask(turns, **options),
                {"role": "tool", "tool_call_id": "call_1", "content": str(_total(question))},
            ]
            graded = f"{question}\n\nThe answer to grade:\n{ask(turns, **options)['content']}"
            ask([{"role": "system", "content": grader}, {"role": "user", "content": graded}], temperature=0)


def _questions() -> Iterator[str]:
    for number in range(16):
        yield f"A depot receives {13 + 7 * number} {_THINGS[number % 4]}. How many is that in all?"


def _total(question: str) -> int:
    first, second = [int(word) for word in question.split() if word.isdigit()][:2]
    return first * second


def _model(request: httpx.Request, random: Random) -> httpx.Response:
    turns = json.loads(request.content)["messages"]
    question, total = turns[1]["content"], _total(turns[1]["content"])
    message: dict[str, object] = {"role": "assistant", "content": None}
    if turns[0]["content"].startswith(_GRADER):
        correct = question.endswith(f"Answer: {total}")
        reason = random.choice(("The product is", "The total comes to", "It should be")) + f" {total}."
        message["content"] = json.dumps({"correct": correct, "reason": reason})
    elif len(turns) == 2:
        arguments = json.dumps({"expression": " * ".join(word for word in question.split() if word.isdigit())})
        call = {"id": "call_1", "type": "function", "function": {"name": "calculator", "arguments": arguments}}
        message["tool_calls"] = [call]
    else:
        said = total + random.choice((0, 0, 0, 0, 0, 10))
        message["content"] = f"{random.choice(_OPENINGS)} {said}.\n\nAnswer: {said}"
    choice = {"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}
    usage = {"prompt_tokens": len(request.content) // 4, "completion_tokens": len(json.dumps(message)) // 3}
    return httpx.Response(200, json={"model": "gpt-4.1", "choices": [choice], "usage": usage})


def _backdate(root: str, random: Random) -> None:
    """Give the runs and their entries the times that a real model would have."""
    disk, store = Disk(root), DirectoryStore(root)
    log = FileRunLog(disk)
    for header, (_, minutes, _) in zip(reversed(log.headers()), _RUNS, strict=True):
        started = time.time() - 60 * minutes
        clock, calls = started + 0.8, []
        for call in log.read(header).calls:
            seconds = 0.002 if call.outcome == HIT else round(random.lognormvariate(0, 0.4), 3)
            calls.append(replace(call, time=clock, seconds=seconds))
            clock += seconds + 0.004
            if call.outcome != HIT and (entry := store.find(call.key)) and entry.request:
                dated = replace(
                    entry, created=calls[-1].time + seconds, request=replace(entry.request, seconds=seconds)
                )
                with disk.staged(layout.relative_path(call.key), [harnessr.encode(dated)], sync=False) as staged:
                    staged.replace()
        command = ["python", "word_problems.py", "--epochs", str(_EPOCHS)]
        dated_header = replace(header, started=started, ended=clock, updated=clock, command=command, source="command")
        # Not the user's own name, commit or client.
        dated_header = replace(dated_header, user="demo", commit=None, tree_changed=None)
        log.finish(RunRecord.of(dated_header, calls))
