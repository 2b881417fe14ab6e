"""API keys, CORS, request ids and the log."""

import json
import subprocess

import anthropic
import openai
import pytest
from harness import BINARY, RIVERS, TINY, eventually, free_port, refusal, serving, started

BODY = {"prompt": "private words", "max_tokens": 1}
KEYS = ["sk-flag1", "sk-flag2", "sk-flag3", "sk-env1", "sk-env2", "sk-vllm,1", "sk-file1", "sk-file2"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_bytes(b"\xef\xbb\xbfsk-file1\r\n\r\n# for the team\r\n sk-file2 \r\n")
    flags = ["--api-key", *KEYS[:2], "--api-key", KEYS[2], "--api-key-file", folder / "keys", "--log-format", "json"]
    flags += ["--allowed-origins", '["https://example.com/"]', "--request-log", folder / "requests"]
    with serving(TINY, *flags, PACELINE_API_KEY="sk-env1, sk-env2", VLLM_API_KEY=KEYS[5]) as server:
        server.request_log = (folder / "requests").read_text
        yield server


def test_each_source_gives_keys_and_none_is_ever_shown(guarded):
    for key in KEYS:
        assert guarded.exchange("POST", "/v1/completions", BODY, Authorization=f"bearer {key}").status == 200
        assert guarded.exchange("GET", f"/v1/models?key={key}", x_api_key=key, X_Request_Id="last").status == 200
    for key in ["", "sk-flag", "sk-flag11", "SK-FLAG1", "# for the team", "sk-env1, sk-env2"]:
        refused = guarded.exchange("POST", "/v1/completions", BODY, Authorization=f"Bearer {key}")
        assert (refused.status, refused.getheader("WWW-Authenticate")) == (401, "Bearer") and "sk-" not in refused.text
    assert guarded.metric("paceline_requests_total", outcome="rejected") == 6
    stats = guarded.exchange("GET", "/stats", x_api_key=KEYS[0]).text
    eventually(lambda: guarded.log().count('"last"') == len(KEYS))
    for shown in [guarded.log(), guarded.request_log(), stats, guarded.request("/metrics")[1]]:
        assert "sk-" not in shown and "private" not in shown


def test_only_probes_scrapes_and_static_files_need_no_key(guarded):
    paths = json.loads(guarded.exchange("GET", "/openapi.json", x_api_key=KEYS[0]).text)["paths"]
    for path in [*paths, "/openapi.json", "/nothing", "/dashboard/../stats", "/health/", "//stats"]:
        for method in ["GET", "POST"] if path not in ("/health", "/metrics") else []:
            assert guarded.exchange(method, path).status == 401, path
    assert [guarded.request(path)[0] for path in ["/health", "/metrics", "/", "/dashboard/main.js"]] == [200] * 4


def test_each_client_understands_a_wrong_key_even_with_a_large_body(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.client.completions.create(model="m", prompt="a" * (8 << 20))
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=guarded.url, api_key="k").messages.create(model="m", messages=RIVERS, max_tokens=1)


def test_a_missing_secret_does_not_open_the_server(tmp_path):
    (tmp_path / "empty").write_text("# none yet\n")
    assert "--api-key-file" in refusal(TINY, "--api-key-file", tmp_path / "empty")
    assert "--api-key-file" in refusal(TINY, "--api-key-file", tmp_path / "missing")
    assert "--api-key" in refusal(TINY, "--api-key", "")
    assert "PACELINE_API_KEY" in refusal(TINY, PACELINE_API_KEY="")
    assert "put the model first" in refusal("--api-key", "sk-1", TINY)


def test_cors_is_off_unless_asked_for(guarded, tiny):
    def allowed(server, origin, method="OPTIONS"):
        response = server.exchange(method, "/v1/models", Origin=origin, Access_Control_Request_Method="GET")
        return response.getheader("Access-Control-Allow-Origin")

    ours = "https://example.com"
    assert allowed(guarded, ours) == allowed(guarded, ours, "GET") == ours
    assert [allowed(guarded, "https://example.org"), allowed(tiny, ours), allowed(tiny, ours, "GET")] == [None] * 3


def test_a_request_id_joins_the_reply_the_log_and_the_request_log(guarded):
    given = 'trace "7" \\ status=500'
    response = guarded.exchange("POST", "/v1/completions", BODY, x_api_key=KEYS[0], X_Request_Id=given)
    assert response.getheader("X-Request-Id") == given

    def line_of(text):
        return [line for line in map(json.loads, text.splitlines()) if line.get("request_id") == given]

    (logged,), (recorded,) = (eventually(lambda log=log: line_of(log())) for log in (guarded.log, guarded.request_log))
    assert (logged["status"], logged["path"]) == (200, "/v1/completions")
    assert logged["reply_id"] == recorded["id"] == json.loads(response.text)["id"]
    made = [guarded.exchange("GET", "/nothing", X_Request_Id=odd).getheader("X-Request-Id") for odd in ["é", "x" * 257]]
    assert len(set(made)) == 2 and all(len(id) == 32 for id in made)


def test_a_log_that_no_one_reads_holds_up_no_request():
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="k", timeout=30, max_retries=9)
    with started(BINARY, "serve", TINY, "--port", port, stderr=subprocess.PIPE):
        # More than a pipe holds.
        for _ in range(300):
            assert client.models.list(extra_headers={"X-Request-Id": "x" * 256}).data
