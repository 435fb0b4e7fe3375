"""Real clients, with no edit: once against a provider on HTTP and on HTTPS, and again offline with it stopped."""

import sys

import pytest

from tests.support.programs import require, require_node, require_r
from tests.support.provider import Provider

PYTHON = """
import asyncio, os, sys
import aiohttp, anthropic, boto3, ollama, openai, requests
from google import genai

url, asked = sys.argv[1], [{"role": "user", "content": "Name a prime."}]
chat, claude = openai.OpenAI(base_url=url + "/v1").chat.completions, anthropic.Anthropic(base_url=url).messages
gemini = genai.Client(http_options={"base_url": url})
bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url)
turn = {"modelId": "amazon.nova-lite-v1:0", "messages": [{"role": "user", "content": [{"text": "Name a prime."}]}]}

async def concurrently():
    async with aiohttp.ClientSession() as session:
        answer = await session.post(url + "/v1/completions", json={"model": "m", "prompt": "7"})
        print((await answer.json())["choices"][0]["text"])
    client = openai.AsyncOpenAI(base_url=url + "/v1").responses
    replies = await asyncio.gather(*(client.create(model="m", input="7") for _ in "ab"))
    print(*sorted(each.output_text for each in replies), sep=os.linesep)

for _ in range(2):
    print(chat.create(model="m", messages=asked).choices[0].message.content)
with claude.stream(model="m", messages=asked, max_tokens=9) as stream:
    print("".join(stream.text_stream))
print(gemini.models.generate_content(model="m", contents="7").text)
print(ollama.Client(url).chat("m", asked).message.content)
print(bedrock.converse(**turn)["output"]["message"]["content"][0]["text"])
events = bedrock.converse_stream(**turn)["stream"]
print("".join(each["contentBlockDelta"]["delta"].get("text", "") for each in events if "contentBlockDelta" in each))
print(requests.post(url + "/v1/chat/completions", json={"model": "r"}).json()["choices"][0]["message"]["content"])
asyncio.run(concurrently())
"""
R = """
for (i in 1:2) {
  request <- httr2::req_body_json(httr2::request(paste0(commandArgs(TRUE), "/v1/chat/completions")), list(model = "m"))
  writeLines(httr2::resp_body_json(httr2::req_perform(request))$choices[[1]]$message$content)
}
"""
NODE = """
(async () => {
  for (const _ of [1, 2]) {
    const answer = await fetch(process.argv[2] + "/v1/chat/completions", { method: "POST", body: '{"model": "m"}' });
    console.log((await answer.json()).choices[0].message.content);
  }
})();
"""
SHELL = """
for each in 1 2; do curl --silent --data '{"model": "m"}' "$1/v1/chat/completions" | grep -o 'Reply [0-9]*.'; done
"""
PROGRAMS = {
    "python": (lambda: sys.executable, PYTHON, 11),
    "r": (lambda: require_r("httr2", curl="5.2"), R, 2),
    "node": (require_node, NODE, 2),
    "curl": (lambda: require("curl") and require("sh"), SHELL, 2),
}
KEYS = {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k", "GOOGLE_API_KEY": "k"}
NO_AWS_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("language", [pytest.param("python", marks=pytest.mark.slow), "r", "node", "curl"])
@pytest.mark.slow
def test_a_program_reruns_offline_with_no_key(cli, tmp_path, secure, language, scheme):
    find, code, calls = PROGRAMS[language]
    provider = secure if scheme == "https" else Provider()
    (tmp_path / "program").write_text(code)
    line = ["--host", provider.address, "--", find(), "program", provider.url]
    first = cli("run", *line, env={**KEYS, **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), secure.roots)})
    provider.stop()
    second = cli("run", "--offline", *line, env={**NO_AWS_KEYS, "HOME": str(tmp_path)} if language == "python" else {})
    assert sorted(first.stdout.splitlines()) == sorted(f"Reply {number + 1}." for number in range(calls))
    assert (second.stdout, f"{calls} calls: {calls} hits" in second.stderr) == (first.stdout, True)


def test_the_users_own_sitecustomize_still_runs(cli, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('mine')")
    code = "import certifi, os; print(certifi.where() == os.environ['REQUESTS_CA_BUNDLE'])"
    printed = cli("run", sys.executable, "-c", code, env={"PYTHONPATH": str(tmp_path / "site")}).stdout
    assert printed.split()[-2:] == ["mine", "True"]
