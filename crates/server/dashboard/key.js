// The API key for a server that asks for one. It lives in this tab alone.

import { find } from "./dom.js";

/** No key has any of these, and a browser refuses to send most of them. */
const FOREIGN = /[^!-~]/u;
/** Spaces and invisible characters, which come along when a key is copied from a document. */
const INVISIBLE = /^[\s\p{Cf}]+|\p{Cf}|[\s\p{Cf}]+$/gu;

const form = find("#key");
let key = sessionStorage.getItem("key") ?? "";

export function keyHeaders() {
  return key && !FOREIGN.test(key) ? { Authorization: `Bearer ${key}` } : {};
}

/** The status and its explanation, once the server has refused the page. */
export function keyProblem() {
  if (!key) return ["Key needed", "This server takes only requests with an API key. Enter one above."];
  const [foreign] = key.match(FOREIGN) ?? [];
  if (!foreign) return ["Wrong key", "The server does not take this API key. Enter another above."];
  const name = foreign.trim() ? `the character ${foreign}` : "a space";
  return ["Wrong key", `What you entered has ${name}, which no API key has. Enter the key alone, without quotes.`];
}

export function askForKey(needed) {
  const appears = needed && form.hidden;
  form.hidden = !needed;
  if (appears) form.elements.key.focus();
}

export function onKey(then) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    key = form.elements.key.value.replace(INVISIBLE, "").replace(/^Bearer\s+/i, "");
    sessionStorage.setItem("key", key);
    form.reset();
    then();
  });
}
