// The table of recent requests.

import { find, html, segments } from "./dom.js";
import { clock, count, number, time } from "./format.js";
import { openTimeline, phases } from "./timeline.js";

function row(request) {
  const cell = (kind, ...content) => html("td", { class: kind }, ...content);
  const verdict = request.on_target === null ? "" : request.on_target ? "good" : "bad";
  const parts = segments(phases(request).map(({ tone, from, to }) => [tone, to - from]));
  const element = html(
    "tr",
    { "data-id": request.id },
    cell("", html("button", { type: "button", title: "Open its timeline" }, clock(request.arrived_unix_ms))),
    cell("text tenant", request.tenant || "–"),
    cell("text wide", request.tier),
    cell("wide", count(request.prompt_tokens)),
    cell("wide", count(request.output_tokens)),
    cell("", time(request.ttft_ms)),
    cell("", number(request.tokens_per_second)),
    cell(`text wide ${verdict}`, request.outcome, { good: ", on target", bad: ", missed" }[verdict] ?? ""),
    cell("text wide", html("div", { class: "bar" }, ...parts)),
  );
  element.addEventListener("click", () => openTimeline(request.id));
  return element;
}

/** Rows that are shown already stay in place, so that an update takes neither the focus nor a click. */
export function showRequests({ recent_requests: requests }) {
  const body = find("#requests tbody");
  const ids = new Set(requests.map((request) => request.id));
  const shown = new Set();
  for (const element of Array.from(body.rows)) {
    if (ids.has(element.dataset.id)) shown.add(element.dataset.id);
    else element.remove();
  }
  body.prepend(...requests.filter((request) => !shown.has(request.id)).map(row));
  find("#requests .empty").hidden = requests.length > 0;
}
