"""What a request asks for, its key, and what of it may be kept."""

import copy
import json
import math

import httpx
import pytest

from cacheapp.core import conversation, jsontext
from cacheapp.core.secrets import Blanker
from cacheapp.providers import requests
from cacheapp.providers.credentials import kept_body
from tests.support import replies

HOST = "https://models.test"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi é"}]}
SCHEMA = {"format": {"properties": {"b": {}, "a": {}}}, "temperature": 1.0, **ASK}


def read(path, body=ASK, headers=None, draw=0):
    where = requests.target(HOST + path)
    return requests.read(where, where.route, headers or {}, replies.body(body), draw)


def form(audio=replies.MP3, cut=None, **fields):
    sent = httpx.Request("POST", HOST, data={"model": "m", **fields}, files={"file": ("a.mp3", audio)})
    return read("/v1/audio/transcriptions", sent.read()[:cut], sent.headers)


RELEASED = [
    ("/v1/chat/completions", ASK, {"accept": "text/event-stream"}, 0, "fc4100db10cae7c1"),
    ("/v1/messages?beta=true", ASK, {"anthropic-beta": "b, a"}, 2, "da91f52acd0b82c1"),
    ("/api/chat?ts=1", SCHEMA, {}, 0, "ea9a8bc4b68cbffd"),
    ("/v1/models/m:generateContent?key=k", ASK, {"x-portkey-provider": "p"}, 0, "88cbd6fc1218e48b"),
    ("/v1/fim/completions?X-Amz-Date=1", ASK, {"content-type": "multipart/form-data"}, 0, "0f892b288f1c0d42"),
]


@pytest.mark.parametrize(("path", "body", "headers", "draw", "start"), RELEASED)
def test_a_key_is_the_one_that_version_0_1_gave(path, body, headers, draw, start):
    call = read(path, body, headers, draw)
    assert call.key.startswith(start)
    fields = call.fields()
    assert (
        requests.key(requests.target(HOST + path).keyed, requests.keyed_headers(headers, call.api), draw, fields)
        == call.key
    )
    assert fields == body


@pytest.mark.parametrize("body", [b"", b"[]", b"NaN", b'"{"', b'{"a": 1, "a": 2}', b"\xff", b'{"a":' * 100])
def test_a_body_that_is_no_plain_object_has_no_key(body):
    assert read("/v1/chat/completions", body) is None
    assert requests.parse_body(replies.JSON, body) is None


def test_an_infinity_in_a_request_is_keyed_and_can_be_kept():
    calls = [read("/v1/completions", {"logit_bias": {"1": bias}}) for bias in (-math.inf, math.inf, None)]
    assert len({call.key for call in calls}) == 3
    assert "-Infinity" in jsontext.dump(calls[0].fields())


def test_a_signature_is_not_keyed_but_a_guardrail_is():
    path = "/model/m/invoke"
    signed = f"{path}?X-Amz-Date=1&X-Amz-Signature=hush"
    assert read(signed, headers={"x-amz-date": "1", "accept": "application/json"}).key == read(path).key
    assert requests.target(HOST + signed).credentials == ("hush",)
    assert read(path, headers={"x-amzn-bedrock-guardrailidentifier": "g"}).key != read(path).key


def test_a_form_is_keyed_by_its_fields_and_files_and_not_by_its_boundary():
    assert form().body != form().body
    assert form().key == form().key
    assert len({call.key for call in (form(), form(b"\r\n--other"), form(language="no"))}) == 3


def test_a_form_reads_as_json():
    call = form(stream="true", include=["a", "b"])
    fields = call.fields()
    assert (call.model, call.streams, fields["include"]) == ("m", True, ["a", "b"])
    assert (fields["file"]["filename"], fields["file"]["size"]) == ("a.mp3", 260)
    assert conversation.prompt(call.fields()) == {"file": fields["file"]}
    assert requests.key(requests.target(f"{HOST}/v1/audio/transcriptions").keyed, {}, 0, fields) == call.key


def test_a_form_that_breaks_off_or_has_too_many_parts_has_no_key():
    assert form(cut=-10) is None
    assert form(include=["a"] * 1_000) is None


@pytest.mark.parametrize(
    ("path", "body", "stateful", "background"),
    [
        ("/v1/responses", {"background": True}, "background", True),
        ("/v1/responses", {"background": False}, None, False),
        ("/v1/responses", {"previous_response_id": "r1"}, "previous_response_id", False),
        ("/v1/images/generations", {"background": "transparent"}, None, False),
        ("/v1/messages", {"max_tokens": 0}, "prompt cache", False),
        ("/api/generate", {"model": "m"}, "keep_alive", False),
        ("/v1/chat", {"conversation_id": "c1"}, "conversation_id", False),
    ],
)
def test_only_a_job_is_in_the_background(path, body, stateful, background):
    call = read(path, body)
    assert (call.stateful, call.background) == (stateful, background)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"system": "S", "messages": ["M"]}, [{"role": "system", "content": "S"}, "M"]),
        ({"message": "M"}, [{"role": "user", "content": "M"}]),
        ({"query": "Q", "documents": ["D"], "top_n": 1}, {"query": "Q", "documents": ["D"]}),
        ({"requests": [{"content": "C"}]}, ["C"]),
        ({"input": {"converse": {"messages": ["M"]}}}, ["M"]),
        ({"inputText": "T"}, "T"),
        ({"model": "m"}, None),
    ],
)
def test_the_question_is_found_in_each_api(fields, prompt):
    assert conversation.prompt(fields) == prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": "hush"},
        {"tools": [{"type": "mcp", "authorization": "hush", "headers": {"X-Own": "hush"}}]},
        {"input": [{"tools": [{"type": "mcp", "authorization": "hush"}]}]},
        {"mcp_servers": [{"authorization_token": "hush", "url": "https://me:hush@mcp.test/?token=hush"}]},
        {"data_sources": [{"parameters": {"authentication": {"key": "hush"}}}]},
    ],
)
def test_credentials_are_blanked_in_a_copy(fields):
    before = copy.deepcopy(fields)
    assert "hush" not in kept_body(fields, Blanker())
    assert fields == before


def test_messages_and_schemas_that_speak_of_passwords_are_left_alone():
    schema = {"properties": {"password": {"type": "string"}}}
    fields = {
        "messages": [{"content": [{"type": "tool_use", "input": {"password": "a"}}]}],
        "tools": [{"function": {"name": "f", "parameters": schema}}, {"name": "g", "input_schema": schema}],
    }
    assert json.loads(kept_body(fields, Blanker())) == fields


def test_text_is_a_parameter_where_it_is_a_setting_and_not_the_question():
    setting = {"text": {"format": {"type": "json_object"}}}
    assert conversation.parameters({"input": "Why?", **setting}) == setting
    assert conversation.parameters({"text": "Say this.", "voice": "low"}) == {"voice": "low"}


def test_a_gateways_credentials_are_blanked_in_the_kept_query_and_body():
    body = {**ASK, "azure_ad_token": "hush", "token": "hush", "eos_token": "</s>"}
    kept = read("/v1/chat/completions?subscription-key=hush&api-version=1", body).kept(Blanker())
    assert ("hush" in kept.url + kept.body, "api-version=1" in kept.url, "</s>" in kept.body) == (False, True, True)
