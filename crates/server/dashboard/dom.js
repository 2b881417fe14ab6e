// Builds elements. Strings always become text nodes, so nothing that a client sent can turn into markup.

export const find = (selector, within = document) => within.querySelector(selector);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** The dot that ties a label to a mark of the same tone. */
export const key = (tone) => html("i", { class: `key ${tone}` });

/** One entry of a `dl`. `mark` is the tone of its line in a chart, and `tone` that of its value. */
export function fact(label, value, { mark, tone = "" } = {}) {
  return html("div", {}, html("dt", {}, mark ? key(mark) : "", label), html("dd", { class: tone }, value));
}

/** The parts of a `.bar`, from pairs of a tone and a size. */
export function segments(parts) {
  const total = parts.reduce((sum, [, size]) => sum + size, 0);
  return parts
    .filter(([, size]) => size > 0)
    .map(([tone, size]) => {
      const segment = html("span", { class: tone });
      segment.style.width = `${(100 * size) / total}%`;
      return segment;
    });
}
