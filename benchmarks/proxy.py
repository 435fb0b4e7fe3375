"""Hits through our proxy and through LiteLLM's, each on one core, in front of the same stand-in provider."""

import json
import os
import subprocess
import sys

import httpx

from benchmarks import load
from benchmarks.generate import entry
from benchmarks.measure import Figure
from tests.support import replies
from tests.support.provider import Provider
from tests.support.server import Server

LITELLM = "litellm[proxy]>=1.108,<1.109"
# LiteLLM's cache in memory, its fastest, holds 200 replies.
REQUESTS = 100
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_LOG": "ERROR",
    "DO_NOT_TRACK": "1",
}


def measure(bench):
    provider = Provider()
    try:
        theirs, ours = _litellm(bench, provider), _cacheapp(bench, provider)
    finally:
        provider.stop()
    yield Figure("Proxy hits, the same requests again", ours, "/s", theirs, "LiteLLM", at_least=15)


def _hits(url, path, key, provider, scratch):
    """Each request is made once, and the provider must then hear of none."""
    provider.reset()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    messages = ([{"role": "user", "content": f"Summarise document {number}."}] for number in range(REQUESTS))
    bodies = [json.dumps({"model": "gpt-4o-mini", "messages": each}) for each in messages]
    for number, body in enumerate(bodies):
        provider.will_send(replies.chat(entry(number).reply.text))
        httpx.post(url + path, content=body, headers=headers, timeout=60).raise_for_status()
    rate = load.rate(url, [(path, body) for body in bodies], scratch, headers)
    if len(provider.calls) != REQUESTS:
        sys.exit(f"{len(provider.calls) - REQUESTS} of the requests to {path} were not hits.")
    return rate


def _cacheapp(bench, provider):
    (bench.scratch / "team").mkdir()
    options = {"env": {"PROVIDER_KEY": "stand-in"}, "preexec_fn": load.on_server_core}
    server = Server(bench.scratch / "home-proxy", bench.scratch / "team", **options)
    try:
        server.cli("upstream", "add", "openai", f"{provider.url}/v1", "--key-env", "PROVIDER_KEY", "--cache", "team")
        return _hits(server.url, "/proxy/team/openai/chat/completions", server.token("write"), provider, bench.scratch)
    finally:
        server.stop()


def _litellm(bench, provider):
    """It gets an environment of its own."""
    program = bench.kept / "litellm" / "bin" / "litellm"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
        subprocess.run(
            [program.with_name("python"), "-m", "pip", "install", "-q", LITELLM], check=True, stdout=sys.stderr
        )
    key, port = f"sk-{os.urandom(16).hex()}", load.free_port()
    model = {"model": "openai/gpt-4o-mini", "api_base": f"{provider.url}/v1", "api_key": "stand-in"}
    config = {
        "model_list": [{"model_name": "gpt-4o-mini", "litellm_params": model}],
        "litellm_settings": {"cache": True, "cache_params": {"type": "local", "ttl": 3600}, "telemetry": False},
        "general_settings": {"master_key": key},
    }
    (bench.scratch / "litellm.yaml").write_text(json.dumps(config))
    command = [program, "--config=litellm.yaml", "--host=127.0.0.1", f"--port={port}"]
    with load.running(command, port, cwd=bench.scratch, env=os.environ | OFFLINE) as url:
        return _hits(url, "/v1/chat/completions", key, provider, bench.scratch)
