// The flame graph, root on top. Only the rows in view and the boxes wide enough to see are drawn.
"use strict";

class FlameGraph {
  static ROW = 20;
  static THINNEST = 1.5;
  static ORIGINS = { own: "your code", library: "libraries", other: "not Python" };

  /** `onchange` gets {zoom, search}, the same that `show` takes. */
  constructor(container, onchange) {
    this.onchange = onchange;
    this.input = el("input", { type: "search", placeholder: "Search functions and files  ( / )" });
    this.input.ariaLabel = "Search";
    this.matched = el("output.matched");
    this.reset = el("button.reset", { hidden: true, onclick: () => this.zoom(0) }, "Reset zoom");
    this.legend = el("span.legend");
    this.canvas = el("canvas", { tabIndex: 0, role: "img" });
    this.outline = el("div.outline", { hidden: true });
    this.sheet = el("div.sheet", {}, this.canvas, this.outline);
    this.scroller = el("div.scroller", {}, this.sheet);
    container.classList.add("flame");
    container.append(el("div.toolbar", {}, this.input, this.matched, this.reset, this.legend), this.scroller);
    this.repaint = painter(this.scroller, () => this.tree && this.draw());
    this.listen(container);
  }

  listen(container) {
    const { canvas, input } = this;
    this.scroller.onscroll = this.repaint;
    canvas.onpointermove = (event) => this.point(this.nodeAt(event), event);
    canvas.onpointerleave = canvas.onblur = () => this.point(-1);
    canvas.onclick = (event) => {
      const node = this.nodeAt(event);
      if (node < 0) return;
      this.zoom(node);
      this.point(this.nodeAt(event), event);
    };
    canvas.onkeydown = (event) => this.steer(event);
    input.oninput = () => {
      this.search(input.value);
      this.report();
    };
    input.onkeydown = (event) => {
      if (event.key !== "Enter" || !this.hits.length) return;
      this.zoom(this.hits[(this.hits.indexOf(this.root) + 1) % this.hits.length]);
    };
    addEventListener("keydown", (event) => {
      if (!container.clientWidth || event.target.matches("input, select")) return;
      if (event.key === "Escape") this.zoom(0);
      if (event.key === "/") {
        event.preventDefault();
        input.select();
      }
    });
  }

  show(graph, { zoom = "", search = "" }) {
    if (graph !== this.tree?.graph) {
      this.tree = new CallTree(graph);
      this.largestChange = (graph.change ?? []).reduce((most, change) => Math.max(most, Math.abs(change)), 0);
      const kinds = this.tree.isDiff ? { more: "more", less: "less", same: "within noise" } : FlameGraph.ORIGINS;
      const swatches = Object.entries(kinds).map(([kind, label]) => swatch(`var(--${kind})`, label));
      this.legend.replaceChildren(...swatches);
    }
    this.input.value = search;
    this.search(search);
    this.setRoot(Math.max(0, this.tree.key.indexOf(parseInt(zoom, 36))));
  }

  report() {
    this.onchange({ zoom: this.root ? this.tree.key[this.root].toString(36) : "", search: this.input.value });
  }

  zoom(node) {
    this.setRoot(node);
    this.report();
  }

  setRoot(node) {
    const { scroller, tree } = this;
    this.root = node;
    this.point(-1);
    this.reset.hidden = !node;
    this.sheet.style.height = `${tree.rowsBelow(node) * FlameGraph.ROW}px`;
    const top = tree.graph.depth[node] * FlameGraph.ROW - scroller.scrollTop;
    if (top < 0 || top > scroller.clientHeight * 0.75) scroller.scrollTop += top - 3 * FlameGraph.ROW;
    this.repaint();
  }

  search(text) {
    const { tree } = this;
    const { total } = tree.graph;
    const wanted = text.trim().toLowerCase();
    const matches = ({ name, file }) => `${name} ${file}`.toLowerCase().includes(wanted);
    this.marked = wanted ? tree.functions.map(matches) : null;
    this.hits = wanted ? tree.outermost(this.marked).sort((a, b) => total[b] - total[a]) : [];
    const sum = this.hits.reduce((sum, node) => sum + total[node], 0);
    const places = `${this.hits.length} ${this.hits.length === 1 ? "place" : "places"}`;
    this.matched.value = !wanted ? "" : sum ? `${percent(sum, total[0])} in ${places}` : "no match";
    this.repaint();
  }

  /** Left edge and width in pixels. The zoomed node's callers span the whole width. */
  box(node) {
    const { left, graph } = this.tree;
    const width = this.scroller.clientWidth;
    if (node <= this.root) return [0, width];
    const scale = width / graph.total[this.root];
    return [(left[node] - left[this.root]) * scale, graph.total[node] * scale];
  }

  nodeAt({ offsetX, offsetY }) {
    const { tree, root } = this;
    const row = Math.floor((offsetY + this.scroller.scrollTop) / FlameGraph.ROW);
    if (row < tree.graph.depth[root]) return tree.ancestors(root)[row] ?? -1;
    const place = tree.left[root] + (offsetX / this.scroller.clientWidth) * tree.graph.total[root];
    for (let node = root; node < tree.end[root]; ) {
      const inside = tree.left[node] <= place && place < tree.left[node] + tree.graph.total[node];
      if (inside && tree.graph.depth[node] === row) return node;
      node = inside ? node + 1 : tree.end[node];
    }
    return -1;
  }

  steer(event) {
    const { tree, scroller } = this;
    const node = this.pointed < 0 ? this.root : this.pointed;
    const siblings = node > this.root ? tree.children(tree.parent[node]) : [node];
    const next = {
      ArrowUp: Math.max(tree.parent[node], 0),
      ArrowDown: node < this.root ? this.root : tree.children(node)[0],
      ArrowLeft: siblings[siblings.indexOf(node) - 1],
      ArrowRight: siblings[siblings.indexOf(node) + 1],
      Enter: node,
    }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (event.key === "Enter") this.zoom(node);
    const bottom = (tree.graph.depth[next] + 1) * FlameGraph.ROW;
    const inView = Math.max(scroller.scrollTop, bottom - scroller.clientHeight);
    scroller.scrollTop = Math.min(inView, bottom - FlameGraph.ROW);
    const { left, top } = scroller.getBoundingClientRect();
    this.point(next, { clientX: left + this.box(next)[0], clientY: top + bottom - scroller.scrollTop - 12 });
  }

  point(node, position) {
    this.pointed = node;
    this.outline.hidden = node < 0;
    this.canvas.style.cursor = node < 0 ? "" : "pointer";
    if (node < 0) return tooltip.hide();
    const [x, wide] = this.box(node);
    this.outline.style.translate = `${Math.round(x)}px ${this.tree.graph.depth[node] * FlameGraph.ROW}px`;
    this.outline.style.width = `${Math.round(wide) - 1}px`;
    const lines = this.describe(node);
    this.canvas.ariaLabel = lines.join(", ");
    tooltip.show(position, ...lines);
  }

  describe(node) {
    const { tree } = this;
    const { line, total, before, change, unit } = tree.graph;
    const { name, file } = tree.at(node);
    const place = file && `${file}:${line[node]}`;
    if (tree.isDiff) {
      const [from, to] = [before[node], total[node] - before[node]].map((value) => rate(value / 1e6));
      const verdict = change[node] ? signed(change[node] / 1e6) : "within noise";
      return [name, place, `${from} → ${to} ${unit}  (${verdict})`];
    }
    const amount = (time) => `${duration(time)}  (${percent(time, total[0])})`;
    return [name, place, `total ${amount(total[node])}`, `self  ${amount(tree.own[node])}`];
  }

  colour(node) {
    const { tree } = this;
    if (this.marked?.[tree.graph.function[node]]) return theme("match");
    if (tree.isDiff) {
      const change = tree.graph.change[node];
      if (!change) return theme("same");
      const strength = Math.round(3 * Math.sqrt(Math.abs(change) / this.largestChange));
      return theme(`${change > 0 ? "more" : "less"}-${Math.max(strength, 1)}`);
    }
    return theme(tree.at(node).shade);
  }

  draw() {
    const { tree, root } = this;
    const { ROW, THINNEST } = FlameGraph;
    const { depth, total } = tree.graph;
    const { clientWidth: width, clientHeight, scrollTop } = this.scroller;
    const height = Math.min(clientHeight, this.sheet.clientHeight);
    const context = blank(this.canvas, width, height);
    const character = context.measureText("0").width;
    const scale = width / total[root];

    const fill = (colour, x, y, wide) => {
      const [left, right] = [Math.round(x), Math.round(x + wide)];
      context.fillStyle = colour;
      context.fillRect(left, y, right - left - (wide > 4 ? 1 : 0), ROW - 1);
    };

    const paint = (node, x, wide) => {
      const y = depth[node] * ROW - scrollTop;
      if (y <= -ROW) return;
      const faded = node < root || (this.marked && !this.marked[tree.graph.function[node]]);
      context.globalAlpha = faded ? 0.45 : 1;
      fill(this.colour(node), x, y, wide);
      const room = Math.floor((wide - 7) / character);
      if (room < 3) return;
      const { name, file } = tree.at(node);
      context.globalAlpha = faded ? 0.7 : 1;
      context.fillStyle = theme("box-text");
      context.fillText(shorten(name, room), x + 4, y + ROW / 2);
      const place = room > name.length + 6 && printable(placeOf({ file, line: tree.graph.line[node] }));
      if (!place || name.length + place.length + 2 > room) return;
      context.globalAlpha *= 0.6;
      context.fillText(place, x + 4 + (name.length + 2) * character, y + ROW / 2);
    };

    for (const node of tree.ancestors(root)) paint(node, 0, width);
    for (let node = root; node < tree.end[root]; ) {
      const [x, y] = [(tree.left[node] - tree.left[root]) * scale, depth[node] * ROW - scrollTop];
      if (y >= height) {
        node = tree.end[node];
      } else if (total[node] * scale >= THINNEST || node === root) {
        paint(node, x, total[node] * scale);
        node++;
      } else {
        // Siblings come heaviest first, so one pale box stands for this one and all that follow.
        const parent = tree.parent[node];
        context.globalAlpha = 0.6;
        fill(theme("other"), x, y, (tree.left[parent] + total[parent] - tree.own[parent] - tree.left[node]) * scale);
        node = tree.end[parent];
      }
    }
  }
}
