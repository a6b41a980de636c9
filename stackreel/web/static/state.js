// The view, kept in the URL's fragment, and the questions to the server.
"use strict";

const page = JSON.parse(document.getElementById("page").textContent);

// The recording's clock is the server's, which is not the browser's at the far end of a tunnel.
const skew = Math.round(page.now / 1000) - Date.now();
const now = () => (Date.now() + skew) * 1000;

const WINDOWS = { "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800 };
const VIEWS = { flame: "Flame graph", table: "Table", lanes: "Threads", diff: "Diff" };
const MODES = { cpu: "CPU", wall: "Wall", gil: "GIL" };
const GROUPS = ["function", "line", "package", "thread", "process", "task"];

/** `window` is what the timeline shows, `range` what is selected in it, and `baseline` a diff's before. */
const DEFAULTS = {
  service: "",
  pid: "",
  thread: "",
  window: page.live ? "15m" : "",
  range: "",
  baseline: "",
  view: "flame",
  mode: "cpu",
  by: "function",
  idle: "",
  fold: "",
  zoom: "",
  search: "",
};

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = Object.fromEntries(Object.entries(DEFAULTS).map(([key, value]) => [key, given.get(key) ?? value]));
  const choices = { view: Object.keys(VIEWS), mode: Object.keys(MODES), by: GROUPS };
  for (const [key, known] of Object.entries(choices)) if (!known.includes(state[key])) state[key] = DEFAULTS[key];
  if (!Object.hasOwn(WINDOWS, state.window) && !parseRange(state.window)) state.window = DEFAULTS.window;
  return state;
}

function addressOf(state) {
  const given = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key]);
  return `#${new URLSearchParams(given)}`.replaceAll("%3A", ":");
}

function parseRange(text) {
  const range = text.split("..").map((moment) => Date.parse(moment) * 1000);
  return range.length === 2 && range[0] < range[1] ? range : null;
}

function formatRange(range) {
  return range ? range.map((time) => new Date(time / 1000).toISOString()).join("..") : "";
}

async function request(name, question, signal) {
  const address = `${name}?${encodeURIComponent(JSON.stringify(question))}`;
  const response = await fetch(address, { signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("`stackreel web` no longer answers; start it again");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** Asks one question at a time. The same question again gets the same answer, and another cancels it. */
class Asker {
  ask(name, question) {
    const key = JSON.stringify([name, question]);
    if (key !== this.key) {
      this.controller?.abort();
      this.controller = new AbortController();
      this.key = key;
      this.answer = request(name, question, this.controller.signal).then((response) => response.json());
      this.answer.catch(() => this.key === key && (this.key = null));
    }
    return this.answer;
  }
}
