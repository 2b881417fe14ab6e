// The table of the latest requests and the slowest of the window.

import { find, html, segments } from "./dom.js";
import { clock, count, number, time } from "./format.js";
import { openTimeline, phases } from "./timeline.js";

const VERDICTS = new Map([[true, ["good", ", on target"]], [false, ["bad", ", missed"]], [null, ["", ""]]]);

const outcome = (request) => request.outcome + VERDICTS.get(request.on_target)[1];
const opener = (unixMs) => html("button", { type: "button", title: "Open its timeline" }, clock(unixMs));
const asText = (text) => text || "–";

/** A column sorts by its `value`. The first click puts the latest, the largest or the slowest on top. */
const COLUMNS = [
  { name: "Arrived", value: (request) => request.arrived_unix_ms, show: opener },
  { name: "Tenant", kind: "text tenant wide", value: (request) => request.tenant, show: asText, rising: true },
  { name: "Tier", kind: "text wide", value: (request) => request.tier, show: asText, rising: true },
  { name: "Prompt", kind: "wide", value: (request) => request.prompt_tokens, show: count },
  { name: "Output", kind: "wide", value: (request) => request.output_tokens, show: count },
  { name: "TTFT", value: (request) => request.ttft_ms, show: time },
  { name: "Total", value: (request) => request.total_ms, show: time },
  { name: "Tokens/s", value: (request) => request.tokens_per_second, show: number, rising: true },
  { name: "Outcome", kind: "text outcome wide", value: outcome, show: asText, rising: true },
];

const body = find("#requests tbody");
const headers = COLUMNS.map(header);
let requests = [];
let order = { column: COLUMNS[0], rising: false };

find("#requests thead tr").prepend(...headers);

function header(column) {
  const button = html("button", { type: "button", title: "Sort by this column" }, column.name);
  const element = html("th", { class: column.kind?.replace("tenant", "") ?? "" }, button);
  element.addEventListener("click", () => {
    order = { column, rising: order.column === column ? !order.rising : (column.rising ?? false) };
    showRows();
    find("#requests .scroll").scrollTop = 0;
  });
  return element;
}

function row(request) {
  const cells = COLUMNS.map(({ kind = "", value, show }) => html("td", { class: kind }, show(value(request))));
  const parts = segments(phases(request).map(({ tone, from, to }) => [tone, to - from]));
  const bar = html("td", { class: "text wide" }, html("div", { class: "bar" }, ...parts));
  const element = html("tr", { "data-id": request.id, "data-tone": VERDICTS.get(request.on_target)[0] }, ...cells, bar);
  element.addEventListener("click", () => openTimeline(request.id));
  return element;
}

/** A figure that was not measured comes last in either direction. */
function compare(first, second) {
  const [a, b] = [first, second].map(order.column.value);
  if (a === null || b === null) return (a === null) - (b === null);
  const difference = typeof a === "string" ? a.localeCompare(b) : a - b;
  return order.rising ? difference : -difference;
}

/** Rows that are shown already are not moved without need, so that an update takes neither the focus nor a click. */
function showRows() {
  const ids = new Set(requests.map((request) => request.id));
  const shown = new Map();
  for (const element of Array.from(body.rows)) {
    if (ids.has(element.dataset.id)) shown.set(element.dataset.id, element);
    else element.remove();
  }
  const sorted = requests.toSorted((a, b) => compare(a, b) || b.arrived_unix_ms - a.arrived_unix_ms);
  for (const [index, request] of sorted.entries()) {
    const element = shown.get(request.id) ?? row(request);
    if (body.rows[index] !== element) body.insertBefore(element, body.rows[index] ?? null);
  }
  const direction = order.rising ? "ascending" : "descending";
  headers.forEach((element, index) => (element.ariaSort = COLUMNS[index] === order.column ? direction : null));
  find("#requests .empty").hidden = requests.length > 0;
}

export function showRequests({ recent_requests: recent, slowest_requests: slowest }) {
  requests = [...new Map([...recent, ...slowest].map((request) => [request.id, request])).values()];
  showRows();
}
