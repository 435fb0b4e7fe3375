"""What each model API sends for a reply: a plain body, or a stream's events."""

import base64
import json
import zlib

from cacheapp.core.reply import Raw

JSON, SSE, LINES = "application/json", "text/event-stream; charset=utf-8", "application/x-ndjson"
FRAMES = "application/vnd.amazon.eventstream"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
MP3 = b"ID3\x04" + bytes(range(256))


def event(data, name=None):
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return (f"event: {name}\n" * bool(name) + f"data: {text}\n\n").encode()


def body(sent):
    """The bytes of a reply that is given as JSON, as bytes, or as a list of a stream's chunks."""
    if isinstance(sent, list) and sent and isinstance(sent[0], bytes):
        return b"".join(sent)
    return sent if isinstance(sent, bytes) else json.dumps(sent).encode()


def raw(api, sent, content_type=JSON):
    return Raw.of(api, content_type, body(sent))


def chat(text, finish="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    return {"id": "c1", "object": "chat.completion", "created": 1, "model": "m-1", "choices": [choice], "usage": usage}


def chat_events(text, finish="stop"):
    call = {"index": 0, "id": "t1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    deltas = [{"role": "assistant", "content": text[:3]}, {"content": text[3:]}, {"tool_calls": [call]}]
    choices = [[{"index": 0, "delta": delta}] for delta in deltas] + [
        [{"index": 0, "delta": {}, "finish_reason": finish}]
    ]
    chunks = [{"id": "c1", "model": "m-1", "choices": each} for each in choices]
    return [*map(event, chunks), event({"choices": [], "usage": chat("")["usage"]}), event("[DONE]")]


def completions(text):
    return {**chat(""), "choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}


def completions_events(text):
    return [event({"choices": [{"index": 0, "text": text[:3]}]}), event(completions(text[3:])), event("[DONE]")]


def responses(text, status="completed"):
    thought = {"type": "reasoning", "id": "r1", "summary": [{"type": "summary_text", "text": "Thinking."}]}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}
    usage = {"input_tokens": 11, "output_tokens": 7}
    return {
        "id": "r",
        "object": "response",
        "model": "m-1",
        "status": status,
        "output": [thought, message],
        "usage": usage,
    }


def responses_events(text):
    events = [{"type": "response.output_text.delta", "delta": piece} for piece in (text[:3], text[3:])]
    return [
        event(each, each["type"]) for each in [*events, {"type": "response.completed", "response": responses(text)}]
    ]


def embeddings(text):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, float(sum(text.encode()))]}]
    return {"object": "list", "model": "m-1", "data": data, "usage": {"prompt_tokens": 11, "total_tokens": 11}}


def anthropic(text, finish="end_turn"):
    facts = {"id": "m1", "type": "message", "role": "assistant", "model": "m-1", "stop_reason": finish}
    return {**facts, "content": [{"type": "text", "text": text}], "usage": {"input_tokens": 11, "output_tokens": 7}}


def anthropic_events(text):
    events = [
        {"type": "message_start", "message": {**anthropic("", None), "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]
    return [event(each, each["type"]) for each in events]


def gemini(text, finish="STOP"):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}} | ({"finishReason": finish} if finish else {})
    usage = {"promptTokenCount": 11, "candidatesTokenCount": 7}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "m-1"}


def gemini_events(text):
    return [event(gemini(text[:3], None)), event(gemini(text[3:]))]


def ollama(text, finish="stop"):
    ending = {"done_reason": finish, "prompt_eval_count": 11, "eval_count": 7} if finish else {}
    return {"model": "m-1", "message": {"role": "assistant", "content": text}, "done": bool(finish), **ending}


def ollama_events(text):
    return [json.dumps(each).encode() + b"\n" for each in (ollama(text[:3], None), ollama(text[3:]))]


def frame(payload, kind, message_type="event"):
    """One frame of AWS's binary event stream."""
    fields = {":message-type": message_type, f":{message_type}-type": kind, ":content-type": JSON}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + b"\7" + len(text).to_bytes(2) + text.encode()
        for name, text in fields.items()
    )
    data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    lengths = (16 + len(headers) + len(data)).to_bytes(4) + len(headers).to_bytes(4)
    start = lengths + zlib.crc32(lengths).to_bytes(4) + headers + data
    return start + zlib.crc32(start).to_bytes(4)


def invoke_frames(events):
    """A model's own events, as Bedrock's invoke-with-response-stream wraps them."""
    return [frame({"bytes": base64.b64encode(json.dumps(each).encode()).decode()}, "chunk") for each in events]


def payloads(events):
    """The JSON in server-sent events."""
    return [json.loads(each.partition(b"data: ")[2]) for each in events if b"[DONE]" not in each]


def bedrock(text, finish="end_turn"):
    content = [{"text": text}, {"toolUse": {"toolUseId": "t1", "name": "weather", "input": {"city": "Oslo"}}}]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": finish,
        "usage": {"inputTokens": 11, "outputTokens": 7, "totalTokens": 18},
        "metrics": {"latencyMs": 1},
    }


def bedrock_events(text):
    def delta(index, **more):
        return frame({"contentBlockIndex": index, "delta": more}, "contentBlockDelta")

    return [
        frame({"role": "assistant"}, "messageStart"),
        delta(0, text=text[:3]),
        delta(0, text=text[3:]),
        frame(
            {"contentBlockIndex": 1, "start": {"toolUse": {"toolUseId": "t1", "name": "weather"}}}, "contentBlockStart"
        ),
        delta(1, toolUse={"input": '{"city": '}),
        delta(1, toolUse={"input": '"Oslo"}'}),
        frame({"stopReason": "tool_use"}, "messageStop"),
        frame({"usage": bedrock("")["usage"], "metrics": {"latencyMs": 1}}, "metadata"),
    ]


def cohere(text, finish="COMPLETE"):
    call = {"id": "t1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    message = {"role": "assistant", "content": [{"type": "text", "text": text}], "tool_calls": [call]}
    usage = {"billed_units": {"input_tokens": 11.0, "output_tokens": 7.0}}
    return {"id": "c1", "finish_reason": finish, "message": message, "usage": usage}


def cohere_events(text):
    def piece(kind, **message):
        return {"type": kind, "index": 0, "delta": {"message": message}}

    events = [
        {"type": "message-start", "id": "c1", "delta": {"message": {"role": "assistant"}}},
        piece("content-delta", content={"text": text[:3]}),
        piece("content-delta", content={"text": text[3:]}),
        piece("tool-call-start", tool_calls={"id": "t1", "type": "function", "function": {"name": "weather"}}),
        piece("tool-call-delta", tool_calls={"function": {"arguments": '{"city": "Oslo"}'}}),
        {"type": "message-end", "delta": {"finish_reason": "TOOL_CALL", "usage": cohere("")["usage"]}},
    ]
    return [*(event(each, each["type"]) for each in events), event("[DONE]")]


def cohere_v1(text, finish="COMPLETE"):
    calls = [{"name": "weather", "parameters": {"city": "Oslo"}}]
    return {"text": text, "finish_reason": finish, "tool_calls": calls, "meta": cohere("")["usage"]}


def cohere_v1_events(text):
    events = [
        {"event_type": "stream-start", "is_finished": False, "generation_id": "g1"},
        {"event_type": "text-generation", "is_finished": False, "text": text},
        {"event_type": "stream-end", "is_finished": True, "finish_reason": "COMPLETE", "response": cohere_v1(text)},
    ]
    return [json.dumps(each).encode() + b"\n" for each in events]
