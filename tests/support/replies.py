"""What each model API sends for a reply: a plain body, or a stream's events."""

import json

JSON, SSE, LINES = "application/json", "text/event-stream; charset=utf-8", "application/x-ndjson"


def event(data, name=None):
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return (f"event: {name}\n" * bool(name) + f"data: {text}\n\n").encode()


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
