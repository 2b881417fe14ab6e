"""The dashboard in Chromium."""

import contextlib
import os
import re
import shutil

import pytest
from harness import SMOLLM2, TINY, serving
from playwright.sync_api import expect, sync_playwright

MARKUP = """<img src=x onerror="document.title='broken'"><b id=planted>'&amp;"""
# Without these, Chromium calls its maker's hosts at every start.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the dashboard's tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def marked():
    """A server with markup in its model's name and in a tenant's."""
    flags = ["--served-model-name", MARKUP, "--ttft-target", "100s", "--tps-target", 0.01, "--hourly-cost", 2.5]
    with serving(TINY, *flags) as server:
        server.complete([9] * 40, max_tokens=25, ignore_eos=True, user=MARKUP)
        yield server


@contextlib.contextmanager
def dashboard(browser, server, prefix="", errors=(), **options):
    """Open the page, and check afterwards that it logged only `errors` and asked for nothing outside `prefix`."""
    base, logged, asked = f"{server.url}{prefix}/", [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and logged.append(message.text))
        page.on("pageerror", lambda error: logged.append(str(error)))
        page.on("request", lambda request: asked.append(request.url))
        if prefix:
            page.route(
                "**", lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, "")))
            )
        page.goto(base)
        expect(page.locator("#link")).to_have_text("Live")
        yield page
        # Without the route, a poll behind the prefix would find nothing there.
        while_routed = logged.copy()
        page.unroute_all(behavior="ignoreErrors")
    assert [text for text in while_routed if not any(error in text for error in errors)] == []
    assert [url for url in asked if not url.startswith(base)] == []


def test_behind_a_prefix_it_shows_the_figures_and_a_timeline_and_markup_stays_text(browser, marked):
    (request,) = marked.json("/stats")["recent_requests"]
    with dashboard(browser, marked, prefix="/behind/a/proxy") as page:
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator("#cause")).to_have_text(re.compile("Idle|Healthy"))
        expect(page.locator("#ttft .target")).to_have_text("✓ target 100 s")
        expect(page.locator("#spend .figure")).to_contain_text("$2.50")
        expect(page.locator("#requests .tenant")).to_have_text(MARKUP)
        speed = page.locator("#user-speed .figure").inner_text().partition("tokens")[0].replace(",", "")
        assert float(speed) == pytest.approx(request["tokens_per_second"], rel=0.01)

        page.locator("#requests tbody tr").click()
        timeline = page.locator("#timeline")
        expect(timeline).to_be_visible()
        for text in (request["id"], MARKUP, "Queue", "Prefill", "Decode"):
            expect(timeline).to_contain_text(text)
        assert timeline.locator("path.first").get_attribute("d").count("M") == 25
        assert page.locator("#planted, img[src=x]").count() == 0 and page.title() == f"{MARKUP} · Paceline"


def test_it_fits_a_phone_and_follows_the_theme(browser, marked):
    with dashboard(browser, marked, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
        page.locator("#theme").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 248)")


def test_it_says_when_the_server_is_out_of_reach_and_recovers(browser, marked):
    with dashboard(browser, marked, errors=["ERR_INTERNET_DISCONNECTED"]) as page:
        page.context.set_offline(True)
        page.locator("#window").select_option("10s")
        expect(page.locator("#link")).to_have_text("Offline")
        page.get_by_label("Message").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".reply footer.bad")).to_be_visible()
        page.context.set_offline(False)
        page.locator("#window").select_option("15m")
        expect(page.locator("#link")).to_have_text("Live")
        expect(page.locator("#load svg")).to_contain_text("15 min ago")


def test_the_chat_streams_a_real_reply_and_shows_its_timings(browser):
    question = "What is the capital of France?"
    greedy = {"temperature": 0, "max_tokens": 12}
    with serving(SMOLLM2) as server, dashboard(browser, server) as page:
        page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | greedy))
        page.get_by_label("Message").fill(question)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".reply footer")).to_contain_text("TTFT")
        expect(page.locator(".reply p")).to_contain_text("Paris")
        expect(page.locator("#requests .tenant")).to_have_text("dashboard")

        (request,) = server.json("/stats")["recent_requests"]
        figures = page.locator(".reply footer").inner_text().replace(",", "")
        ttft, unit, speed, tokens = re.fullmatch(r"TTFT (\S+) (m?s) · (\S+) tokens/s · (\d+) tokens", figures).groups()
        assert float(ttft) * (1 if unit == "ms" else 1000) == pytest.approx(request["ttft_ms"], rel=0.01)
        assert (float(speed), int(tokens)) == (
            pytest.approx(request["tokens_per_second"], rel=0.01),
            request["output_tokens"],
        )


def test_it_asks_for_the_key_of_a_server_that_has_one(browser):
    with serving(TINY, "--api-key", "sesame") as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#link")).to_have_text("Live")
        expect(page.get_by_label("API key")).to_be_hidden()
