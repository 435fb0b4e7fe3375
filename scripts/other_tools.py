"""Checks removal and Undo against the real tools, with a stand-in for the model on loopback.

Each tool asks three questions, and so fills its cache. Then, for a short reply and for one so long that diskcache
keeps it in a file, cacheapp removes the entry, the tool must miss on that question alone, and after `restore` it must
hit on all three. Last come `clear`, its Undo, and a purge.

Give each tool the Python of an environment that has it, and give promptfoo its program:

    python scripts/other_tools.py dspy=venvs/dspy/bin/python promptfoo=node_modules/.bin/promptfoo

    dspy        dspy==3.5.1, or dspy==3.2.1 for the older pickles
    litellm     litellm==1.100.5 diskcache (1.114 has no disk cache)
    ag2         ag2[openai]==0.14.0 diskcache (1.2 has no disk cache)
    langchain   langchain-community==0.4.2 langchain-openai
    inspect     inspect-ai==0.3.298 openai
                or, for the older pickles, inspect-ai==0.3.250 "openai<3" "agent-client-protocol<0.11"
    promptfoo   promptfoo@0.126.0, from npm

A tool may be named more than once. The exit status is 1 if any check fails.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

QUESTIONS = ("alpha-question", "beta-question", "long-question")


class Tool(NamedTuple):
    package: str
    cache: str
    """Where its cache is, below the working directory."""
    program: str = ""
    """Asks each question in `sys.argv[1:]` of the model at `URL`, and prints the replies."""


TOOLS = {
    "dspy": Tool(
        "dspy",
        "dspy",
        """
import dspy
prefix = "openai-chat:" if tuple(map(int, dspy.__version__.split(".")[:2])) >= (3, 5) else "openai/"
model = dspy.LM(prefix + "gpt-4o-mini", api_base=URL, api_key="none", num_retries=0)
for question in sys.argv[1:]:
    print(model(question))
""",
    ),
    "litellm": Tool(
        "litellm",
        ".litellm_cache",
        """
import litellm
litellm.cache = litellm.Cache(type="disk")
for question in sys.argv[1:]:
    messages = [{"role": "user", "content": question}]
    print(litellm.completion("openai/gpt-4o-mini", messages, api_base=URL, num_retries=0).choices[0].message.content)
""",
    ),
    "ag2": Tool(
        "ag2",
        ".cache/41",
        """
import autogen
client = autogen.OpenAIWrapper(config_list=[{"model": "gpt-4o-mini", "base_url": URL, "api_key": "none"}])
for question in sys.argv[1:]:
    print(client.create(messages=[{"role": "user", "content": question}], cache_seed=41).choices[0].message.content)
""",
    ),
    "langchain": Tool(
        "langchain-community",
        ".langchain.db",
        """
from langchain_community.cache import SQLiteCache
from langchain_openai import ChatOpenAI
model = ChatOpenAI(model="gpt-4o-mini", base_url=URL, n=2, cache=SQLiteCache(), use_responses_api=False)
for question in sys.argv[1:]:
    print(model.invoke(question).content)
""",
    ),
    "inspect": Tool(
        "inspect-ai",
        "inspect",
        """
import asyncio
from inspect_ai.model import get_model
async def main():
    model = get_model("openai/gpt-4o-mini", base_url=URL, responses_api=False)
    for question in sys.argv[1:]:
        print((await model.generate(question, cache=True)).completion)
asyncio.run(main())
""",
    ),
    "promptfoo": Tool("promptfoo", "promptfoo/cache.json"),
}


class Failed(Exception):
    pass


class Model(ThreadingHTTPServer):
    """Answers a chat completion, and notes the question."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.asked: list[str] = []


class Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"])).decode()
        question = next(each for each in QUESTIONS if each in request)
        self.server.asked.append(question)
        text = f"Reply to {question}." + " And so on." * 4000 * question.startswith("long")
        choices = [
            {"index": index, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            for index in range(json.loads(request).get("n") or 1)
        ]
        usage = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
        reply = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
        body = json.dumps({**reply, "choices": choices, "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Print nothing."""


class Trial:
    def __init__(self, name: str, program: str, folder: Path, model: Model) -> None:
        self._program, self._folder, self._model = os.path.abspath(program), folder, model
        self._tool = TOOLS[name]
        self._cache = str(folder / self._tool.cache)
        places = {"DSPY_CACHEDIR": "dspy", "INSPECT_CACHE_DIR": "inspect", "PROMPTFOO_CACHE_PATH": "promptfoo"}
        places |= dict.fromkeys(("HOME", "USERPROFILE", "CACHEAPP_HOME", "PROMPTFOO_CONFIG_DIR"), "home")
        self._env = {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH", "SYSTEMROOT") if name in os.environ},
            **{name: str(folder / place) for name, place in places.items()},
            **dict.fromkeys(("PROMPTFOO_DISABLE_TELEMETRY", "PROMPTFOO_DISABLE_UPDATE"), "1"),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "OPENAI_API_KEY": "none",
            "OPENAI_BASE_URL": model.url,
            # Anything that a tool would fetch from elsewhere meets a closed port.
            "HTTPS_PROXY": "http://127.0.0.1:9",
            "NO_PROXY": "127.0.0.1",
        }

    def version(self) -> str:
        if not self._tool.program:
            return self._run(self._program, "--version").split()[-1]
        code = f"from importlib.metadata import version; print(version({self._tool.package!r}))"
        return self._run(self._program, "-c", code).strip()

    def check(self) -> None:
        self._expect_misses("an empty cache", *QUESTIONS)
        for question in QUESTIONS[1:]:
            self._cacheapp("delete", self._key(question))
            self._expect_misses(f"removing {question}", question, keep=False)
            self._cacheapp("restore")
            self._expect_misses(f"restoring {question}")
        self._cacheapp("clear", "--yes")
        self._expect_misses("a clear", *QUESTIONS, keep=False)
        self._cacheapp("restore")
        self._expect_misses("undoing a clear")
        self._cacheapp("delete", self._key(QUESTIONS[0]), "--purge")
        text = f"Reply to {QUESTIONS[0]}".encode()
        top = Path(self._cache) if os.path.isdir(self._cache) else Path(self._cache).parent
        if left := [str(path) for path in top.rglob("*") if path.is_file() and text in path.read_bytes()]:
            raise Failed(f"A purge left its text in {', '.join(left)}")
        self._expect_misses("a purge", QUESTIONS[0])

    def _expect_misses(self, after: str, *expected: str, keep: bool = True) -> None:
        """Run the tool. Unless `keep`, forget what it stores, since a restore would not overwrite that."""
        self._model.asked.clear()
        with tempfile.TemporaryDirectory() as spare:
            if not keep:
                shutil.copytree(self._folder, spare, dirs_exist_ok=True)
            output = self._ask()
            if not keep:
                shutil.rmtree(self._folder)
                shutil.copytree(spare, self._folder)
        if sorted(self._model.asked) != sorted(expected):
            raise Failed(f"After {after}, the model was asked {self._model.asked}, and not {list(expected)}.")
        if lost := [question for question in QUESTIONS if f"Reply to {question}" not in output]:
            raise Failed(f"After {after}, the tool gave no reply to {lost}.")

    def _ask(self) -> str:
        if self._tool.program:
            code = f"import sys\nURL = {self._model.url!r}\n{self._tool.program}"
            return self._run(self._program, "-c", code, *QUESTIONS)
        provider = {"id": "openai:chat:gpt-4o-mini", "config": {"apiBaseUrl": self._model.url}}
        tests = [{"vars": {"question": question}} for question in QUESTIONS]
        config = {"prompts": ["{{question}}"], "providers": [provider], "tests": tests}
        (self._folder / "config.json").write_text(json.dumps(config))
        self._run(self._program, "eval", "-c", "config.json", "--no-write", "--no-table", "-o", "results.json")
        return (self._folder / "results.json").read_text("utf-8")

    def _key(self, question: str) -> str:
        entries = map(json.loads, self._cacheapp("export").splitlines())
        return str(next(entry["key"] for entry in entries if question in entry["text"]))

    def _cacheapp(self, command: str, *arguments: str) -> str:
        return self._run(sys.executable, "-m", "cacheapp", command, self._cache, *arguments)

    def _run(self, *command: str) -> str:
        done = subprocess.run(
            command, cwd=self._folder, env=self._env, capture_output=True, encoding="utf-8", timeout=300
        )
        if done.returncode:
            raise Failed(f"{command[0]} ended with status {done.returncode}:\n{(done.stdout + done.stderr)[-2000:]}")
        return done.stdout


def main(arguments: list[str]) -> int:
    wanted = [argument.partition("=")[::2] for argument in arguments]
    if not wanted or not all(name in TOOLS and os.path.isfile(program) for name, program in wanted):
        print(__doc__, file=sys.stderr)
        return 2
    status = 0
    with Model() as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        for name, program in wanted:
            with tempfile.TemporaryDirectory() as folder:
                trial = Trial(name, program, Path(folder), model)
                try:
                    print(f"{name} {trial.version()}: ", end="", flush=True)
                    trial.check()
                    print("passed")
                except Failed as error:
                    print(f"FAILED. {error}")
                    status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
