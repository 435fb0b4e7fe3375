"""Speech, transcription and translation, as OpenAI, Mistral and compatible servers send them."""

from typing import Any

from cacheapp.core import media
from cacheapp.core.jsontext import Node
from cacheapp.core.reply import Reply, Usage
from cacheapp.providers import base
from cacheapp.providers.base import Api, End, Stream


def _read_speech(body: Node) -> Reply:
    audio = body["audio"] or body["audio_data"]
    pieces = [piece.text for piece in (audio, *audio) if piece.text]
    return base.result(body, "" if pieces else None, _usage(body), [media.encoded("audio", *pieces)] if pieces else [])


def _read_sound(media_type: str, data: bytes) -> Reply | None:
    if media_type.startswith("audio/"):
        return base.media_reply(media_type, data) if data else None
    # Servers also label audio as bytes, or not at all.
    is_text = media_type.startswith("text/") or ("json" in media_type and (data[:1] in b"{[" or data.isascii()))
    return None if is_text or not data else base.media_reply("audio", data)


def _fold_speech(stream: Stream) -> tuple[Any, End]:
    last, end = _last_event(stream)
    return {
        "audio": [(event["audio"] or event["audio_data"] or event["b64"]).text for event in stream.events],
        "usage": last["usage"].value,
    }, end


def _read_transcript(body: Node) -> Reply:
    return base.result(body, body["text"].text if isinstance(body["text"].value, str) else None, _usage(body))


def _read_subtitles(media_type: str, data: bytes) -> Reply | None:
    """The formats `text`, `srt` and `vtt`."""
    is_text = media_type in ("text/plain", "text/vtt", "text/srt", "application/x-subrip")
    return Reply(data.decode(errors="replace")) if is_text and not data.startswith(b'{"') else None


def _fold_transcript(stream: Stream) -> tuple[Any, End]:
    last, end = _last_event(stream)
    if last["text"]:
        return last.value, end
    # vLLM sends the pieces as those of a chat.
    pieces = (
        event["delta"].text or event["text"].text or base.first(event["choices"])["delta"]["content"].text
        for event in stream.events
    )
    return {**last.mapping, "text": "".join(pieces)}, end


def _last_event(stream: Stream) -> tuple[Node, End]:
    last = next((event for event in reversed(stream.events) if event["type"].text.endswith(".done")), Node(None))
    return last, End.PROPER if last else End.IRREGULAR if stream.done else End.MISSING


def _usage(body: Node) -> Usage:
    usage = body["usage"]
    return base.reported(
        base.total(usage["input_tokens"] or usage["prompt_tokens"]),
        base.total(usage["output_tokens"] or usage["completion_tokens"]),
        input_audio=usage["input_token_details"]["audio_tokens"].count or None,
    )


SPEECH = Api(
    name="speech",
    path="audio/speech",
    shapes=("input",),
    read=_read_speech,
    read_bytes=_read_sound,
    fold=_fold_speech,
    end_marker=base.DONE,
    expects_json=base.never,
)
TRANSCRIPTION = Api(
    name="transcription",
    path="audio/(?:transcriptions|translations)",
    shapes=("model", "file response_format", "file language"),
    read=_read_transcript,
    read_bytes=_read_subtitles,
    fold=_fold_transcript,
    end_marker=base.DONE,
    expects_json=base.never,
)
