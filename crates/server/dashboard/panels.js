// The diagnosis and the cards of figures, each drawn from one answer of `/stats`.

import { columns, dots, draw, line, probes } from "./charts.js";
import { fact, find, html, key, segments } from "./dom.js";
import { compact, count, dollars, number, percent, time } from "./format.js";

const CAUSES = {
  healthy: ["Healthy", "good"],
  idle: ["Idle", "first"],
  queueing: ["Queueing", "bad"],
  long_prompts: ["Long prompts", "warn"],
  kv_cache_full: ["KV cache full", "bad"],
  batch_too_large: ["Batch too large", "warn"],
  draining: ["Draining", "warn"],
  stopped: ["Stopped", "bad"],
};
const SPENT_ON = [
  ["input", "Input", "third"],
  ["cached", "Cached input", "second"],
  ["output", "Output", "first"],
  ["idle", "Idle time", "quiet"],
];

export function showPanels(stats) {
  for (const show of [firstToken, userSpeed, throughput, load, spend, gaps, batches, cache]) show(stats);
}

/** Sets a card's large figures, as pairs of a value and its unit, and the small ones below them. */
function setFigures(card, figures, ...facts) {
  find(".figure", card).replaceChildren(...figures.flatMap(([value, unit]) => [value, html("small", {}, unit)]));
  find("dl", card)?.replaceChildren(...facts);
}

/** `met` is `null` while there is nothing to judge by. */
function setTarget(card, target, met) {
  const label = find(".target", card);
  const verdict = met === null ? "" : met ? "✓ " : "✕ ";
  label.textContent = target === null ? "no target" : `${verdict}target ${target}`;
  label.className = `target ${target === null || met === null ? "" : met ? "good" : "bad"}`;
}

/** Draws fields of the series over time. Each of `lines` is a field, its tone and its name. */
function history(card, { series }, y, lines, layer = line) {
  const pointsOf = (field) => series.points.map((point) => [-point.ago_s, point[field]]);
  const span = series.span_s;
  const x = { from: -span, to: 0, ticks: [[-span, span > 60 ? `${span / 60} min ago` : `${span} s ago`], [0, "now"]] };
  const values = lines.flatMap(([field]) => series.points.map((point) => point[field]));
  const readings = series.points.map((point) => ({
    from: Math.max(-span, -point.ago_s - series.step_s / 2),
    to: Math.min(0, -point.ago_s + series.step_s / 2),
    text: lines.map(([field, , name]) => `${name}: ${(y.exact ?? y.format)(point[field])}`).join("\n"),
  }));
  const layers = lines.map(([field, tone]) => layer(tone, pointsOf(field)));
  draw(find(".chart", card), x, { ...y, values }, ...layers, probes(readings));
}

export function showDiagnosis({ diagnosis: { cause, advice } }) {
  showBanner(...CAUSES[cause], advice);
}

export function showBanner(name, tone, advice) {
  find("#diagnosis").className = `card ${tone}`;
  find("#cause").textContent = name;
  find("#advice").textContent = advice;
}

function firstToken(stats) {
  const [card, { p50, p95, p99 }, goal] = [find("#ttft"), stats.ttft_ms, stats.targets.ttft_ms];
  setTarget(card, goal && time(goal), p95 === null ? null : p95 <= goal);
  setFigures(
    card,
    [[time(p50), "median"]],
    fact("p50", time(p50), { mark: "first" }),
    fact("p95", time(p95), { mark: "third" }),
    fact("p99", time(p99)),
  );
  const lines = [["ttft_p95_ms", "third", "p95"], ["ttft_p50_ms", "first", "p50"]];
  history(card, stats, { format: time, goal, least: 10 }, lines, dots);
}

function userSpeed(stats) {
  const card = find("#user-speed");
  const [{ p5, p50 }, goal] = [stats.user_tokens_per_second, stats.targets.tokens_per_second];
  const { goodput_ratio: onTarget, refused } = stats.requests;
  const refusals = refused && onTarget !== null ? ` (${count(refused)} refused)` : "";
  setTarget(card, goal && number(goal), p50 === null ? null : p50 >= goal);
  setFigures(
    card,
    [[number(p50), "tokens/s, median"]],
    fact("Slowest 5%", number(p5)),
    fact("Requests on target", percent(onTarget) + refusals),
  );
  const y = { format: compact, exact: number, goal, least: 10 };
  history(card, stats, y, [["user_tokens_per_second", "first", "Tokens/s"]]);
}

function throughput(stats) {
  const card = find("#throughput");
  setFigures(
    card,
    [[number(stats.tokens_per_second), "tokens/s"]],
    fact(stats.server.device === "cpu" ? "Per device" : "Per GPU", number(stats.tokens_per_second_per_gpu)),
    fact("Prompt tokens/s", number(stats.prompt_tokens_per_second)),
    fact("Busy", percent(1 - stats.time_ratio.idle)),
  );
  history(card, stats, { format: compact, exact: number, least: 10 }, [["tokens_per_second", "second", "Tokens/s"]]);
}

function load(stats) {
  const [card, { refused }] = [find("#load"), stats.requests];
  const mean = (field) => stats.series.points.reduce((sum, point, _, all) => sum + point[field] / all.length, 0);
  setFigures(
    card,
    [[count(stats.running), "running"], [count(stats.waiting), "waiting"]],
    fact("Mean running", number(mean("running")), { mark: "first" }),
    fact("Waiting", number(mean("waiting")), { mark: "warn" }),
    fact("Refused", count(refused), { tone: refused ? "bad" : "" }),
    ...(stats.preparing ? [fact("Preparing", count(stats.preparing))] : []),
  );
  history(card, stats, { format: number, least: 2 }, [["running", "first", "Running"], ["waiting", "warn", "Waiting"]]);
}

function spend({ spend: cost, time_ratio: shares }) {
  const card = find("#spend");
  setFigures(card, [cost ? [dollars(cost.per_hour), "an hour"] : ["–", "set --hourly-cost"]]);
  find(".bar", card).replaceChildren(...segments(SPENT_ON.map(([part, , tone]) => [tone, shares[part]])));
  const price = (part) =>
    cost && part === "idle" ? `${dollars(cost.per_hour * shares.idle)}/h` : dollars(cost?.per_million_tokens[part]);
  const rows = SPENT_ON.map(([part, name, tone]) =>
    html("tr", {}, html("td", {}, key(tone), name), html("td", {}, percent(shares[part])), html("td", {}, price(part))),
  );
  find("tbody", card).replaceChildren(...rows);
}

function gaps({ inter_token_ms: { p50, p99, max }, gaps: { bins, stall_ms: stallMs, stalls } }) {
  const card = find("#gaps");
  setFigures(
    card,
    [[time(p50), "median"]],
    fact("p99", time(p99)),
    fact("Longest", time(max)),
    fact(`Stalls ≥ ${time(stallMs)}`, count(stalls), { mark: "bad", tone: stalls ? "bad" : "" }),
  );
  const items = bins.map((bin, index) => ({
    from: index,
    to: index + 1,
    value: bin.count,
    tone: bin.from_ms >= stallMs ? "bad" : "first",
    text: `${time(bin.from_ms)} ${bin.to_ms === null ? "and more" : `to ${time(bin.to_ms)}`}: ${count(bin.count)}`,
  }));
  const every = Math.ceil(bins.length / 4);
  const ticks = bins.map((bin, index) => [index, time(bin.from_ms)]).filter(([index]) => index % every === 0);
  const y = { values: bins.map((bin) => bin.count), format: compact, least: 10 };
  draw(find(".chart", card), { from: 0, to: bins.length, ticks }, y, columns(items), probes(items));
}

function batches({ by_batch_size: sizes, targets }) {
  const [eachUser, allUsers] = document.querySelectorAll("#batches .chart");
  const largest = Math.max(4, sizes.at(-1)?.batch ?? 0);
  const ticks = [1, Math.ceil(largest / 2), largest].map((batch) => [batch, count(batch)]);
  const curve = (box, field, tone, goal) => {
    const points = sizes.map((size) => [size.batch, size[field]]);
    const readings = sizes.map((size) => ({
      from: size.batch - 0.5,
      to: size.batch + 0.5,
      text: `Batch of ${size.batch}: ${number(size[field])} tokens/s over ${count(size.steps)} steps`,
    }));
    const y = { values: points.map(([, rate]) => rate), format: compact, goal, least: 10 };
    draw(box, { from: 0.5, to: largest + 0.5, ticks }, y, line(tone, points), dots(tone, points), probes(readings));
  };
  curve(eachUser, "user_tokens_per_second", "first", targets.tokens_per_second);
  curve(allUsers, "tokens_per_second", "second");
}

function cache(stats) {
  const [card, kv] = [find("#cache"), stats.kv_cache];
  setFigures(
    card,
    [[percent(kv.usage_ratio), `of ${compact(kv.tokens)} tokens in use`]],
    fact("Prefix hits", percent(kv.prefix_hit_ratio)),
    fact("Tokens reused", count(kv.cached_tokens)),
    fact("Preempted", count(stats.requests.preemptions)),
  );
  history(card, stats, { format: percent, least: 0.02 }, [["kv_cache_usage_ratio", "third", "In use"]]);
}
