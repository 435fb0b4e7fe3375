"""What `cacheapp run` adds to a program, how many calls it holds, and a replay beside vcrpy's."""

import compileall
import os
import statistics
import subprocess
import sys
import threading

from benchmarks.generate import entry
from benchmarks.measure import CACHEAPP, Figure, median_seconds, seconds
from cacheapp.system.supervise import allow_open_files
from tests.support import replies
from tests.support.programs import eventually
from tests.support.provider import Provider
from tests.support.samples import ROOT

CALLS = 1_000
# An eval with OpenAI's SDK. Given a cassette, it runs under vcrpy, matching on the body as a cache must.
EVAL = f"""
import contextlib, sys, time
import openai
recorder = contextlib.nullcontext()
if sys.argv[2:]:
    import vcr
    recorder = vcr.use_cassette(sys.argv[2], match_on=["method", "uri", "body"], record_mode=sys.argv[3])
with recorder:
    chat = openai.OpenAI(base_url=sys.argv[1], api_key="stand-in").chat.completions
    for number in range({CALLS}):
        turns = [dict(role="system", content="Be exact. " * 100), dict(role="user", content=f"Summarise {{number}}.")]
        start = time.perf_counter()
        chat.create(model="gpt-4o-mini", messages=turns)
        print(time.perf_counter() - start)
"""
AT_ONCE = f"""
import asyncio, sys, aiohttp
async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        async def ask():
            answer = await session.post(sys.argv[1], json={{"model": "m"}})
            return (await answer.json())["choices"][0]["message"]["content"]
        print(len(set(await asyncio.gather(*(ask() for _ in range({CALLS}))))))
asyncio.run(main())
"""


def measure(bench):
    def output(*command):
        options = {"cwd": bench.scratch, "env": os.environ | {"CACHEAPP_HOME": str(bench.scratch / "home-run")}}
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout

    def call_milliseconds(*command):
        return 1000 * statistics.median(map(float, output(*command).split()))

    def script_replies():
        for number in range(CALLS):
            provider.will_send(replies.chat(entry(number).reply.text))

    allow_open_files()
    # As pip does for a package that it installs.
    compileall.compile_dir(ROOT / "cacheapp", quiet=1)
    provider, run, nothing = Provider(), [*CACHEAPP, "run"], [sys.executable, "-c", "pass"]
    program = [sys.executable, "-c", EVAL, f"{provider.url}/v1"]
    try:
        for command in ([*run, *program], [*program, "cassette.yaml", "once"]):
            script_replies()
            output(*command)
        added = median_seconds(lambda: output(*run, *nothing), 7) - median_seconds(lambda: output(*nothing), 7)
        yield Figure("`run`, added to start and end", 1000 * added, "ms", at_most=500)

        script_replies()
        direct, hit = call_milliseconds(*program), call_milliseconds(*run, *program)
        yield Figure(
            "`run`, added to a hit, over a server that answers at once", 1000 * (hit - direct), "µs", at_most=2000
        )

        ours = median_seconds(lambda: output(*run, "--offline", *program), 3)
        theirs = seconds(lambda: output(*program, "cassette.yaml", "none"))
        yield Figure("Replay of 1,000 calls, start included", CALLS / ours, "/s", CALLS / theirs, "vcrpy", at_least=10)

        provider.reset()
        provider.gate = threading.Event()
        threading.Thread(
            target=lambda: eventually(lambda: len(provider.calls) == CALLS) and provider.gate.set()
        ).start()
        answered = int(output(*run, sys.executable, "-c", AT_ONCE, f"{provider.url}/v1/chat/completions"))
        yield Figure("`run`, calls in flight at once", answered * provider.gate.is_set(), "calls", at_least=CALLS)
    finally:
        provider.stop()
