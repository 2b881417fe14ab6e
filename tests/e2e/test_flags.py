import subprocess

import pytest
from harness import BINARY, ROOT, TINY, answer, refusal, serving


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--device cuda:0", "CUDA"),
        ("--quantization int3", "--quantization"),
        ("--allowed-origins example.com", "--allowed-origins"),
        ("--read-timeout 0", "--read-timeout"),
        ("--max-connections 16000000", "ulimit"),
        ("--max-model-len 2000", "1024"),
        ("--max-model-len 1000 --kv-cache-tokens 512", "--kv-cache-tokens"),
        ("--kv-cache-tokens 4000M", "--kv-cache-tokens"),
        ("--max-num-seqs 0", "--max-num-seqs"),
        ("--max-num-batched-tokens 0", "--max-num-batched-tokens"),
        ("--block-size 0", "--block-size"),
        ("--threads 0", "--threads"),
        ("--overload-status 500", "429 or 503"),
        ("--ttft-target 500", "such as 500ms"),
        ("--ttft-target 0s", "--ttft-target"),
        ("--ttft-target nans", "--ttft-target"),
        ("--tps-target 0", "--tps-target"),
        ("--tps-target inf", "--tps-target"),
        ("--hourly-cost cheap", "--hourly-cost"),
        ("--kv-offload-gb -1", "--kv-offload-gb"),
        ("--kv-offload-gb nan", "--kv-offload-gb"),
        ("--kv-offload-gb 1e-9", "too small for one KV block"),
        ("--kv-offload-gb 60000", "--kv-offload-gb"),
        ("--kv-offload-gb 1 --no-enable-prefix-caching", "cannot go with"),
        ("--keep-context 5", "--keep-context"),
        ("--profile fast", "reasoning"),
        ("--on-overload reject", "needs a target"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_start(flags, named):
    assert named in refusal(TINY, *flags.split())


def test_cargo_run_means_the_server():
    version = subprocess.run(
        ["cargo", "run", "--release", "--", "--version"], cwd=ROOT, capture_output=True, check=True
    )
    assert version.stdout.startswith(b"paceline ")


def test_bash_completes_a_flag():
    script = f"""source <('{BINARY}' completions bash)
    COMP_WORDS=(paceline serve --ttft) COMP_CWORD=2; _paceline paceline --ttft serve; echo "${{COMPREPLY[@]}}" """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "--ttft-target\n"


def test_a_port_that_is_taken_is_named(tiny):
    port = tiny.url.rsplit(":", 1)[1]
    assert f"cannot listen on 127.0.0.1:{port}" in refusal(TINY, "--port", port)


def test_the_seed_flag_repeats_a_run_of_requests_that_bring_none():
    def run():
        with serving(TINY, "--seed", 3) as server:
            return [answer(server.complete([1], temperature=1, ignore_eos=True)) for _ in range(2)]

    first, second = run()
    assert first != second and run() == [first, second]
