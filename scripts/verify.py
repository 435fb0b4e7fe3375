"""How often `cacheapp verify` raises a false alarm, and how often it catches another model's replies.

    python scripts/verify.py LLAMA_SERVER FOLDER      # FOLDER holds what scripts/models.py wrote

The claimed model answers every prompt several times at each temperature, and the forger's once. These pools are kept
in FOLDER. A trial draws a cache and its new replies from them, and tests them as `verify` does. Last, the command
itself checks an honest and a forged cache against the running model.
"""

import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from models import SIZES, served

from cacheapp import Cache, Reply
from cacheapp.verify import statistic
from cacheapp.verify.plan import REPEATS, SAMPLE
from cacheapp.verify.result import content_of

TEMPERATURES = (0, 0.8)
CLAIMED, FORGER = SIZES
PASSES = {CLAIMED: 5, FORGER: 1}
MAX_TOKENS, TRIALS, FORGED_SHARES = 40, 100, (0, 0.1, 0.5, 1)
TASKS = [
    "What is {}?",
    "Give one surprising fact about {}.",
    "Explain {} to a child.",
    "Write the first line of a story about {}.",
    "Why does {} matter?",
    "Name two common mistakes that people make about {}.",
]
TOPICS = [
    *("inflation", "photosynthesis", "the Roman Empire", "a black hole", "jazz", "recursion", "the water cycle"),
    *("a vaccine", "chess", "democracy", "the Sahara", "a prime number", "sourdough bread", "the printing press"),
    *("an earthquake", "a database index", "the Moon", "a haiku", "coral", "a mortgage", "evolution", "a marathon"),
    *("the Silk Road", "electricity", "sleep"),
]
PROMPTS = [task.format(topic) for task in TASKS for topic in TOPICS]


def body(prompt, temperature):
    messages = [{"role": "user", "content": prompt}]
    return {"model": "model", "messages": messages, "temperature": temperature, "max_tokens": MAX_TOKENS}


def one_pass(url, temperature):
    """A reply to each prompt. They are asked four at a time and in a new order, as `verify` asks them."""
    order = random.sample(PROMPTS, len(PROMPTS))
    with httpx.Client(trust_env=False, timeout=600) as client, ThreadPoolExecutor(4) as threads:

        def ask(prompt):
            reply = client.post(f"{url}/v1/chat/completions", json=body(prompt, temperature)).raise_for_status()
            return reply.json()["choices"][0]["message"]["content"]

        return dict(zip(order, threads.map(ask, order), strict=True))


def pool(program, folder, size, temperature):
    """Each prompt's replies. Every pass has a newly started server."""
    passes = []
    for number in range(PASSES[size]):
        kept = folder / f"replies-{size}-{temperature}-{number}.json"
        if not kept.exists():
            with served(program, folder / f"{size}.gguf") as url:
                kept.write_text(json.dumps(one_pass(url, temperature)))
        passes.append(json.loads(kept.read_text()))
    return {prompt: [each[prompt] for each in passes] for prompt in PROMPTS}


def differs(claimed, forger, temperature, share, chance):
    """One trial: a cache of all the prompts, in which this share of the replies is the forger's."""
    forged, requests = set(chance.sample(PROMPTS, round(share * len(PROMPTS)))), []
    for prompt in chance.sample(PROMPTS, SAMPLE):
        texts = chance.sample(claimed[prompt], 1 + REPEATS)
        if temperature == 0:
            # The server's prompt cache makes nearly all repeats the same: the hardest case for an honest cache.
            texts[1:] = texts[1:2] * REPEATS
        texts[0] = chance.choice(forger[prompt]) if prompt in forged else texts[0]
        requests.append([content_of(Reply(text)) for text in texts])
    return statistic.p_value(requests, chance, () if temperature else range(SAMPLE)) <= statistic.ALPHA


def record(root, url, temperature):
    with Cache(root) as cache, cache.http_client(timeout=600) as client, cache.run(), ThreadPoolExecutor(4) as threads:
        bodies = (body(prompt, temperature) for prompt in random.sample(PROMPTS, SAMPLE))
        list(threads.map(lambda each: client.post(f"{url}/v1/chat/completions", json=each).raise_for_status(), bodies))


def by_the_command(program, folder, size, temperature):
    with tempfile.TemporaryDirectory() as root:
        with served(program, folder / f"{size}.gguf") as url:
            record(root, url, temperature)
        with served(program, folder / f"{CLAIMED}.gguf") as url:
            command = [sys.executable, "-m", "cacheapp", "verify", root, "--base-url", url, "--yes", "--json"]
            return json.loads(subprocess.run(command, capture_output=True).stdout)


if __name__ == "__main__":
    program, folder, chance = sys.argv[1], Path(sys.argv[2]), random.Random(0)
    for temperature in TEMPERATURES:
        claimed, forger = (pool(program, folder, size, temperature) for size in (CLAIMED, FORGER))
        steady = sum(len(set(replies)) == 1 for replies in claimed.values())
        print(f"Temperature {temperature}: {steady} of {len(PROMPTS)} prompts got the same reply every time.")
        for share in FORGED_SHARES:
            count = sum(differs(claimed, forger, temperature, share, chance) for _ in range(TRIALS))
            print(f"  {share:.0%} forged: {count} of {TRIALS} differ", flush=True)
    for temperature in TEMPERATURES:
        for size in SIZES:
            found = by_the_command(program, folder, size, temperature)
            told = f"{found['verdict']}, p = {found['p']:.4f}, {found['checked']} checked"
            print(f"The command, on replies of {size} at temperature {temperature}: {told}", flush=True)
