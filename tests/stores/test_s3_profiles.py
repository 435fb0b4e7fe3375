"""Where S3's credentials come from. A stand-in on loopback is both the bucket and the sign-on portal."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cacheapp.stores import s3
from tests.support import services
from tests.support.programs import run_python

pytest.importorskip("obstore")

LIST = """
from cacheapp.core.errors import Unavailable
from cacheapp.stores.locations import bucket_at
try:
    print(list(bucket_at("s3://tests/cache").walk()))
except Unavailable as error:
    print(error)
"""
CONFIG = """
[profile lab]
region = eu-north-1
endpoint_url = {url}
[profile signed-on]
sso_session = work
sso_account_id = 123456789012
sso_role_name = Reader
endpoint_url = {url}
[sso-session work]
sso_start_url = {url}/start
sso_region = us-east-1
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/federation/credentials"):
            role = {"accessKeyId": "FROMSIGNON", "secretAccessKey": "s", "sessionToken": "t"}
            body = json.dumps({"roleCredentials": role | {"expiration": int(time.time() + 3600) * 1000}})
        else:
            self.server.signatures.append(self.headers["Authorization"])
            body = "<ListBucketResult></ListBucketResult>"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def aws(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signatures, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (tmp_path / "config").write_text(CONFIG.format(url=server.url))
        (tmp_path / "credentials").write_text("[lab]\naws_access_key_id = FROMPROFILE\naws_secret_access_key = s\n")
        for name in services.AWS:
            monkeypatch.delenv(name)
        for name, value in {
            "HOME": tmp_path,
            "USERPROFILE": tmp_path,
            "BOTO_CONFIG": tmp_path / "none",
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL_SSO": server.url,
            "AWS_ENDPOINT_URL_SSO_OIDC": server.url,
        }.items():
            monkeypatch.setenv(name, str(value))
        yield server
        server.shutdown()


def listed(aws, **env):
    return run_python(LIST, env={"AWS_ENDPOINT_URL_S3": aws.url, **env}).stdout.strip()


def test_a_profile_gives_the_key_the_region_and_the_endpoint(aws, monkeypatch):
    # If the profile's endpoint were passed over, the request would go to this closed port and not to AWS.
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    assert run_python(LIST, env={"AWS_PROFILE": "lab"}).stdout.strip() == "[]"
    assert listed(aws, AWS_PROFILE="lab", AWS_REGION="eu-west-3") == "[]"
    scopes = [each.partition("Credential=")[2].split("/")[:3:2] for each in aws.signatures]
    assert scopes == [["FROMPROFILE", "eu-north-1"], ["FROMPROFILE", "eu-west-3"]]


def test_a_key_in_the_environment_comes_first(aws):
    assert listed(aws, AWS_PROFILE="lab", AWS_ACCESS_KEY_ID="FROMVARIABLE", AWS_SECRET_ACCESS_KEY="s") == "[]"
    assert "Credential=FROMVARIABLE/" in aws.signatures[0]


@pytest.mark.parametrize("profile", ["lab", "default"])
def test_a_key_in_the_environment_still_goes_to_the_profiles_region_and_endpoint(aws, monkeypatch, tmp_path, profile):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    with open(tmp_path / "config", "a") as config:
        config.write(
            f"[default]\nregion = eu-north-1\nservices = own\n[services own]\ns3 =\n  endpoint_url = {aws.url}\n"
        )
    env = {"AWS_ACCESS_KEY_ID": "FROMVARIABLE", "AWS_SECRET_ACCESS_KEY": "s"}
    assert run_python(LIST, env=env | ({"AWS_PROFILE": profile} if profile == "lab" else {})).stdout.strip() == "[]"
    assert aws.signatures[0].partition("Credential=")[2].split("/")[:3:2] == ["FROMVARIABLE", "eu-north-1"]


def test_single_sign_on_works_once_the_user_has_logged_in(aws, tmp_path):
    assert "aws sso login" in listed(aws, AWS_PROFILE="signed-on")
    token = tmp_path / ".aws/sso/cache" / f"{hashlib.sha1(b'work').hexdigest()}.json"
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"accessToken": "t", "expiresAt": "2099-01-01T00:00:00Z"}))
    assert listed(aws, AWS_PROFILE="signed-on") == "[]"
    assert "Credential=FROMSIGNON/" in aws.signatures[0]


@pytest.mark.parametrize(("env", "cause"), [({"AWS_PROFILE": "typo"}, "(typo)"), ({}, "None was found")])
def test_missing_credentials_are_explained(aws, env, cause):
    assert (cause in listed(aws, **env), aws.signatures) == (True, [])


@pytest.mark.parametrize(("statuses", "is_gone"), [([404], False), ([412], False), ([503, 404], True)])
def test_a_delete_whose_answer_was_lost_counts_as_done_so_that_its_copy_is_kept(provider, statuses, is_gone):
    from obstore.store import S3Store

    for status in statuses:
        provider.will_send({}, status=status)
    login = {"access_key_id": "test", "secret_access_key": "test", "region": "us-east-1"}
    store = S3Store("tests", endpoint=provider.url, client_options={"allow_http": True}, **login)
    assert s3.delete_if(store, "ab/entry.rds", '"tag"') == is_gone
