// Every URL is relative, so that the page also works behind a path prefix.

import { askForKey, keyHeaders } from "./key.js";

const PATIENCE_MS = 5000;

/** Throws the server's own message for a refusal. */
export async function call(path, options) {
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...keyHeaders() } });
  askForKey(response.status === 401);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

export async function getJson(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** The chunks of a streamed reply, as they arrive. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (partial + read.value).split("\n\n");
    partial = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
