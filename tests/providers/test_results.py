"""What is read from the APIs beside chat, and from the models that a cloud hosts."""

import base64

import pytest

from cacheapp import providers
from cacheapp.core import storing
from cacheapp.core.reply import ToolCall
from tests.support import replies
from tests.support.replies import FRAMES, JSON, LINES, MP3, PNG, SSE, event, invoke_frames, payloads, raw

TEXT = "Seven\u2028is."
IMAGE, SOUND = base64.b64encode(PNG).decode(), base64.b64encode(MP3).decode()
USAGE = {"input_tokens": 11, "output_tokens": 7}
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 11, "outputTokenCount": 7}}


def whole(api, sent, content_type=JSON):
    body = raw(api, sent, content_type)
    reply = providers.read(body)
    storing.check_storable(reply)
    assert providers.is_finished(body)
    return reply


@pytest.mark.parametrize(
    ("api", "sent", "content_type"),
    [
        ("bedrock", replies.bedrock(TEXT), JSON),
        ("bedrock", replies.bedrock_events(TEXT), FRAMES),
        ("bedrock-invoke", replies.bedrock(TEXT), JSON),
        ("cohere", replies.cohere(TEXT), JSON),
        ("cohere", replies.cohere_events(TEXT), SSE),
        ("cohere-v1", replies.cohere_v1(TEXT), JSON),
        ("cohere-v1", replies.cohere_v1_events(TEXT), "application/stream+json"),
        ("cohere-v1", [event(each.decode().strip()) for each in replies.cohere_v1_events(TEXT)], SSE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_gives_its_text_tool_calls_and_usage(api, sent, content_type):
    reply = whole(api, sent, content_type)
    assert (reply.text, reply.finish_reason, reply.usage.input, reply.usage.output) == (TEXT, "tool_calls", 11, 7)
    assert reply.parts.tool_calls == (ToolCall("weather", '{"city": "Oslo"}'),)


HOSTED = {
    "claude": replies.anthropic(TEXT),
    "openai": replies.chat(TEXT),
    "titan": {
        "inputTextTokenCount": 11,
        "results": [{"tokenCount": 7, "outputText": TEXT, "completionReason": "FINISH"}],
    },
    "llama": {"generation": TEXT, "prompt_token_count": 11, "generation_token_count": 7, "stop_reason": "stop"},
    "cohere": {"generations": [{"text": TEXT, "finish_reason": "COMPLETE"}], "meta": {"billed_units": USAGE}},
    "ai21": {
        "prompt": {"tokens": [{}] * 11},
        "completions": [{"data": {"text": TEXT, "tokens": [{}] * 7}, "finishReason": {"reason": "endoftext"}}],
    },
}
HOSTED_EVENTS = {
    "claude": payloads(replies.anthropic_events(TEXT)),
    "nova": [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"delta": {"text": TEXT}}},
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": {}, **METRICS},
    ],
    "titan": [{"outputText": TEXT[:3]}, {"outputText": TEXT[3:], "completionReason": "FINISH", **METRICS}],
    "llama": [{"generation": TEXT}, {"generation": "", "stop_reason": "stop", **METRICS}],
    "mistral": [{"outputs": [{"text": TEXT}]}, {"outputs": [{"text": "", "stop_reason": "stop"}], **METRICS}],
    "mistral-chat": [{"choices": [{"message": {"content": TEXT}}]}, {"choices": [{"stop_reason": "stop"}], **METRICS}],
    "cohere": [{"text": TEXT, "is_finished": False}, {"is_finished": True, "finish_reason": "COMPLETE", **METRICS}],
}


@pytest.mark.parametrize("model", HOSTED)
@pytest.mark.parametrize("api", ["bedrock-invoke", "vertex", "sagemaker"])
def test_a_hosted_model_is_told_by_the_shape_of_its_body(api, model):
    reply = whole(api, HOSTED[model])
    assert (reply.text, reply.usage.input, reply.usage.output) == (TEXT, 11, 7)


@pytest.mark.parametrize("model", HOSTED_EVENTS)
def test_so_is_its_stream_which_needs_its_end(model):
    frames = invoke_frames(HOSTED_EVENTS[model])
    reply = whole("bedrock-invoke", frames, FRAMES)
    assert (reply.text, reply.usage.input, reply.usage.output) == (TEXT, 11, 7)
    assert not providers.is_finished(raw("bedrock-invoke", frames[:1], FRAMES))


def test_claude_streams_on_vertex_as_it_does_at_home():
    events = replies.anthropic_events(TEXT)
    assert whole("vertex", events, SSE) == whole("anthropic", events, SSE)


@pytest.mark.parametrize(
    ("api", "sent", "tokens"),
    [
        ("embeddings", {"embedding": [1, 2]}, None),
        ("gemini-embed", {"embedding": {"values": [1, 2]}, "usageMetadata": {"promptTokenCount": 4}}, 4),
        ("gemini-embed", {"embeddings": [{"values": [1, 2]}]}, None),
        ("ollama-embed", {"embeddings": [[1, 2]], "prompt_eval_count": 4}, 4),
        ("cohere-embed", {"embeddings": [[1, 2]], "meta": {"billed_units": {"input_tokens": 4}}}, 4),
        ("cohere-embed", {"embeddings": {"float": [[1, 2]]}}, None),
        ("bedrock-invoke", {"embedding": [1, 2], "inputTextTokenCount": 4}, 4),
        ("vertex", {"predictions": [{"embeddings": {"values": [1, 2], "statistics": {"token_count": 4}}}]}, 4),
    ],
)
def test_an_embedding_reads_the_same_in_every_shape(api, sent, tokens):
    reply = whole(api, sent)
    assert (reply.parts, reply.usage.input) == (whole("embeddings", {"data": [{"embedding": [1, 2]}]}).parts, tokens)


@pytest.mark.parametrize(
    ("api", "sent", "text"),
    [
        ("anthropic-complete", {"completion": "Hi.", "stop_reason": "stop_sequence"}, "Hi."),
        ("anthropic-tokens", {"input_tokens": 12}, "12 tokens"),
        ("gemini-tokens", {"totalTokens": 12}, "12 tokens"),
        ("bedrock-tokens", {"inputTokens": 0}, "0 tokens"),
        ("tokens", {"tokens": [5]}, "1 token"),
        ("compact", {"output": [{}, {}]}, "Compacted to 2 items."),
        ("rerank", {"results": [{"index": 1, "relevance_score": 0.5}]}, "document 1: 0.5"),
        ("rerank", [{"index": 0, "score": 0}], "document 0: 0"),
        ("bedrock-invoke", {"results": [{"index": 1, "relevance_score": 0.5}]}, "document 1: 0.5"),
        ("moderation", {"results": [{"categories": {"hate": False, "spam": True}}, {}]}, "flagged: spam\nnot flagged"),
        ("moderation", {"action": "NONE", "outputs": []}, "NONE"),
        ("ocr", {"pages": [{"markdown": "# One"}, {"markdown": "Two"}]}, "# One\n\nTwo"),
        ("transcription", {"text": "Hi."}, "Hi."),
    ],
)
def test_a_result_is_told_as_text(api, sent, text):
    assert whole(api, sent).text == text


@pytest.mark.parametrize("text", ["Hi.\n", "42", "[music]", "1\n00:00:00,000 --> 00:00:01,000\nHi.\n"])
def test_a_transcript_may_be_bare_text(text):
    assert whole("transcription", text.encode(), "text/plain; charset=utf-8").text == text


def test_a_streamed_transcript_needs_its_last_event():
    events = [
        event({"type": "transcript.text.delta", "delta": "Hi."}),
        event({"type": "transcript.text.done", "text": "Hi.", "usage": USAGE}),
    ]
    assert whole("transcription", events, SSE).usage.total == 18
    assert not providers.is_finished(raw("transcription", events[:1], SSE))


@pytest.mark.parametrize(
    ("api", "sent", "content_type"),
    [
        ("images", {"data": [{"b64_json": IMAGE}]}, JSON),
        (
            "images",
            [event({"type": f"image_generation.{kind}", "b64_json": IMAGE}) for kind in ("partial_image", "completed")],
            SSE,
        ),
        ("vertex", {"predictions": [{"bytesBase64Encoded": IMAGE}]}, JSON),
        ("bedrock-invoke", {"images": [IMAGE]}, JSON),
        ("bedrock-invoke", PNG, "image/png"),
        (
            "gemini",
            {"candidates": [{"content": {"parts": [{"inlineData": {"data": IMAGE}}]}, "finishReason": "STOP"}]},
            JSON,
        ),
        ("chat", replies.chat(None, images=[{"image_url": {"url": f"data:image/png;base64,{IMAGE}"}}]), JSON),
        ("responses", {"status": "completed", "output": [{"type": "image_generation_call", "result": IMAGE}]}, JSON),
        ("ollama", [replies.body({"image": IMAGE, "done": True, "done_reason": "stop"}) + b"\n"], LINES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_alone_is_a_whole_reply(api, sent, content_type):
    (image,) = whole(api, sent, content_type).parts.media
    assert image.startswith("image/png, 264 ")


@pytest.mark.parametrize(
    ("api", "sent", "content_type"),
    [
        ("speech", MP3, "audio/mpeg"),
        ("speech", MP3, "application/octet-stream"),
        ("speech", {"audio_data": SOUND}, JSON),
        ("speech", [event({"type": "speech.audio.delta", "audio": SOUND}), event({"type": "speech.audio.done"})], SSE),
        ("chat", replies.chat(None, audio={"id": "a1", "data": SOUND}), JSON),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_audio_alone_is_a_whole_reply(api, sent, content_type):
    (sound,) = whole(api, sent, content_type).parts.media
    assert sound.startswith("audio/mpeg, 260 ")


@pytest.mark.parametrize("samples", [b"\0" * 64, b"{\xff" * 32, b":\n" * 32, b"[" * 200, b"12"])
def test_audio_is_not_mistaken_for_json_or_a_stream(samples):
    assert whole("speech", samples, "audio/pcm").parts.media


def test_the_signed_url_of_an_image_is_not_shown():
    (image,) = whole("images", {"data": [{"url": "https://images.test/a?sig=hush"}]}).parts.media
    assert "hush" not in image
