// Polls `/stats` while the page is visible, and hands each answer to the parts that draw it.

import { getJson } from "./api.js";
import { startChat } from "./chat.js";
import { find } from "./dom.js";
import { onKey } from "./key.js";
import { showPanels } from "./panels.js";
import { showRequests } from "./requests.js";

const POLL_MS = 1000;

let latest = null;
let polls = 0;
let timer;

function show(stats) {
  const { model, device, dtype, quantization, version } = stats.server;
  document.title = `${model} · Paceline`;
  find("#model").textContent = model;
  find("#device").textContent = [device, quantization === "none" ? dtype : quantization, `v${version}`].join(" · ");
  showPanels(stats);
  showRequests(stats);
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  const turn = ++polls;
  const stats = await getJson(`stats?window=${find("#window").value}`).catch(() => null);
  // A change of window has started a newer poll meanwhile.
  if (turn !== polls) return;
  timer = setTimeout(poll, POLL_MS);
  find("#link").textContent = stats ? "Live" : "Offline";
  find("#link").className = stats ? "good" : "bad";
  find("main").classList.toggle("stale", !stats);
  latest = stats ?? latest;
  if (stats) show(stats);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

find("#theme").addEventListener("click", switchTheme);
find("#window").addEventListener("change", poll);
document.addEventListener("visibilitychange", poll);
window.addEventListener("resize", () => latest && showPanels(latest));
onKey(poll);
startChat();
poll();
