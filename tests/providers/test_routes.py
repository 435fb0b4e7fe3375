"""Which API a path belongs to."""

import pytest

from cacheapp import providers
from cacheapp.providers import requests, routes
from tests.support.samples import ROOT

ARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.m-v1:0"
ESCAPED_ARN = ARN.replace(":", "%3A").replace("/", "%2F")
VERTEX = "/v1/projects/p/locations/us-east5/publishers"
ROUTES = [
    ("/v1/chat/completions", "chat", None, False),
    ("/v1/completions", "completions", None, False),
    ("/v1/fim/completions", "completions", None, False),
    ("/v1/responses", "responses", None, False),
    ("/v1/responses/compact", "compact", None, False),
    ("/v1/responses/input_tokens", "tokens", None, False),
    ("/v1/tokenize", "tokens", None, False),
    ("/v1/embeddings", "embeddings", None, False),
    ("/v1/multimodalembeddings", "embeddings", None, False),
    ("/api/embeddings", "embeddings", None, False),
    ("/v1/messages", "anthropic", None, False),
    ("/v1/messages/count_tokens", "anthropic-tokens", None, False),
    ("/v1/complete", "anthropic-complete", None, False),
    ("/v1beta/models/m:generateContent", "gemini", "m", False),
    (f"{VERTEX}/google/models/m:streamGenerateContent", "gemini", "m", True),
    ("/v1beta/models/m:embedContent", "gemini-embed", "m", False),
    ("/v1beta/models/m:batchEmbedContents", "gemini-embed", "m", False),
    ("/v1beta/models/m:countTokens", "gemini-tokens", "m", False),
    (f"{VERTEX}/anthropic/models/claude@1:rawPredict", "vertex", "claude@1", False),
    (f"{VERTEX}/anthropic/models/claude@1:streamRawPredict", "vertex", "claude@1", True),
    (f"{VERTEX}/anthropic/models/count-tokens:rawPredict", "anthropic-tokens", None, False),
    (f"{VERTEX}/google/models/m:predict", "vertex", "m", False),
    ("/v1beta/models/imagen-4:predict", "vertex", "imagen-4", False),
    ("/api/chat", "ollama", None, False),
    ("/api/embed", "ollama-embed", None, False),
    ("/v2/chat", "cohere", None, False),
    ("/v1/chat", "cohere-v1", None, False),
    ("/v1/generate", "cohere-v1", None, False),
    ("/v1/embed", "cohere-embed", None, False),
    ("/v2/embed", "cohere-embed", None, False),
    ("/model/m-v1%3A0/converse", "bedrock", "m-v1:0", False),
    (f"/model/{ESCAPED_ARN}/converse-stream", "bedrock", ARN, True),
    (f"/model/{ARN}/invoke", "bedrock-invoke", ARN, False),
    ("/model/m/invoke-with-response-stream", "bedrock-invoke", "m", True),
    ("/model/m/count-tokens", "bedrock-tokens", "m", False),
    ("/endpoints/m/invocations", "sagemaker", "m", False),
    ("/v2/rerank", "rerank", None, False),
    ("/v1/moderations", "moderation", None, False),
    ("/guardrail/g1/version/DRAFT/apply", "moderation", None, False),
    ("/v1/ocr", "ocr", None, False),
    ("/v1/images/generations", "images", None, False),
    ("/v1/images/edits", "images", None, False),
    ("/v1/audio/speech", "speech", None, False),
    ("/openai/deployments/d/audio/transcriptions", "transcription", None, False),
    ("/v1/audio/translations", "transcription", None, False),
    ("/endpoints/m/invocations-response-stream", "sagemaker", "m", True),
    ("/serving-endpoints/m/invocations", "databricks", "m", False),
    ("/v1beta/interactions", "interactions", None, False),
    ("/v1/conversations/conv_1/restart", "mistral-conversations", None, False),
    ("/generate_stream", "generate", None, True),
    ("/hf-inference/models/org/m", "generate", "org/m", False),
    ("/completion", "llama-completion", None, False),
    ("/v1/decisions", "scores", None, False),
    ("/detokenize", "tokenize", None, False),
]


@pytest.mark.parametrize(("path", "api", "model", "streams"), ROUTES)
def test_a_route_is_known_whatever_a_gateway_puts_in_front(path, api, model, streams):
    for prefix in ("", "/v1/account/gateway"):
        route = requests.target(f"https://models.test{prefix}{path}?a=1").route
        assert (route.api.name, route.model, route.streams) == (api, model, streams)
    assert providers.is_only_a_model_route(path)
    assert not providers.is_only_a_model_route(f"/v1/files{path}")


def test_every_api_has_a_route_here_and_a_row_in_the_manual():
    assert {api for _, api, _, _ in ROUTES} | {"generate-root"} == {api.name for api in routes.MODEL_APIS}
    manual = (ROOT / "docs" / "providers.md").read_text("utf-8")
    assert [name for name in providers.APIS if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(
    "path",
    [
        "/v1/files",
        "/v1/responses/r1/cancel",
        "/v1/messages/batches",
        "/v1/threads/t1/messages",
        "/v1/models/resnet:predict",
        "/v1beta/models/veo:predictLongRunning",
        "/async-invoke",
        "/api/pull",
    ],
)
def test_files_jobs_and_other_services_are_no_model_routes(path):
    assert providers.route(path) is None


@pytest.mark.parametrize(
    "path",
    [
        "/model/arn:aws:x/../../files/converse",
        "/model/arn%3Aaws%3Ax%2F..%2F..%2Ffiles/converse",
        "/model/../converse",
        "/v1beta/models/a%252F..%252Ffiles:generateContent",
        "/v1beta/models/a%3F:generateContent",
    ],
)
def test_a_model_name_cannot_lead_out_of_its_route(path):
    assert not providers.is_only_a_model_route(path)
