#!/usr/bin/env python3
"""Set what `paceline plan` predicts beside what `paceline bench` then measures, for servers with different pasts."""

import argparse
import statistics
import sys
from collections import defaultdict

from client import paceline_command, running
from results import runs_of

TOLERANCE = 0.15
PASTS = {
    "just started": None,
    "other loads": ["--concurrency", "2", "--requests", "4", "--input-len", "700", "--output-len", "8"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `paceline serve`.")
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/paceline")
    parser.add_argument("--input-len", default="128")
    parser.add_argument("--output-len", default="64")
    parser.add_argument("--rounds", type=int, default=1)
    options, flags = parser.parse_known_args()
    load = ["--concurrency", "1,4,16", "--input-len", options.input_len, "--output-len", options.output_len]

    pairs: dict[tuple[str, int, str], list[tuple[float, float]]] = defaultdict(list)
    for past, earlier_load in list(PASTS.items()) * options.rounds:
        with running(paceline_command(options.binary, options.model, flags)) as server:
            if earlier_load:
                runs_of(options.binary, "bench", server, earlier_load)
            plans = {f"{past}, --no-probe": runs_of(options.binary, "plan", server, [*load, "--no-probe"])}
            plans[past] = runs_of(options.binary, "plan", server, load)
            measured = runs_of(options.binary, "bench", server, load)
            plans["this load, --no-probe"] = runs_of(options.binary, "plan", server, [*load, "--no-probe"])
        for name, predicted in plans.items():
            for plan, run in zip(predicted, measured, strict=True):
                users = run["concurrency"]
                pairs[name, users, "tokens/s"].append((plan["tokens_per_second"], run["tokens_per_second"]))
                pairs[name, users, "gap p50, ms"].append((plan["itl_ms"]["p50"], run["itl_ms"]["p50"]))

    print(f"{'the server has seen':28}{'users':>6}  {'figure':12}{'plan':>9}{'bench':>9}{'error':>8}")
    missed = False
    for (name, users, figure), rounds in sorted(pairs.items()):
        guess, truth = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"{name:28}{users:6}  {figure:12}{guess:9.1f}{truth:9.1f}{guess / truth - 1:+8.1%}")
        missed |= name in PASTS and abs(guess / truth - 1) > TOLERANCE
    if missed:
        sys.exit(f"a plan that probed the server is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
