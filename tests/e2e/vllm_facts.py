"""What tests/data/vllm says of vLLM's flags and metrics."""

from harness import DATA


def vllm_rows(name):
    return [line.split() for line in (DATA / "vllm" / name).read_text().splitlines() if not line.startswith("#")]
