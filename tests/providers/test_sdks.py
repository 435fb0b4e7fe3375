"""The providers' SDKs make the requests that we key, and parse our samples and errors. All talk to a stand-in."""

import json

import anthropic
import boto3
import botocore.exceptions
import cohere
import ollama
import openai
import pytest
from google import genai
from mistralai.client import Mistral

from cacheapp import providers
from cacheapp.core import conversation
from cacheapp.providers import requests, streams
from tests.support import replies
from tests.support.provider import Provider
from tests.support.replies import FRAMES, JSON, LINES, SSE

pytestmark = pytest.mark.filterwarnings("ignore:The `__fields__` attribute")

ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1"
MESSAGES = [{"role": "user", "content": "Hi."}]


@pytest.fixture(scope="module")
def _stand_in():
    provider = Provider()
    yield provider
    provider.stop()


@pytest.fixture
def provider(_stand_in, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    _stand_in.reset()
    return _stand_in


def aws(url):
    keys = {"aws_access_key_id": "stand-in", "aws_secret_access_key": "stand-in"}
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)


def converse_stream(url):
    events = aws(url).converse_stream(modelId=ARN, messages=[{"role": "user", "content": [{"text": "Hi."}]}])["stream"]
    return "".join(each.get("contentBlockDelta", {}).get("delta", {}).get("text", "") for each in events)


def invoke_stream(url):
    events = aws(url).invoke_model_with_response_stream(modelId=ARN, body='{"prompt": "Hi."}')["body"]
    return "".join(json.loads(each["chunk"]["bytes"])["generation"] for each in events)


def converse(url):
    answer = aws(url).converse(modelId=ARN, messages=[{"role": "user", "content": [{"text": "Hi."}]}])
    return answer["output"]["message"]["content"][0]["text"]


def vertex_stream(url):
    client = anthropic.AnthropicVertex(region="r", project_id="p", access_token="stand-in", base_url=f"{url}/v1")
    with client.messages.stream(model="a1", max_tokens=9, messages=MESSAGES) as stream:
        return stream.get_final_text()


def cohere_stream(url):
    events = list(cohere.ClientV2("stand-in", base_url=url).chat_stream(model="a1", messages=MESSAGES))
    if error := events[-1].delta.error:
        raise RuntimeError(error)
    return "".join(each.delta.message.content.text for each in events if each.type == "content-delta")


def cohere_v1_stream(url):
    *_, last = cohere.Client("stand-in", base_url=url).chat_stream(model="a1", message="Hi.")
    if last.finish_reason == "ERROR":
        raise RuntimeError(last.error)
    return last.response.text


def rerank(url):
    (result,) = cohere.ClientV2("stand-in", base_url=url).rerank(model="a1", query="Q", documents=["D"]).results
    return f"document {result.index}: {result.relevance_score}"


def fim(url):
    return Mistral("stand-in", server_url=url).fim.complete(model="a1", prompt="def").choices[0].message.content


def ocr(url):
    document = {"type": "document_url", "document_url": "data:application/pdf;base64,AAAA"}
    return Mistral("stand-in", server_url=url).ocr.process(model="a1", document=document).pages[0].markdown


def transcribe(url):
    client = openai.OpenAI(api_key="stand-in", base_url=f"{url}/v1")
    return client.audio.transcriptions.create(
        model="a1", file=("a.mp3", replies.MP3), timestamp_granularities=["word"]
    ).text


def edit_image(url):
    client = openai.OpenAI(api_key="stand-in", base_url=f"{url}/v1")
    images = [("a.png", replies.PNG), ("b.png", replies.PNG)]
    return client.images.edit(model="a1", image=images, prompt="P", background="opaque").data[0].revised_prompt


def speak(url):
    client = openai.OpenAI(api_key="stand-in", base_url=f"{url}/v1")
    assert client.audio.speech.create(model="a1", voice="v", input="Hi.").content == replies.MP3
    return ""


def gemini_count(url):
    with genai.Client(api_key="stand-in", http_options={"base_url": url}) as client:
        return f"{client.models.count_tokens(model='a1', contents='Hi.').total_tokens} tokens"


def gemini_embed(url):
    with genai.Client(api_key="stand-in", http_options={"base_url": url}) as client:
        assert client.models.embed_content(model="a1", contents="Hi.").embeddings[0].values == [0.5]
    return ""


def ollama_embed(url):
    assert ollama.Client(url).embed("a1", "Hi.").embeddings == [[0.5]]
    return ""


PAGE = {"index": 0, "markdown": "Seven.", "images": [], "dimensions": None}
LLAMA = [{"generation": "Sev"}, {"generation": "en.", "stop_reason": "stop"}]
CALLS = {
    converse: ("bedrock", replies.bedrock("Seven."), JSON),
    converse_stream: ("bedrock", replies.bedrock_events("Seven."), FRAMES),
    invoke_stream: ("bedrock-invoke", replies.invoke_frames(LLAMA), FRAMES),
    vertex_stream: ("vertex", replies.anthropic_events("Seven."), SSE),
    cohere_stream: ("cohere", replies.cohere_events("Seven."), SSE),
    cohere_v1_stream: ("cohere-v1", replies.cohere_v1_events("Seven."), LINES),
    rerank: ("rerank", {"results": [{"index": 0, "relevance_score": 0.5}]}, JSON),
    fim: ("completions", replies.chat("Seven."), JSON),
    ocr: ("ocr", {"pages": [PAGE], "model": "a1", "usage_info": {"pages_processed": 1}}, JSON),
    transcribe: ("transcription", {"text": "Seven."}, JSON),
    edit_image: ("images", {"data": [{"b64_json": "AAAA", "revised_prompt": "Seven."}]}, JSON),
    speak: ("speech", [replies.MP3], "audio/mpeg"),
    gemini_count: ("gemini-tokens", {"totalTokens": 7}, JSON),
    gemini_embed: ("gemini-embed", {"embeddings": [{"values": [0.5]}]}, JSON),
    ollama_embed: ("ollama-embed", {"embeddings": [[0.5]]}, JSON),
}
STREAMS = [ask for ask in CALLS if ask.__name__.endswith("stream")]


def read(provider, received):
    where = requests.target(provider.url + received.path)
    headers = {name.lower(): value for name, value in received.headers.items()}
    return requests.read(where, where.route, headers, received.body, 0)


@pytest.mark.parametrize("ask", CALLS)
@pytest.mark.slow
def test_a_call_has_one_key_and_we_read_what_the_sdk_reads(provider, ask):
    api, sent, content_type = CALLS[ask]
    reply = providers.read(replies.raw(api, sent, content_type))
    for _ in range(2):
        provider.will_send(sent, content_type)
        assert (reply.ok, reply.text) == (True, ask(provider.url))
    first, second = (read(provider, each) for each in provider.calls)
    assert (first.api.name, first.key, first.streams, first.stateful) == (api, second.key, ask in STREAMS, None)
    assert first.model in (ARN, "a1")
    assert conversation.prompt(first.fields())


@pytest.mark.parametrize("ask", CALLS)
def test_the_sdk_shows_our_error_and_does_not_retry_it(provider, ask):
    provider.will_send(providers.APIS[CALLS[ask][0]].error(412, "miss", "Not cached."), JSON, status=412)
    with pytest.raises(Exception, match="Not cached"):
        ask(provider.url)
    assert len(provider.calls) == 1


@pytest.mark.parametrize("ask", STREAMS)
@pytest.mark.slow
def test_the_sdk_shows_our_error_in_the_middle_of_a_stream(provider, ask):
    name, chunks, content_type = CALLS[ask]
    api = providers.APIS[name]
    error = streams.error_event(api, content_type, replies.body(api.error(502, "upstream-failed", "It broke.")))
    provider.will_send([chunks[0], error], content_type)
    with pytest.raises((botocore.exceptions.EventStreamError, anthropic.APIError, RuntimeError), match="It broke"):
        ask(provider.url)
