"""The model calls that the tests of the transports and the proxy make."""

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GEMINI, GEMINI_STREAM = "/v1/models/m:generateContent", "/v1/models/m:streamGenerateContent?alt=sse"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Name a prime."}]}
STREAM = {**ASK, "stream": True}


def is_hit(response):
    return response.headers["cache-status"].startswith("cacheapp; hit")
