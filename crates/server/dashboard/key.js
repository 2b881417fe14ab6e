// The API key for a server that asks for one. It lives in this tab alone.

import { find } from "./dom.js";

const form = find("#key");

export function keyHeaders() {
  const key = sessionStorage.getItem("key");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

export function askForKey(needed) {
  form.hidden = !needed;
}

export function onKey(then) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", form.elements.key.value.trim());
    form.reset();
    then();
  });
}
