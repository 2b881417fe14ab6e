// Charts in SVG, drawn at the size of their box so that text is never stretched.

import { svg } from "./dom.js";

const MARGIN = { left: 44, right: 4, top: 6, bottom: 18 };
const LABEL_CHAR_WIDTH = 6;

/** The least round number that is not below `value`, and whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((digit) => digit * power >= value * (1 - 1e-9));
}

/**
 * Replaces the chart in `box`.
 * `x` has `from`, `to` and `ticks`, which are pairs of a position and a label.
 * `y` has the `values` that must fit, their `format`, and optionally a `goal` to mark and the `least` height.
 * Each of `layers` is a function from the scales to elements.
 */
export function draw(box, x, y, ...layers) {
  const { clientWidth: width, clientHeight: height } = box;
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const highest = roundUp(y.values.reduce((most, value) => Math.max(most, value), Math.max(y.goal ?? 0, y.least ?? 1)));
  const scale = {
    x: (value) => left + ((value - x.from) / (x.to - x.from || 1)) * (right - left),
    y: (value) => bottom - (value / highest) * (bottom - top),
    top,
    bottom,
  };
  const rule = (kind, value) =>
    svg("line", { class: kind, x1: left, x2: right, y1: scale.y(value), y2: scale.y(value) });
  const label = (at, baseline, anchor, text) => svg("text", { x: at, y: baseline, "text-anchor": anchor }, text);
  const anchor = (at) => (at === x.from ? "start" : at === x.to ? "end" : "middle");
  const levels = [0, highest / 2, highest];
  const parts = [
    ...levels.map((level) => rule("grid", level)),
    ...levels.map((level) => label(left - 6, scale.y(level) + 3.5, "end", level ? y.format(level) : "0")),
    ...x.ticks.map(([at, text]) => label(scale.x(at), height - 3, anchor(at), text)),
    ...(y.goal ? [rule("goal", y.goal)] : []),
    ...layers.flatMap((layer) => layer(scale)),
  ];
  box.replaceChildren(svg("svg", { width, height, "aria-hidden": true }, ...parts));
}

const position = (scale, [x, y]) => `${scale.x(x).toFixed(1)},${scale.y(y).toFixed(1)}`;

/** A dot for each of `points` that has a value. */
export const dots =
  (tone, points, size = 5) =>
  (scale) => {
    const path = points.filter(([, y]) => y !== null).map((point) => `M${position(scale, point)}h0`);
    const marks = svg("path", { class: `line ${tone}`, d: path.join("") });
    marks.style.strokeWidth = size;
    return [marks];
  };

/** A shaded line through `points`, broken wherever a value is `null`. */
export const line = (tone, points) => (scale) => {
  const runs = [[]];
  for (const point of points) {
    if (point[1] === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length > 0).flatMap((run) => {
    if (run.length === 1) return dots(tone, run, 4)(scale);
    const path = `M${run.map((point) => position(scale, point)).join("L")}`;
    const area = `${path}V${scale.bottom}H${scale.x(run[0][0])}Z`;
    return [svg("path", { class: `area ${tone}`, d: area }), svg("path", { class: `line ${tone}`, d: path })];
  });
};

/** Each of `items` has `from`, `to`, `value` and `tone`. Any value above zero stays visible. */
export const columns = (items) => (scale) =>
  items.filter(({ value }) => value > 0).map(({ from, to, value, tone }) => {
    const height = Math.max(3, scale.bottom - scale.y(value));
    const width = Math.max(1, scale.x(to) - scale.x(from) - 2);
    const corner = { x: scale.x(from) + 1, y: scale.bottom - height };
    return svg("rect", { class: `mark ${tone}`, ...corner, width, height, rx: 1.5 });
  });

function strip(scale, kind, { from, to }, ...children) {
  const size = { width: Math.max(0, scale.x(to) - scale.x(from)), height: Math.max(0, scale.bottom - scale.top) };
  return svg("rect", { class: kind, x: scale.x(from), y: scale.top, ...size }, ...children);
}

/** Shades the stretch from `from` to `to` of each of `items` in its `tone`. */
export const bands = (items) => (scale) => items.map((item) => strip(scale, `area ${item.tone}`, item));

/** Writes the `text` of each of `items` beside the point `at`, unless an earlier one is in the way. */
export const labels = (tone, items) => (scale) => {
  const taken = [];
  return items.flatMap(({ at, text }) => {
    const width = LABEL_CHAR_WIDTH * text.length;
    const [x, y] = [scale.x(at[0]), Math.max(scale.y(at[1]) + 3.5, scale.top + 9)];
    const left = x - 6 - width < MARGIN.left ? x + 6 : x - 6 - width;
    if (taken.some((other) => Math.abs(other.y - y) < 12 && left < other.right && other.left < left + width)) return [];
    taken.push({ left, right: left + width, y });
    const place = left > x ? { x: x + 6 } : { x: x - 6, "text-anchor": "end" };
    return [svg("text", { class: `label ${tone}`, y, ...place }, text)];
  });
};

/** Shows the `text` of each of `items` while the pointer is between its `from` and `to`. */
export const probes = (items) => (scale) =>
  items.map((item) => strip(scale, "probe", item, svg("title", {}, item.text)));
