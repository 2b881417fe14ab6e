// A chat with the served model. The conversation lives in this page alone.

import { chunks, post } from "./api.js";
import { find, html } from "./dom.js";
import { count, number, time } from "./format.js";

const MAX_TOKENS = 2048;
/** Old turns are left out until this share of the context is free for the reply. */
const REPLY_SHARE = 0.25;

const form = find("#chat form");
const log = find("#messages");
const sendButton = find("#send");
const stopButton = find("#stop");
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

/** The latest of `messages` that fit the model's context, and the tokens that are left for a reply. */
async function fit(messages, signal) {
  const { count: tokens, max_model_len: context } = await (await post("tokenize", { messages }, signal)).json();
  const room = context - tokens;
  if (messages.length > 1 && room < Math.min(MAX_TOKENS, REPLY_SHARE * context)) return fit(messages.slice(2), signal);
  if (room < 1) throw new Error(`This takes ${count(tokens)} tokens, and the model's context is ${count(context)}.`);
  return { messages, maxTokens: Math.min(MAX_TOKENS, room) };
}

/** Adds a question and an empty reply to the log, and returns the reply's parts. */
function addExchange(question) {
  const thoughts = html("div", {});
  const thinking = html("details", { open: "", hidden: "" }, html("summary", {}, "Thinking"), thoughts);
  const answer = html("p", {});
  const footer = html("footer", {}, "Waiting for the first token…");
  const reply = html("div", { class: "message reply" }, thinking, answer, footer);
  log.append(html("p", { class: "message user" }, question), reply);
  log.scrollTop = log.scrollHeight;
  const note = (text) => following(() => footer.before(html("div", { class: "caption" }, text)));
  return { thinking, thoughts, answer, footer, note };
}

async function ask(question, signal) {
  const earlier = conversation;
  const turn = { role: "user", content: question };
  const { thinking, thoughts, answer, footer, note } = addExchange(question);
  try {
    const { messages, maxTokens } = await fit([...earlier, turn], signal);
    const forgotten = earlier.splice(0, earlier.length + 1 - messages.length);
    if (forgotten.length > 0) note("The oldest messages no longer fit the context, so the model does not see them.");
    const body = { messages, stream: true, max_tokens: maxTokens, user: "dashboard" };
    for await (const chunk of chunks(await post("v1/chat/completions", body, signal))) {
      const { delta, finish_reason: ending } = chunk.choices[0] ?? {};
      following(() => {
        thoughts.append(delta?.reasoning_content ?? "");
        if (delta?.reasoning_content?.trim()) thinking.hidden = false;
        answer.append(delta?.content ?? "");
        footer.textContent = chunk.timings ? figures(chunk.timings) : "Streaming…";
      });
      if (ending === "length") note(`Cut off at the limit of ${count(maxTokens)} tokens.`);
    }
  } catch (error) {
    footer.className = signal.aborted ? "warn" : "bad";
    following(() => footer.replaceChildren(signal.aborted ? "Stopped" : error.message));
  }
  if (answer.textContent) earlier.push(turn, { role: "assistant", content: answer.textContent });
}

function setStreaming(controller) {
  streaming = controller;
  sendButton.hidden = streaming !== null;
  stopButton.hidden = streaming === null;
}

/** During a reply, Enter leaves the next question in its field. */
async function submit(event) {
  event.preventDefault();
  const question = form.elements.message.value.trim();
  if (streaming || !question) return;
  form.reset();
  form.elements.message.focus();
  setStreaming(new AbortController());
  await ask(question, streaming.signal);
  setStreaming(null);
}

export function startChat() {
  form.addEventListener("submit", submit);
  stopButton.addEventListener("click", () => {
    streaming?.abort();
    form.elements.message.focus();
  });
  find("#forget").addEventListener("click", () => {
    streaming?.abort();
    conversation = [];
    log.replaceChildren();
  });
}
