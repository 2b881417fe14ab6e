// A chat with the served model. The conversation lives in this page alone.

import { call, chunks } from "./api.js";
import { find, html } from "./dom.js";
import { count, number, time } from "./format.js";

const MAX_TOKENS = 512;

const [form, log] = [find("#chat form"), find("#messages")];
let conversation = [];
/** Cancels the reply that is streaming, if there is one. */
let streaming = null;

function figures({ ttft_ms: ttft, predicted_per_second: speed, predicted_n: tokens }) {
  return `TTFT ${time(ttft)} · ${number(speed)} tokens/s · ${count(tokens)} tokens`;
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function ask(question, signal) {
  const [earlier, turn] = [conversation, { role: "user", content: question }];
  const [text, footer] = [html("p", {}), html("footer", {}, "Waiting for the first token…")];
  log.append(html("p", { class: "message user" }, question), html("div", { class: "message reply" }, text, footer));
  log.scrollTop = log.scrollHeight;
  const messages = [...earlier, turn];
  const body = JSON.stringify({ messages, stream: true, max_tokens: MAX_TOKENS, user: "dashboard" });
  const headers = { "Content-Type": "application/json" };
  try {
    const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
    for await (const chunk of chunks(response)) {
      following(() => {
        text.append(chunk.choices[0]?.delta.content ?? "");
        footer.textContent = chunk.timings ? figures(chunk.timings) : "Streaming…";
      });
    }
  } catch (error) {
    footer.className = signal.aborted ? "warn" : "bad";
    following(() => footer.replaceChildren(signal.aborted ? "Stopped" : error.message));
  }
  if (text.textContent) earlier.push(turn, { role: "assistant", content: text.textContent });
}

async function submit(event) {
  event.preventDefault();
  const question = form.elements.message.value.trim();
  if (streaming) return streaming.abort();
  if (!question) return;
  form.reset();
  streaming = new AbortController();
  find("button", form).textContent = "Stop";
  await ask(question, streaming.signal);
  streaming = null;
  find("button", form).textContent = "Send";
}

export function startChat() {
  form.addEventListener("submit", submit);
  find("#forget").addEventListener("click", () => {
    streaming?.abort();
    conversation = [];
    log.replaceChildren();
  });
}
