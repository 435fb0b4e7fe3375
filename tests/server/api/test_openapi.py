import sys

import httpx
import pytest

from tests.support.programs import run
from tests.support.samples import about


@pytest.mark.slow
def test_schemathesis_meets_no_server_error_and_no_answer_outside_the_schema(start_server, clean, tmp_path):
    server = start_server(clean)
    # Half the runs would otherwise stop at an unknown cache or a bad key.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.name" = "clean"\n"path.key" = "{about("xz")["key"]}"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    options = ["--checks", checks, "--max-examples", "15", "--seed", "1", "--phases", "coverage,fuzzing"]
    authorised = ["-H", f"Authorization: Bearer {server.token()}", "--suppress-health-check", "all"]
    done = run([*command, f"{server.url}/api/v1/openapi.json", *options, *authorised], cwd=tmp_path)
    paths = httpx.get(f"{server.url}/api/v1/openapi.json").json()["paths"]
    assert f"Tested: {sum(map(len, paths.values()))}" in done.stdout
    assert "Traceback" not in server.output
