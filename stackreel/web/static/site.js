// The page of `stackreel web`. Every control changes the URL, and `render` makes the page match it.
"use strict";

const $ = (id) => document.getElementById(id);
const POINTS = 480;
const askers = { overview: new Asker(), service: new Asker(), marks: new Asker(), view: new Asker() };
let state = readState();
let refreshed = now();
let shown = null; // [since, until] of the timeline
let renders = 0;

function go(changes) {
  const address = addressOf({ ...state, ...changes });
  if (address !== addressOf(state)) history.pushState(null, "", address);
  render();
}

function remember(changes) {
  Object.assign(state, changes);
  history.replaceState(null, "", addressOf(state));
}

/** A selection also fixes the window, so that the address means the same tomorrow. */
function select(range, which, more = {}) {
  const pinned = range && state.window ? { window: formatRange(shown) } : {};
  const view = which === "baseline" && range ? { view: "diff" } : {};
  go({ [which]: formatRange(range), ...pinned, ...view, ...more });
}

function zoomIn() {
  if (parseRange(state.range)) go({ window: state.range, range: "" });
}

function zoomOut() {
  if (!shown) return;
  const [since, until] = shown;
  const length = (until - since) * 3;
  const end = Math.min(until + length / 3, Math.max(until, refreshed));
  const wider = [Math.max(0, end - length), end];
  go({ window: page.live ? formatRange(wider) : "", range: state.range || formatRange(shown) });
}

function pickRow(row) {
  if (state.by === "process") go({ view: "flame", pid: String(row.pid) });
  else if (state.by === "thread") go({ view: "flame", pid: String(row.pid), thread: row.name });
  else go({ view: "flame", zoom: "", search: state.by === "task" ? "" : row.name });
}

const flame = new FlameGraph($("flame"), remember);
const diffFlame = new FlameGraph($("diff-flame"), remember);
const lanes = new Lanes($("lanes"), ({ pid, tid }) => {
  go({ view: "flame", mode: "wall", pid: String(pid), thread: String(tid), zoom: "" });
});
const timeline = new Timeline($("timeline"), {
  select,
  zoom: zoomIn,
  mark({ kind, start, end }) {
    const margin = Math.max((end - start) / 10, SECOND / 20);
    select([start - margin, end + margin], "range", { mode: kind === "gc" ? "cpu" : "wall", zoom: "" });
  },
});

function addChoices(id, key, labels, more = () => ({})) {
  const button = ([value, label]) => el("button", { value, onclick: () => go({ [key]: value, ...more() }) }, label);
  $(id).append(...Object.entries(labels).map(button));
}

function setUp() {
  const refresh = () => {
    refreshed = now();
    return { range: "", baseline: "" };
  };
  addChoices("views", "view", VIEWS);
  addChoices("modes", "mode", MODES);
  addChoices("windows", "window", Object.fromEntries(Object.keys(WINDOWS).map((name) => [name, name])), refresh);
  $("windows").hidden = !page.live;
  $("refresh").hidden = !page.live;
  $("refresh").onclick = () => go({ ...refresh(), window: state.window in WINDOWS ? state.window : DEFAULTS.window });
  $("source").textContent = printable(page.title);
  $("legend").append(...activityLegend(Timeline.CHARTS.flatMap(({ parts }) => parts)));
  $("by").append(...GROUPS.map((group) => new Option(`by ${group}`, group)));
  $("export").append(new Option("Export…", ""), ...page.exports.map((format) => new Option(format)));
  $("service").onchange = ({ target }) => go({ service: target.value, pid: "", thread: "", zoom: "" });
  $("by").onchange = ({ target }) => go({ by: target.value });
  for (const key of ["idle", "fold"]) $(key).onchange = ({ target }) => go({ [key]: target.checked ? "1" : "" });
  $("export").onchange = download;
  $("zoom-in").onclick = zoomIn;
  $("zoom-out").onclick = zoomOut;
  addEventListener("popstate", render);
}

function showControls() {
  for (const [id, key] of [["views", "view"], ["modes", "mode"], ["windows", "window"]]) {
    for (const button of $(id).children) button.ariaPressed = button.value === state[key];
  }
  const chip = (key) =>
    el("button", { title: "Remove", onclick: () => go({ [key]: "" }) }, printable(`${key} ${state[key]}  ×`));
  $("filters").replaceChildren(...["pid", "thread"].filter((key) => state[key]).map(chip));
  $("modes").hidden = state.view === "lanes";
  $("by").hidden = state.view !== "table";
  $("by").value = state.by;
  $("idle").parentElement.hidden = state.mode !== "wall" || state.view === "lanes";
  $("fold").parentElement.hidden = state.view !== "flame";
  for (const key of ["idle", "fold"]) $(key).checked = Boolean(state[key]);
  $("zoom-in").disabled = !parseRange(state.range);
  $("zoom-out").disabled = !state.window;
  const hint = state.view === "diff" ? "Drag for after, Shift-drag for before." : "Drag across it, or click a mark.";
  $("hint").textContent = hint;
  document.title = printable(`${state.service || page.title} · Stackreel`);
}

/** Null for all of a file. */
function windowAsked() {
  return state.window in WINDOWS ? [refreshed - WINDOWS[state.window] * SECOND, refreshed] : parseRange(state.window);
}

function selectionOf(range) {
  const pids = state.pid.split(",").filter(Boolean).map(Number);
  const [since, until] = range ?? [];
  return { service: state.service, pids, thread: state.thread, mode: state.mode, since, until };
}

/** Without a baseline a diff compares with the time just before, or else the window's two halves. */
function ranges() {
  const range = parseRange(state.range);
  if (state.view !== "diff") return { range };
  const middle = Math.round((shown[0] + shown[1]) / 2);
  const after = range ?? [middle, shown[1]];
  return { range: after, baseline: parseRange(state.baseline) ?? [Math.max(0, 2 * after[0] - after[1]), after[0]] };
}

function showServices(services, coverage) {
  const cores = (name) => services[name].cpu.reduce((sum, time) => sum + time, 0) / (coverage.last - coverage.first);
  const names = Object.keys(services).sort((a, b) => cores(b) - cores(a));
  const options = names.map((name) => new Option(printable(`${name}  ·  ${rate(cores(name))} cores`), name));
  if (state.service && !names.includes(state.service)) options.push(new Option(printable(state.service), state.service));
  $("service").replaceChildren(new Option("All services", ""), ...options);
  $("service").value = state.service;
}

/** One service, or several summed, as rates. */
function timelineData({ start, step, services, coverage }, names) {
  const sum = (column) => {
    const sums = Object.values(services)[0][column].map(() => 0);
    for (const name of names) services[name][column].forEach((time, bin) => (sums[bin] += time));
    const length = (bin) =>
      Math.min(coverage.last, start + (bin + 1) * step) - Math.max(coverage.first, start + bin * step);
    return sums.map((time, bin) => time && time / Math.max(length(bin), step / 4));
  };
  const series = Object.fromEntries(Timeline.CHARTS.flatMap(({ parts }) => parts).map((part) => [part, sum(part)]));
  series.cpu = series.cpu.map((cores, bin) => Math.max(0, cores - series.gc[bin]));
  return { start, step, series, covered: sum("sampled"), marks: [], gaps: coverage.gaps };
}

async function loadOverview() {
  const asked = windowAsked();
  const [since, until] = asked ?? [];
  const options = { points: POINTS, marks: false };
  const ask = (asker, service) => asker.ask("series", { selection: { service, since, until }, options });
  let answer = await ask(askers.overview, "");
  showServices(answer.services, answer.coverage);
  const { first, last } = answer.coverage;
  // A young recording fills the timeline instead of huddling at its end.
  const extent = !asked ? [first, last] : state.window in WINDOWS ? [Math.max(since, first), until] : asked;
  const isName = Object.hasOwn(answer.services, state.service);
  if (state.service && !isName) answer = await ask(askers.service, state.service);
  return [extent, timelineData(answer, isName ? [state.service] : Object.keys(answer.services))];
}

/** They take longer than the charts, which do not wait for them. */
async function loadMarks() {
  const [since, until] = windowAsked() ?? [];
  const question = { selection: { service: state.service, since, until }, options: { points: 1 } };
  return (await askers.marks.ask("series", question)).marks;
}

function summarize(amount, { coverage, idle }) {
  const processes = `${coverage.processes} ${coverage.processes === 1 ? "process" : "processes"}`;
  const gaps = coverage.gaps.slice(0, 1).map(({ reason }) => `gap: ${reason}`);
  const hidden = idle && !state.idle ? `${duration(idle)} idle hidden` : "";
  const parts = [amount, hidden, processes, `${Math.round(coverage.share * 100)}% covered`, ...gaps];
  $("summary").title = $("summary").textContent = printable(parts.filter(Boolean).join(" · "));
}

function describeTime(total, { coverage, mode }) {
  if (!total) throw new Error(`there is no ${MODES[mode]} time in this range; try another mode`);
  const unit = mode === "cpu" ? "cores" : "s/s";
  return `${duration(total)}, ${rate(total / (coverage.last - coverage.first))} ${unit}`;
}

const VIEWERS = {
  flame(answer) {
    summarize(describeTime(answer.graph.total[0], answer), answer);
    flame.show(answer.graph, state);
  },
  table(answer) {
    summarize(describeTime(answer.total.time, answer), answer);
    const more = answer.more && el("p.summary", {}, `and ${answer.more} smaller`);
    $("table").replaceChildren(el("div.scroller", {}, topTable(answer, pickRow), more));
  },
  lanes(answer) {
    summarize(`${answer.threads} threads`, answer);
    lanes.show(answer);
  },
  diff(answer) {
    const { before, after, change, unit } = answer;
    summarize(`${rate(before.total)} → ${rate(after.total)} ${unit} (${change ? signed(change) : "within noise"})`, after);
    $("changes").replaceChildren(changeTable(answer, (row) => go({ search: row.function, zoom: "" })));
    diffFlame.show(answer.graph, state);
  },
};

function askForView() {
  const { range, baseline } = ranges();
  const selection = selectionOf(range ?? windowAsked());
  const idle = Boolean(state.idle);
  const [name, options] = {
    flame: ["flame", { idle, fold_libraries: Boolean(state.fold) }],
    table: ["top", { idle, by: state.by, limit: 300 }],
    lanes: ["lanes", {}],
    diff: ["diff", { idle }],
  }[state.view];
  return askers.view.ask(name, { selection, options, baseline: baseline && selectionOf(baseline) });
}

function showView(view, message = "") {
  for (const name of Object.keys(VIEWS)) $(name).hidden = name !== view;
  $("message").hidden = !message;
  // The advice after the semicolon is about the command line when it names an option.
  $("message").textContent = printable(message.replace(/;[^;]*--(since|until)[^;]*$/, "; choose another time"));
  if (message) $("summary").textContent = "";
}

function showTimeline(extent, data) {
  shown = extent;
  const selected = ranges();
  const chosen = Object.keys(selected).filter((which) => state[which]);
  $("range").textContent = describeRange(selected.range ?? shown);
  timeline.show({ ...data, since: shown[0], until: shown[1] }, selected, chosen);
}

async function render() {
  const turn = ++renders;
  const [overview, main] = [$("overview"), document.querySelector("main")];
  const ifCurrent = (work) => (result) => turn === renders && work(result);
  state = readState();
  tooltip.hide();
  showControls();
  overview.ariaBusy = main.ariaBusy = true;

  const charts = loadOverview();
  const drawn = charts.then(
    ifCurrent((loaded) => showTimeline(...loaded)),
    ifCurrent(() => windowAsked() && showTimeline(windowAsked(), Timeline.EMPTY)),
  );
  // Only a diff needs the timeline's extent, for its default ranges.
  const viewed = (state.view === "diff" ? drawn.then(() => charts) : Promise.resolve())
    .then(ifCurrent(askForView))
    .then(ifCurrent((answer) => (showView(state.view), VIEWERS[state.view](answer))))
    .catch(ifCurrent((error) => showView(null, error.message)))
    .then(ifCurrent(() => (main.ariaBusy = false)));
  const marked = charts
    .then(ifCurrent(loadMarks))
    .then(ifCurrent((marks) => timeline.mark(marks)))
    .then(ifCurrent(() => ($("trouble").textContent = "")))
    .catch(ifCurrent((error) => ($("trouble").textContent = printable(error.message.split(";")[0]))));
  await Promise.all([viewed, marked]);
  if (turn === renders) overview.ariaBusy = false;
}

const EXTENSIONS = { folded: "folded", pprof: "pb.gz", speedscope: "speedscope.json", perfetto: "trace.json", reel: "reel" };

async function download({ target }) {
  const format = target.value;
  target.value = "";
  try {
    const range = ranges().range ?? shown;
    const response = await request(format, { selection: selectionOf(range) });
    const name = `${state.service || "all"}-${formatRange(range).slice(0, 19)}Z`.replace(/[^\w-]/g, "");
    const href = URL.createObjectURL(await response.blob());
    el("a", { href, download: `${name}.${EXTENSIONS[format]}` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    $("summary").textContent = printable(error.message);
  }
}

setUp();
showServices({}, {});
render();
