"""Our own errors in each provider's shape, so that its SDK shows the message."""

import json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_GOOGLE_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}


def body(api: str | None, status: int, code: str, message: str) -> bytes:
    """An unknown API gets OpenAI's shape."""
    message, ours = f"cacheapp: {message}", status >= 500
    error: object
    if api == "ollama":
        error = message
    elif api == "gemini":
        name = _GOOGLE_STATUSES.get(status, "UNAVAILABLE" if ours else "INVALID_ARGUMENT")
        error = {"code": status, "message": message, "status": name}
    elif api == "anthropic":
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if ours else "invalid_request_error")
        return json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode()
    else:
        kind = "server_error" if ours else "invalid_request_error"
        error = {"message": message, "type": kind, "param": None, "code": code}
    return json.dumps({"error": error}).encode()


def event(api: str | None, content_type: str, error: bytes) -> bytes:
    """An error for a stream that has begun. Without one, SDKs take a stream that breaks off for a whole one."""
    if "event-stream" not in content_type:
        return error + b"\n" if "ndjson" in content_type else b""
    return (b"event: error\n" if api == "anthropic" else b"") + b"data: " + error + b"\n\n"
