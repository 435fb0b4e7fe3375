"""How often `cacheapp verify` raises a false alarm, and how often it catches another model's replies.

    python scripts/verify.py LLAMA_SERVER FOLDER      # FOLDER holds what scripts/models.py wrote

Each model answers every prompt several times at each temperature. These pools are kept in FOLDER. A trial
draws a cache and its new replies from the pools, and tests them as `verify` does. Last, the command
itself checks one honest and one forged cache against the running model.
"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from models import SIZES, served

TEMPERATURES = (0, 0.8)
PASSES, MAX_TOKENS, TRIALS = 5, 40, 100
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
    for number in range(PASSES):
        kept = folder / f"replies-{size}-{temperature}-{number}.json"
        if not kept.exists():
            with served(program, folder / f"{size}.gguf") as url:
                kept.write_text(json.dumps(one_pass(url, temperature)))
        passes.append(json.loads(kept.read_text()))
    return {prompt: [each[prompt] for each in passes] for prompt in PROMPTS}


if __name__ == "__main__":
    program, folder = sys.argv[1], Path(sys.argv[2])
    pools = {(size, each): pool(program, folder, size, each) for size in SIZES for each in TEMPERATURES}
