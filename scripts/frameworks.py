"""Runs real frameworks under `cacheapp run`, and again offline with the model stopped. Exits 1 if a result differs.

    pip install inspect-ai dspy langchain-openai litellm "lm-eval[api]"      # in any environment
    python scripts/frameworks.py --python THAT_ENVIRONMENT/bin/python --llama-server llama-server --model MODEL.gguf

Without `--model`, the tests' stand-in answers.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts import models
from tests.support.provider import Provider

# Each program prints its results, and knows nothing of cacheapp. The number is how many calls it must make.
PROGRAMS = {
    "Inspect, 2 questions and 4 epochs": (
        8,
        """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate
samples = [Sample("Name a colour.", target="blue"), Sample("Name an animal.", target="cat")]
(log,) = eval(Task(samples, solver=generate(), scorer=includes(), epochs=4), model="openai-api/local/model",
              temperature=1, max_tokens=12, display="none")
print(log.status, [(each.id, each.epoch, each.output.completion) for each in log.samples])
print(log.results.scores[0].metrics["accuracy"].value)
""",
    ),
    "DSPy, 4 samples": (
        4,
        """
import dspy, os
lm = dspy.LM("openai/model", api_base=os.environ["OPENAI_BASE_URL"], temperature=1, max_tokens=12, cache=False)
print([lm("Name a colour.") for _ in range(4)])
""",
    ),
    "LangChain, ainvoke and batch": (
        6,
        """
import asyncio
from langchain_openai import ChatOpenAI
model = ChatOpenAI(model="model", temperature=1, max_tokens=12)
async def main():
    print([(await model.ainvoke("Name a colour.")).content for _ in range(2)])
asyncio.run(main())
print([each.content for each in model.batch(["Name an animal."] * 4)])
""",
    ),
    "LiteLLM, async": (
        5,
        """
import asyncio, litellm
def ask(**more):
    messages = [{"role": "user", "content": "Name a colour."}]
    return litellm.acompletion("openai/model", messages, temperature=1, max_tokens=12, **more)
async def main():
    print([each.choices[0].message.content for each in await asyncio.gather(*(ask() for _ in range(4)))])
    print("".join([each.choices[0].delta.content or "" async for each in await ask(stream=True)]))
asyncio.run(main())
""",
    ),
    "lm-evaluation-harness, 4 at once": (
        8,
        """
import json, os, lm_eval
rows = [{"question": f"{n} + {n} =", "answer": str(2 * n)} for n in range(8)]
open("sums.jsonl", "w").write("".join(json.dumps(row) + "\\n" for row in rows))
task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}},
        "test_split": "test", "output_type": "generate_until", "doc_to_text": "question", "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\\n"], "max_gen_toks": 1, "do_sample": True, "temperature": 1},
        "metric_list": [{"metric": "exact_match"}]}
model = {"model": "model", "base_url": os.environ["OPENAI_BASE_URL"] + "/completions", "num_concurrent": 4,
         "tokenizer_backend": None, "tokenized_requests": False}
done = lm_eval.simple_evaluate("local-completions", model, [task], bootstrap_iters=0)
print([each["resps"] for each in done["samples"]["sums"]], done["results"]["sums"]["exact_match,none"])
""",
    ),
}
QUIET = {
    **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "DO_NOT_TRACK"), "1"),
}


@contextmanager
def model_server(program, model):
    if model is None:
        provider = Provider()
        yield provider.url
        provider.stop()
        return
    with models.served(program, model) as url:
        yield url


def run(python, folder, url, code, *flags):
    """Returns what the program printed, and the run's report."""
    env = {"OPENAI_BASE_URL": f"{url}/v1", "LOCAL_BASE_URL": f"{url}/v1", "LOCAL_API_KEY": "local", **QUIET}
    env |= {"HOME": str(folder), "CACHEAPP_HOME": str(folder / "home")} | ({} if flags else {"OPENAI_API_KEY": "local"})
    (folder / "program.py").write_text(code)
    command = [sys.executable, "-m", "cacheapp", "run", "--report=report.json", *flags, python, "program.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        click.echo(done.stderr[-3000:], err=True)
    return done.returncode == 0 and done.stdout, json.loads((folder / "report.json").read_text())


@click.command(help=__doc__)
@click.option("--python", default=sys.executable)
@click.option("--llama-server", default="llama-server")
@click.option("--model")
def main(python, llama_server, model):
    failed = False
    with tempfile.TemporaryDirectory() as name:
        with model_server(llama_server, model) as url:
            live = {title: run(python, Path(name), url, code) for title, (_, code) in PROGRAMS.items()}
        for title, (calls, code) in PROGRAMS.items():
            (first, paid), (second, replayed) = live[title], run(python, Path(name), url, code, "--offline")
            same = bool(first) and first == second and paid["calls"] == replayed["hits"] == calls
            failed |= not same
            click.echo(
                f"{title}: {paid['calls']} calls, then {replayed['hits']} hits. {'Same' if same else 'DIFFERENT'}."
            )
            click.echo(f"  {first!s:.300}".rstrip())
    sys.exit(failed)


if __name__ == "__main__":
    main()
