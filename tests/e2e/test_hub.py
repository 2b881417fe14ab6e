"""Fetching a model, from a stand-in for the Hugging Face Hub."""

import subprocess
from pathlib import Path

import pytest
from harness import BINARY, DATA, TINY, eventually, refusal, scores, serving, started, together, variant
from huggingface_hub import hf_hub_download
from mock_hub import FIRST, SECOND, mock_hub

MODEL, WEIGHTS = "owner/tiny", "model.safetensors"


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path, TINY) as hub:
        yield hub


def downloads(hub):
    return [file for method, file in hub.asked if method == "GET"]


def test_a_gated_model_needs_its_token_once_and_then_no_network(hub):
    hub.token = "hf_secret"
    message = refusal(MODEL, **hub.variables, HF_TOKEN="hf_wrong")
    assert "HF_TOKEN" in message and "hf_wrong" not in message
    assert "HF_HUB_OFFLINE" in refusal(MODEL, **hub.variables | {"HF_HUB_OFFLINE": "1"})
    with serving(MODEL, **hub.variables, HF_TOKEN=hub.token) as server:
        assert hub.token not in server.log()
    hub.asked.clear()
    for offline in "01":
        with serving(MODEL, **hub.variables | {"HF_HUB_OFFLINE": offline}):
            assert hub.asked == []
    cached = hf_hub_download(MODEL, WEIGHTS, cache_dir=hub.cache, local_files_only=True)
    assert Path(cached).read_bytes() == (TINY / WEIGHTS).read_bytes()


def test_what_python_has_cached_is_used_and_what_it_has_not_is_fetched(hub):
    for file in ["config.json", "tokenizer.json", WEIGHTS]:
        hf_hub_download(MODEL, file, cache_dir=hub.cache, endpoint=hub.url)
    hub.asked.clear()
    with serving(MODEL, **hub.variables):
        assert set(downloads(hub)) == {"tokenizer_config.json", "generation_config.json"}


def test_a_download_that_breaks_or_stalls_goes_on_where_it_was(hub, tiny, tmp_path):
    hub.faults["GET", WEIGHTS] = ["cut", "stall in the body"]
    with serving(
        MODEL, "--download-dir", tmp_path / "chosen", **hub.variables | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}
    ) as server:
        assert scores(server) == scores(tiny) and list(tmp_path.glob(f"chosen/**/{WEIGHTS}"))
    assert len(hub.ranges) == 2 and 0 < hub.ranges[0] < hub.ranges[1]


def test_a_hub_that_takes_no_ranges_is_asked_from_the_start_but_not_for_ever(hub, tiny):
    hub.takes_ranges, hub.faults["GET", WEIGHTS] = False, ["cut"] * 7
    assert f"cannot fetch {WEIGHTS}" in refusal(MODEL, **hub.variables)
    with serving(MODEL, **hub.variables) as server:
        assert scores(server) == scores(tiny) and not hub.faults["GET", WEIGHTS]


def test_a_start_that_was_killed_in_a_download_leaves_nothing_broken(hub, tiny):
    hub.faults["GET", WEIGHTS] = ["stall in the body"]
    with started(BINARY, "serve", MODEL, "--port", 0, env=hub.variables, stderr=subprocess.DEVNULL):
        eventually(lambda: ("GET", WEIGHTS) in hub.asked and list(hub.cache.glob("**/*.incomplete")))
    assert "HF_HUB_OFFLINE" in refusal(MODEL, **hub.variables | {"HF_HUB_OFFLINE": "1"})
    with serving(MODEL, **hub.variables) as server:
        assert scores(server) == scores(tiny)


def test_servers_that_start_together_share_one_download(hub, tiny):
    def start(_):
        with serving(MODEL, **hub.variables) as server:
            return scores(server)

    hub.delay = 0.05
    assert together(start, range(4)) == [scores(tiny)] * 4
    assert WEIGHTS in downloads(hub) and len(downloads(hub)) == len(set(downloads(hub)))


def test_passing_faults_are_waited_out_as_long_as_the_hub_asks(hub):
    hub.faults["HEAD", "config.json"] = ["stall"]
    hub.faults["HEAD", "tokenizer.json"] = [(429, {"Retry-After": "1"})]
    hub.faults["HEAD", WEIGHTS] = [(503, {})]
    hub.faults["GET", WEIGHTS] = [(429, {"RateLimit": '"resolvers";r=0;t=1'})]
    with serving(MODEL, **hub.variables | {"HF_HUB_ETAG_TIMEOUT": "1"}) as server:
        assert "timed out" in server.start_log and "429" in server.start_log
    assert not any(hub.faults.values())
    for request in [("HEAD", "tokenizer.json"), ("GET", WEIGHTS)]:
        first, second = hub.times[request][:2]
        assert second - first >= 1


def test_a_wait_of_hours_is_named_and_not_waited_out(hub):
    hub.faults["HEAD", "config.json"] = [(429, {"Retry-After": "86400"})]
    assert "429" in refusal(MODEL, **hub.variables)


def test_cached_files_are_served_when_the_hub_stalls(hub):
    for file in ["config.json", "tokenizer.json", WEIGHTS]:
        hf_hub_download(MODEL, file, cache_dir=hub.cache, endpoint=hub.url)
    hub.faults["HEAD", "config.json"] = ["stall"] * 2
    with serving(MODEL, **hub.variables | {"HF_HUB_ETAG_TIMEOUT": "1"}) as server:
        assert "that are cached" in server.start_log and len(hub.faults["HEAD", "config.json"]) == 1


def test_a_branch_that_moves_does_not_mix_two_commits(hub, tiny):
    hub.commits[SECOND] = DATA / "tiny-qwen3"
    hub.after_first_answer = lambda: hub.branches.update(main=SECOND)
    with serving(MODEL, **hub.variables) as server:
        assert hub.branches["main"] == SECOND and scores(server) == scores(tiny)
    assert [folder.name for folder in hub.cache.glob("*/snapshots/*")] == [FIRST]
    assert [ref.read_text() for ref in hub.cache.glob("*/refs/main")] == [FIRST]


@pytest.mark.parametrize("revision", ["refs/pr/1", FIRST])
def test_a_revision_is_fetched_and_then_found_offline(hub, revision):
    hub.branches = {"refs/pr/1": FIRST}
    for offline in "01":
        with serving(MODEL, "--revision", revision, **hub.variables | {"HF_HUB_OFFLINE": offline}):
            assert hf_hub_download(MODEL, WEIGHTS, revision=revision, cache_dir=hub.cache, local_files_only=True)


def test_what_is_missing_is_named(hub):
    assert 'has no revision "v9"' in refusal(MODEL, "--revision", "v9", **hub.variables)
    assert "--revision" in refusal(MODEL, "--revision", "../x", **hub.variables)
    hub.faults["HEAD", "config.json"] = [(404, {"X-Error-Code": "RepoNotFound"}), (403, {"X-Error-Code": "GatedRepo"})]
    assert "check the name" in refusal(MODEL, **hub.variables)
    assert "is gated" in refusal(MODEL, **hub.variables)


def test_without_xet_large_files_come_from_the_storage_which_gets_no_token(hub, tiny, tmp_path):
    with mock_hub(tmp_path, TINY) as storage:
        hub.storage, hub.token = storage.url, "hf_secret"
        with serving(MODEL, **hub.variables, HF_HUB_DISABLE_XET="1", HF_TOKEN=hub.token) as server:
            assert scores(server) == scores(tiny)
        assert storage.asked == [("GET", WEIGHTS)] and storage.tokens == {None}
    assert not any("xet" in file for _, file in hub.asked)


def test_an_adapter_is_never_passed_over_in_silence(hub, tmp_path):
    hub.commits[FIRST] = folder = variant(TINY, tmp_path / "model")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for model in [folder, MODEL, MODEL]:
        with serving(model, **hub.variables) as server:
            assert "adapter_config.json" in server.start_log and "not applied" in server.start_log
    (folder / "config.json").unlink()
    for model in [folder, "owner/adapter"]:
        assert "adapter_config.json" in refusal(model, **hub.variables)


def test_vllms_flags_give_the_token_and_another_revisions_tokenizer(hub, tmp_path):
    hub.commits = {FIRST: variant(TINY, tmp_path / "weights"), SECOND: TINY}
    (tmp_path / "weights" / "tokenizer.json").unlink()
    hub.token = "hf_secret"
    with serving(MODEL, "--hf-token", hub.token, "--tokenizer-revision", SECOND, **hub.variables) as server:
        assert hub.token not in server.log() and downloads(hub).count(WEIGHTS) == 1
