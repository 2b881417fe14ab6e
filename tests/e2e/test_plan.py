"""`paceline plan` from a server, and from what was saved of one."""

import json

import pytest
from harness import TINY, serving
from measuring import bench, paceline
from mock_server import mocking

LOAD = "--concurrency 1,4 --requests 8 --input-len 32 --output-len 8"


def test_a_server_its_stats_and_a_result_give_plans_shaped_like_bench(tiny, tmp_path):
    measured, _ = bench(tiny.url, LOAD)
    (tmp_path / "bench.json").write_text(json.dumps(measured))
    (tmp_path / "stats.json").write_text(json.dumps(tiny.json("/stats")), encoding="utf-8-sig")
    for source in [["--url", tiny.url], [tmp_path / "bench.json"], [tmp_path / "stats.json"]]:
        plan, text = paceline("plan", LOAD, *source)
        assert plan["prediction"] and not measured["prediction"] and "(prediction)" in text
        assert plan.keys() == measured.keys() and plan["runs"][0].keys() == measured["runs"][0].keys()
        assert [(run["concurrency"], run["output_tokens"]) for run in plan["runs"]] == [(1, 64), (4, 64)]


def test_another_server_cannot_be_planned():
    with mocking() as mock:
        assert "only a Paceline server" in paceline("plan", "--url", mock.url, status=1)[1]
    assert not mock.exchanges


@pytest.mark.slow
def test_the_advised_flags_start_a_server(tiny):
    flags = "--input-len 32 --output-len 8 --ttft-target 1s --traffic 100000 --hourly-cost 2 --url"
    plan, _ = paceline("plan", flags, tiny.url)
    assert [run["utilization"] for run in plan["runs"]] == [0.5, 0.7, 0.9, 0.95]
    (capacity,) = plan["capacity"]
    (fleet,) = capacity["fleets"]
    assert fleet["dollars_per_hour"] == 2 * fleet["replicas"]
    with serving(TINY, *capacity["advice"]["serve_flags"].split()) as advised:
        assert advised.request("/health")[0] == 200
