"""Throughput against the number of users, as far as the time that the other stages left goes."""

from loads import Load

from .box import Box
from .race import rival_serving, rivals
from .shapes import Model, plain_model
from .speed import TIME_SHARE, prompt_speed, serving
from .workloads import Sizes, expected_seconds, pool_tokens, record_run

# About what a server takes to start.
OUR_START_SECONDS = 45
VLLM_START_SECONDS = 120


def curve(box: Box) -> None:
    if box.seconds_left() < OUR_START_SECONDS:
        return box.skip("the other stages took the time; run it alone with --stages curve")
    sizes = Sizes(box)
    model = plain_model(box)
    timed = []
    with serving(box, model, sizes.sweep[-1].users) as server:
        speeds = (box.card.bytes_per_second, prompt_speed(box, server, model))
        for load in [*sizes.short, *sizes.sweep]:
            if load.users * (load.prompt_len + load.output_len) > pool_tokens(server):
                box.note(f"{load.name} does not fit the KV pool")
            elif expected_seconds(load, model, *speeds) > TIME_SHARE * box.seconds_left():
                box.note(f"{load.name} does not fit the time that is left")
            else:
                record_run(box, model, load, load.tokens_per_second(server, model.tokens))
                timed.append(load)
    if "vLLM" in rivals(box.options) and (loads := [load for load in sizes.sweep if load in timed]):
        seconds = VLLM_START_SECONDS + sum(expected_seconds(load, model, *speeds) for load in loads)
        if seconds > box.seconds_left():
            return box.note("vLLM's curve does not fit the time that is left")
        with box.attempt("vLLM failed", is_ours=False):
            time_vllm(box, model, loads)


def time_vllm(box: Box, model: Model, loads: list[Load]) -> None:
    with rival_serving(box, "vLLM", model, Sizes(box).sweep[-1].users) as server:
        for load in loads:
            record_run(box, model, load, load.tokens_per_second(server, model.tokens), server="vLLM")
