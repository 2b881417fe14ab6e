"""What the tests of the CUDA build share: the simulator's logs, and the comparison with transformers and the CPU."""

import json

import seeded
from harness import DATA, serving
from reference import distance, tiny_batch, tiny_distance, tiny_request

# The lead under which tokens may part, and the mean distance of log-probabilities.
USUAL, FP8 = (0.25, 0.05), (0.6, 0.15)
SCORED = {"logprobs": 0, "ignore_eos": True, "return_token_ids": True}


class Log:
    """The file of `GPU_SIM_REPORT` or `GPU_SIM_CALLS`."""

    def __init__(self, path):
        self.path, self.seen = path, 0

    def new_lines(self):
        lines = self.path.read_text().splitlines()[self.seen :]
        self.seen += len(lines)
        return [json.loads(line) for line in lines]


def cases_of(name):
    return json.loads((DATA / f"tiny-{name}" / "reference.json").read_text())["cases"]


def assert_matches(case, reply, tolerances):
    (tie, allowed), (choice,) = tolerances, reply["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    same = [ours == theirs for ours, theirs in zip(tokens, case["output_ids"], strict=True)]
    agreed, start = [*same, False].index(False), len(logprobs) - len(tokens)
    assert all(same) or case["lead_over_second"][agreed] < tie, case["name"]
    assert distance(logprobs[start:][:agreed], case["logprobs"][:agreed]) < allowed, case["name"]
    assert not start or distance(logprobs[1:start], case["prompt_logprobs"]) < allowed, case["name"]


def assert_agrees_with_the_cpu(server, folder, flags, prompt, max_tokens):
    """The CPU scores the GPU's tokens, so that a tie that falls the other way does not end the comparison."""
    (ours,) = server.complete(prompt, max_tokens=max_tokens, echo=True, **SCORED)["choices"]
    with serving(folder, *flags, "--dtype", "float32") as cpu:
        (theirs,) = cpu.complete(prompt + ours["token_ids"], max_tokens=0, echo=True, logprobs=0)["choices"]
    _, allowed = FP8 if "fp8" in flags else USUAL
    assert distance(*(choice["logprobs"]["token_logprobs"][1:] for choice in (ours, theirs))) < allowed


def tiny_model(name):
    """The folder of a tiny checkpoint, whether it is stored or drawn from a seed."""
    return DATA / f"tiny-{name}" if (DATA / f"tiny-{name}").is_dir() else seeded.folder(name)


def assert_reference_holds(server, name, count=3):
    """In a batch, and then the last case from the prefix cache."""
    cases = json.loads((tiny_model(name) / "reference.json").read_text())["cases"][:count]
    tie, usual = FP8 if "fp8" in name or "mixed" in name else USUAL
    replies = tiny_batch(server.json, cases)
    warm = server.complete(**tiny_request(cases[-1], score_prompt=False))
    for case, reply in zip([*cases, cases[-1]], [*replies, warm], strict=True):
        allowed = max(0.08, 2.5 * case["bfloat16_distance"]) if "bfloat16_distance" in case else usual
        assert tiny_distance(case, reply, tie) < allowed, case["name"]
    return warm
