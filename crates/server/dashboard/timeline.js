// One request from its arrival to its last token, in a dialog.

import { getJson } from "./api.js";
import { bands, dots, draw } from "./charts.js";
import { fact, find, html, segments } from "./dom.js";
import { count, dollars, number, time } from "./format.js";

const dialog = find("#timeline");
find("button", dialog).addEventListener("click", () => dialog.close());

/** A request that ended early spent the rest of its time in the phase that it had reached. */
export function phases({ queue_ms: queue, ttft_ms: ttft, total_ms: total }) {
  const [started, firstToken] = [queue ?? total, ttft ?? total];
  return [
    { name: "Queue", tone: "warn", from: 0, to: started },
    { name: "Prefill", tone: "third", from: started, to: firstToken },
    { name: "Decode", tone: "first", from: firstToken, to: total },
  ];
}

export async function openTimeline(id) {
  const content = find(".content", dialog);
  const request = await getJson(`stats/requests/${encodeURIComponent(id)}`).catch((error) => error);
  find("#timeline-title").textContent = id;
  content.replaceChildren();
  dialog.showModal();
  if (request instanceof Error) content.append(html("p", { class: "empty" }, request.message));
  else show(content, request);
}

function facts(request) {
  const all = [
    ["Tenant", request.tenant || null],
    ["Tier", request.tier],
    ["Outcome", request.outcome],
    ["On target", request.on_target === null ? null : request.on_target ? "yes" : "no"],
    ["Prompt tokens", `${count(request.prompt_tokens)} (${count(request.cached_tokens)} cached)`],
    ["Output tokens", count(request.output_tokens)],
    ["TTFT", time(request.ttft_ms)],
    ["Expected TTFT", request.expected_ttft_ms && time(request.expected_ttft_ms)],
    ["Tokens/s", number(request.tokens_per_second)],
    ["Waiting ahead", count(request.queue_ahead)],
    ["Preemptions", count(request.preemptions)],
    ["Cost", request.cost_usd && dollars(request.cost_usd)],
  ];
  return all.filter(([, value]) => value).map(([label, value]) => fact(label, value));
}

function show(content, request) {
  const spans = phases(request);
  const [gapChart, batchChart] = [html("div", { class: "chart" }), html("div", { class: "chart" })];
  content.append(
    html("dl", {}, ...facts(request)),
    html("div", { class: "bar" }, ...segments(spans.map(({ tone, from, to }) => [tone, to - from]))),
    html("dl", {}, ...spans.map(({ name, tone, from, to }) => fact(name, time(to - from), { mark: tone }))),
    html("p", { class: "caption" }, "Each token, and the gap before it"),
    gapChart,
    html("p", { class: "caption" }, "Sequences in its step"),
    batchChart,
  );
  const gaps = request.choices.flatMap(({ ms }) => ms.map((at, index) => [at, at - (ms[index - 1] ?? at)]));
  const batches = request.choices.flatMap(({ ms, batch }) => ms.map((at, index) => [at, batch[index]]));
  const total = request.total_ms;
  const x = { from: 0, to: total, ticks: [[0, "arrival"], [total / 2, time(total / 2)], [total, time(total)]] };
  const valuesOf = (points) => points.map(([, value]) => value);
  draw(gapChart, x, { values: valuesOf(gaps), format: time }, bands(spans), dots("first", gaps, 4));
  const sizes = { values: valuesOf(batches), format: number, least: 2 };
  draw(batchChart, x, sizes, bands(spans), dots("second", batches, 4));
}
