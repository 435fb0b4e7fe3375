"""Checks with Inspect and with real weights that each call gets its own sample. Exits 1 if a check fails.

    pip install inspect-ai openai      # in any environment
    python scripts/samples.py --python THAT_ENVIRONMENT/bin/python --models FOLDER

FOLDER is what `scripts/models.py` wrote. Where replies must all differ, the tests' stand-in answers.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts import models
from tests.support.programs import eventually
from tests.support.provider import Provider

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes, model_graded_qa
from inspect_ai.solver import generate

@task
def colours(graded: bool = False):
    samples = [Sample(f"Name a colour for {each}.", target="blue") for each in ("tea", "jam", "gin", "ice", "tea")]
    return Task(samples, solver=generate(), scorer=model_graded_qa() if graded else includes(), epochs=8)
"""
EVAL = ["eval", "task.py", "--model=openai-api/local/model", "--temperature=1", "--max-tokens=12", "--log-buffer=1"]
READ_LOG = """
import json
from inspect_ai.log import list_eval_logs, read_eval_log
log = read_eval_log(max(list_eval_logs("logs"), key=lambda each: each.mtime))
scores = lambda sample: [[each.value, each.explanation] for each in sample.scores.values()]
print(json.dumps([[each.id, each.epoch, each.output.completion, scores(each)] for each in log.samples]))
"""
ASK = """
import openai
for _ in range(3):
    asked = [{"role": "user", "content": "Describe the sea."}]
    reply = openai.OpenAI().chat.completions.create(model="model", messages=asked, max_tokens=12)
    print(reply.choices[0].message.content)
"""


class Project:
    def __init__(self, python, folder, url):
        self.python, self.folder = python, Path(tempfile.mkdtemp(dir=folder))
        urls = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "LOCAL_BASE_URL": f"{url}/v1",
            "LOCAL_API_KEY": "k",
            "OPENAI_API_KEY": "k",
        }
        self.env = os.environ | urls | {"HOME": str(self.folder), "CACHEAPP_HOME": "home", "INSPECT_DISPLAY": "none"}
        (self.folder / "task.py").write_text(TASK)

    def start(self, flags, *command):
        line = [sys.executable, "-m", "cacheapp", "run", "--report=report.json", *flags, self.python, *command]
        return subprocess.Popen(line, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True)

    def run(self, flags, *command):
        """Returns what the program printed, and the run's report."""
        return self.start(flags, *command).communicate()[0], json.loads((self.folder / "report.json").read_text())

    def inspect(self, flags, *arguments):
        """Returns each sample's id, epoch, answer and scores, and the run's report."""
        report = self.run(flags, "-m", "inspect_ai", *arguments)[1]
        return json.loads(subprocess.check_output([self.python, "-c", READ_LOG], cwd=self.folder, env=self.env)), report


def retry_after_ctrl_c(python, folder):
    provider = Provider()
    project, hold = Project(python, folder, provider.url), threading.Event()
    script_for = provider.script_for

    def stalls_halfway(call):
        provider.gate = hold if len(provider.calls) >= 20 else None
        return script_for(call)

    provider.script_for = stalls_halfway
    running = project.start([], "-m", "inspect_ai", *EVAL, "--max-samples=4")
    eventually(lambda: len(provider.calls) >= 24, seconds=120)
    running.send_signal(signal.SIGINT)
    running.wait()
    hold.set()
    samples, report = project.inspect([], "eval-retry", str(next(project.folder.glob("logs/*.eval"))))
    distinct = len({answer for _, _, answer, _ in samples})
    return distinct == 40, f"{distinct} distinct answers of {len(samples)}; the retry paid for {report['misses']}"


def graded_twice(project):
    runs = [project.inspect(flags, *EVAL, "-T", "graded=true") for flags in ([], [], ["--offline"])]
    changed = [sum(one != other for one, other in zip(runs[0][0], samples, strict=True)) for samples, _ in runs[1:]]
    paid = [report["misses"] for _, report in runs]
    return changed == paid[1:] == [0, 0], f"paid for {paid} calls; {changed} of 40 samples changed"


def swapped_weights(python, folder, program, paths):
    project, runs = Project(python, folder, f"http://127.0.0.1:{(port := models.free_port())}"), []
    for path in (*paths, paths[0]):
        with models.served(program, path, port):
            runs.append(project.run([], "-c", ASK))
    paid = [report["misses"] for _, report in runs]
    return paid == [3, 3, 0] and runs[0][0] == runs[2][0] != runs[1][0], f"paid for {paid} calls"


@click.command(help=__doc__)
@click.option("--python", default=sys.executable)
@click.option("--llama-server", default="llama-server")
@click.option("--models", "models_folder", required=True)
def main(python, llama_server, models_folder):
    paths = [Path(models_folder, f"{size}.gguf").resolve() for size in models.SIZES]
    with tempfile.TemporaryDirectory() as folder:
        results = {"Ctrl-C, then eval-retry": retry_after_ctrl_c(python, folder)}
        with models.served(llama_server, paths[0]) as url:
            results["model_graded_qa: once, again, offline"] = graded_twice(Project(python, folder, url))
        results["Weights A, B, A"] = swapped_weights(python, folder, llama_server, paths)
    for title, (is_right, told) in results.items():
        click.echo(f"{title}: {told}. {'Right' if is_right else 'WRONG'}.")
    sys.exit(not all(is_right for is_right, _ in results.values()))


if __name__ == "__main__":
    main()
