"""What a steady decode step costs, by the simulator's counters."""

import json
from collections import Counter

import pytest
from harness import SIMULATED, TINY, serving

pytestmark = pytest.mark.usefixtures("cuda_build")
STEPS = 10


class Log:
    def __init__(self, path):
        self.path, self.seen = path, 0

    def new_lines(self):
        lines = self.path.read_text().splitlines()[self.seen :]
        self.seen += len(lines)
        return [json.loads(line) for line in lines]


def decode_steps(tmp_path, config, users, context, *flags):
    """The calls and kernels of STEPS steps from the middle of a reply."""
    (tmp_path / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    kernels, calls = Log(tmp_path / "kernels"), Log(tmp_path / "calls")
    flags = ["--load-format", "dummy", "--max-num-seqs", 32, "--max-num-batched-tokens", 256, *flags]
    with serving(
        tmp_path, *flags, binary=SIMULATED, GPU_SIM_REPORT=str(kernels.path), GPU_SIM_CALLS=str(calls.path)
    ) as server:

        def run(max_tokens):
            server.complete([5] * context, n=users, max_tokens=max_tokens, ignore_eos=True, temperature=1, top_p=0.9)
            return calls.new_lines(), kernels.new_lines()

        # Two replies from a warm prefix cache differ only by their numbers of steady steps.
        _, (short_calls, short_kernels), (long_calls, long_kernels) = run(3), run(3), run(3 + STEPS)
    counts = [Counter((call["call"], call.get("waits", False)) for call in log) for log in (long_calls, short_calls)]
    assert not counts[1] - counts[0]
    return counts[0] - counts[1], long_kernels[len(short_kernels) :]


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_size", "users", "context"),
    [(4, 2, 64, 1, 33), (4, 2, 64, 1, 705), (4, 1, 128, 3, 289), (8, 1, 256, 1, 545), (2, 2, 80, 20, 145)],
)
def test_a_steady_decode_step(tmp_path, query_heads, kv_heads, head_size, users, context):
    layers = 4
    heads = {"num_attention_heads": query_heads, "num_key_value_heads": kv_heads, "head_dim": head_size}
    calls, kernels = decode_steps(tmp_path, heads | {"num_hidden_layers": layers}, users, context)

    assert calls["cuGraphLaunch", False] == STEPS
    assert {call: count for (call, waits), count in calls.items() if waits} == {"cuEventSynchronize": STEPS}
    assert not [call for call, _ in calls if "Alloc" in call or "Free" in call]
    names = Counter(kernel["kernel"] for kernel in kernels)
    assert names["embed"] == names["choose"] == STEPS
    # Beside the layers: the embedding, the rotations and the last norm, and outside the graph the head and sampling.
    assert sum(kernel["in_graph"] for kernel in kernels) == len(kernels) - 2 * STEPS <= (10 * layers + 3) * STEPS

    attention = [kernel for kernel in kernels if kernel["kernel"].startswith("attention")]
    total = {key: sum(kernel[key] for kernel in attention) for key in attention[0] if "bytes" in key or key == "mma"}
    keys = sum(range(context + 3, context + 3 + STEPS))
    needed = layers * users * keys * 2 * kv_heads * head_size * 2
    assert needed <= total["global_bytes_read"] <= 1.1 * needed and total["mma"] > 0
    assert total["global_bytes_read"] >= 0.9 * total["global_sector_bytes_read"]
    assert {kernel["kernel"] for kernel in kernels if kernel["bank_conflicts"]} == set()


def test_enforce_eager_launches_no_graph(tmp_path):
    calls, kernels = decode_steps(tmp_path, {}, 1, 17, "--enforce-eager")
    assert calls["cuLaunchKernel", False] == len(kernels) > 0 and not any(kernel["in_graph"] for kernel in kernels)
