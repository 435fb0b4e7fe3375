"""A stand-in provider that holds files, conversations and jobs, as an account at a real one does."""

import json
import re
import time

from tests.support import replies
from tests.support.provider import Provider, Script


class Account(Provider):
    """A job ends at its `polls`-th poll, in the state that `ending` names."""

    def reset(self):
        super().reset()
        self.files, self.jobs, self.conversations, self.polls, self.ending = {}, {}, {}, 2, "completed"

    def made(self, method, ending):
        return [call for call in self.calls if call.method == method and call.path.partition("?")[0].endswith(ending)]

    def script_for(self, call):
        line = f"{call.method} {call.path.partition('?')[0]}"
        for pattern, answer in ROUTES.items():
            if found := re.fullmatch(pattern, line):
                with self.lock:
                    self.calls.append(call)
                    try:
                        said = answer(self, call, *found.groups())
                    except KeyError as unknown:
                        return Script([json.dumps({"error": {"message": f"No {unknown}"}}).encode()], status=404)
                return said if isinstance(said, Script) else Script([json.dumps(said).encode()])
        return super().script_for(call)

    def new_id(self, prefix):
        return f"{prefix}{len(self.calls)}x"

    def upload(self, call):
        self.files[name := self.new_id("file-")] = call.body
        return {"id": name, "object": "file", "status": "processed"}

    def delete(self, call, name):
        del self.files[name]
        return {"id": name, "object": "file", "deleted": True}

    def link(self, call, name):
        _ = self.files[name]
        return {"url": f"https://x.blob.core.windows.net/{name}?se=1&sig={self.new_id('Zk3Qx9pLm2Vt8RbN4cYw7HsJ')}"}

    def begin_upload(self, call):
        return Script([b"{}"], headers={"x-goog-upload-url": f"{self.url}/resume/secret-session?x=1"})

    def end_upload(self, call):
        self.files[name := self.new_id("g")] = call.body
        made = {"name": f"files/{name}", "uri": f"{self.url}/v1beta/files/{name}", "mimeType": "text/plain"}
        return Script([json.dumps({"file": made}).encode()], headers={"x-goog-upload-status": "final"})

    def generate(self, call):
        sizes = [len(self.files[name]) for name in re.findall(r"/files/(\w+)", call.body.decode())]
        return replies.gemini(f"{self.new_id('Reply ')} on {sizes}")

    def respond(self, call):
        asked = json.loads(call.body)
        _ = [self.files[name] for name in re.findall(r"file-\w+", call.body.decode())]
        if asked.get("background"):
            self.jobs[name := self.new_id("resp_")] = 0
            return {"id": name, "object": "response", "status": "queued", "output": []}
        text = self.new_id("Reply ")
        if "conversation" in asked:
            (turns := self.conversations[asked["conversation"]]).append(asked["input"])
            text = " / ".join(turns)
        return {**replies.responses(text), "id": self.new_id("resp_")}

    def converse(self, call):
        self.conversations[name := self.new_id("conv_")] = []
        return {"id": name, "object": "conversation"}

    def add_items(self, call, name):
        items = json.loads(call.body)["items"]
        self.conversations[name] += [item["content"] for item in items if item.get("role") == "user"]
        return {"object": "list", "data": []}

    def mistral_turn(self, call, name=None, restart=None):
        asked = json.loads(call.body)
        turns = self.conversations[name] if name else []
        if restart or not name:
            name, turns = self.new_id("conv_"), turns[: int(asked.get("from_entry_id", "e0")[1:])]
        self.conversations[name] = turns = [*turns, asked["inputs"]]
        said = {"type": "message.output", "id": f"e{len(turns)}", "content": " / ".join(turns)}
        return {"conversation_id": name, "outputs": [said], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}

    def start_or_converse(self, call):
        return self.mistral_turn(call) if b"inputs" in call.body else self.converse(call)

    def has_ended(self, name):
        self.jobs[name] += 1
        return self.jobs[name] >= self.polls

    def response(self, call, name):
        if self.has_ended(name):
            return {**replies.responses(f"Done {name}", self.ending), "id": name}
        return {"id": name, "object": "response", "status": "in_progress", "output": []}

    def batch(self, call, name=None):
        if name is None:
            _ = self.files[json.loads(call.body)["input_file_id"]]
            self.jobs[name := self.new_id("batch_")] = -1
        status = self.ending if self.has_ended(name) else "in_progress"
        return {"id": name, "object": "batch", "status": status, "output_file_id": f"out-{name}"}

    def claude_batch(self, call, name=None):
        if name is None:
            self.jobs[name := self.new_id("msgbatch_")] = -1
        status = "ended" if self.has_ended(name) else "in_progress"
        results = f"{self.url}/v1/messages/batches/{name}/results"
        return {"id": name, "type": "message_batch", "processing_status": status, "results_url": results}

    def gemini_batch(self, call, name=None):
        if name is None:
            self.jobs[name := self.new_id("b")] = -1
        rows = {"inlinedResponses": {"inlinedResponses": [{"response": replies.gemini(f"Done {name}")}]}}
        facts = (
            {"state": "BATCH_STATE_SUCCEEDED", "output": rows}
            if self.has_ended(name)
            else {"state": "BATCH_STATE_RUNNING"}
        )
        return {"name": f"batches/{name}", "metadata": facts}

    def output(self, call, name):
        row = {"custom_id": "q1", "response": {"status_code": 200, "body": replies.chat(f"Done {name}")}, "error": None}
        return Script([json.dumps(row).encode() + b"\n"], "application/octet-stream")

    def claude_results(self, call, name):
        row = {"custom_id": "q1", "result": {"type": "succeeded", "message": replies.anthropic(f"Done {name}")}}
        return Script([json.dumps(row).encode() + b"\n"], "application/x-jsonl")

    def store_vectors(self, call):
        return {"id": "vs_1", "sizes": [len(self.files[name]) for name in json.loads(call.body)["file_ids"]]}

    def token(self, call):
        lifetime = {"expires_in": 3600, "expires_on": int(time.time()) + 3600}
        return {"access_token": "a-real-token-of-some-length", "token_type": "Bearer", **lifetime}

    def discover(self, call, tenant):
        base = f"{self.url}/{tenant}"
        endpoints = {"token_endpoint": f"{base}/oauth2/v2.0/token", "authorization_endpoint": f"{base}/authorize"}
        return {**endpoints, "issuer": f"{base}/v2.0"}


ROUTES = {
    "POST /v1/files": Account.upload,
    "GET /v1/files/(.+)/url": Account.link,
    "DELETE /v1/files/(.+)": Account.delete,
    r"POST /upload/v1\w*/files": Account.begin_upload,
    "POST /resume/secret-session": Account.end_upload,
    r"POST /v1\w*/models/m:generateContent": Account.generate,
    "POST /v1/responses": Account.respond,
    "GET /v1/responses/(.+)": Account.response,
    "POST /v1/conversations": Account.start_or_converse,
    "POST /v1/conversations/(.+)/items": Account.add_items,
    r"POST /v1/conversations/(\w+)(/restart)?": Account.mistral_turn,
    r"GET /v1\w*/batches/(b\d+x)": Account.gemini_batch,
    r"(?:POST|GET) /v1/batches(?:/(\w+))?": Account.batch,
    "GET /v1/files/out-(.+)/content": Account.output,
    r"(?:POST|GET) /v1/messages/batches(?:/(\w+))?": Account.claude_batch,
    "GET /v1/messages/batches/(.+)/results": Account.claude_results,
    r"POST /v1\w*/models/m:batchGenerateContent": Account.gemini_batch,
    "POST /v1/vector_stores": Account.store_vectors,
    "(?:GET|POST) .*/token": Account.token,
    "GET /(.+)/v2.0/.well-known/openid-configuration": Account.discover,
}
