// What every view needs: elements, colours and units. Names reach the page only as text nodes.
"use strict";

/** el("a.link", {href}, "text", child) */
function el(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

/** Shows control characters and direction overrides instead of obeying them. */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return { "\n": "\\n", "\r": "\\r", "\t": "\\t" }[character] ?? (code.length > 2 ? "\\u" : "\\x") + code;
  });
}

function hash(text, seed = 2166136261) {
  for (let i = 0; i < text.length; i++) seed = Math.imul(seed ^ text.charCodeAt(i), 16777619);
  return seed >>> 0;
}

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const themeCache = new Map();
darkScheme.addEventListener("change", () => themeCache.clear());

function theme(name) {
  if (!themeCache.has(name)) {
    themeCache.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
  }
  return themeCache.get(name);
}

/** Calls `draw` before the next paint, once however often it is asked, and when the size or theme changes. */
function painter(element, draw) {
  let pending = false;
  const request = () => {
    if (pending) return;
    pending = true;
    requestAnimationFrame(() => {
      pending = false;
      if (element.clientWidth) draw();
    });
  };
  new ResizeObserver(request).observe(element);
  darkScheme.addEventListener("change", request);
  return request;
}

/** Clears a canvas and returns a context that draws sharply in CSS pixels. */
function blank(canvas, width, height) {
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) Object.assign(canvas, { width: across, height: down });
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  context.font = `12px ${theme("mono")}`;
  context.textBaseline = "middle";
  return context;
}

/** Cuts monospaced text to a number of characters. */
function shorten(text, room) {
  return text.length <= room ? text : room < 3 ? "" : text.slice(0, room - 1) + "…";
}

/** A file with the folder that it is in, unless that is the standard library's. */
function placeOf({ file, line }) {
  const path = file.split("/").slice(-2).join("/").replace(/^python3[.\dt]*\//, "");
  return path && path + (line ? `:${line}` : "");
}

function duration(microseconds) {
  const units = [[7.2e9, 3.6e9, "h"], [1.2e8, 6e7, "min"], [1e6, 1e6, "s"], [1e3, 1e3, "ms"], [0, 1, "µs"]];
  const [, size, unit] = units.find(([least]) => Math.abs(microseconds) >= least);
  return `${Number((microseconds / size).toPrecision(3))} ${unit}`;
}

const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const rate = (value) => value.toFixed(Math.abs(value) < 0.1 ? 3 : 2);
const signed = (value) => (value > 0 ? "+" : "−") + rate(Math.abs(value));

const tooltip = {
  element: el("div.tooltip", { hidden: true, role: "tooltip" }),

  show({ clientX, clientY }, title, ...lines) {
    const { element } = this;
    if (!element.isConnected) document.body.append(element);
    element.replaceChildren(
      el("strong", {}, printable(title)),
      ...lines.filter(Boolean).map((line) => el("div", {}, printable(line))),
    );
    element.hidden = false;
    const left = Math.min(clientX + 14, innerWidth - element.offsetWidth - 8);
    const below = clientY + 18 + element.offsetHeight < innerHeight;
    const top = below ? clientY + 18 : clientY - element.offsetHeight - 10;
    element.style.translate = `${Math.max(left, 0)}px ${Math.max(top, 0)}px`;
  },

  hide() {
    this.element.hidden = true;
  },
};

const swatch = (colour, label) => {
  const box = el("i");
  box.style.background = colour;
  return el("span.swatch", {}, box, label);
};
