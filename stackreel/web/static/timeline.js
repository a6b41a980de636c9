// CPU and waits over time, under marks for stalls, contention and GC. Dragging selects a range.
"use strict";

class Timeline {
  static GUTTER = 84;
  static MARK_ROW = 14;
  static MARKS = [
    { title: "stalls", kinds: ["stall"] },
    { title: "contention", kinds: ["lock", "deadlock"] },
    { title: "GC pauses", kinds: ["gc"] },
  ];
  static CHARTS = [
    { title: "CPU", unit: "cores", top: 52, height: 62, parts: ["cpu", "gc"] },
    { title: "waits", unit: "threads", top: 124, height: 52, parts: ["lock", "gil", "runnable", "io", "sleep"] },
  ];
  static BOTTOM = 176;
  static EMPTY = { start: 0, step: Number.MAX_SAFE_INTEGER, series: {}, covered: [], marks: [], gaps: [] };

  /** `handlers` has select(range or null, which), mark(mark) and zoom(). */
  constructor(container, handlers) {
    this.handlers = handlers;
    this.ranges = {};
    this.canvas = el("canvas", { tabIndex: 0, role: "img" });
    this.canvas.ariaLabel = "Timeline. Drag to select a range; the arrow keys move it.";
    this.container = container;
    container.append(this.canvas);
    this.repaint = painter(container, () => this.data && this.draw());

    const { canvas } = this;
    canvas.onpointerdown = (event) => this.axis && !event.button && this.grab(event);
    canvas.onpointermove = (event) => this.axis && (this.drag ? this.pull(event) : this.hover(event));
    canvas.onpointerup = (event) => this.drag && this.drop(event);
    canvas.onpointercancel = () => (this.drag = null);
    canvas.onpointerleave = () => tooltip.hide();
    canvas.ondblclick = () => handlers.zoom();
    canvas.onkeydown = (event) => this.steer(event);
  }

  /** `ranges` has `range` and `baseline`, each [since, until] or null. Only the `chosen` ones can be moved. */
  show(data, ranges, chosen) {
    Object.assign(this, { data, ranges, chosen });
    this.repaint();
  }

  mark(marks) {
    this.data.marks = marks;
    this.repaint();
  }

  /** What a press would take hold of: an edge of a range, a whole range, or nothing. */
  grip(x) {
    for (const [which, range] of Object.entries(this.ranges)) {
      if (!range || !this.chosen.includes(which)) continue;
      const edge = range.findIndex((time) => Math.abs(this.axis.x(time) - x) < 4);
      if (edge >= 0) return { which, anchor: range[1 - edge] };
      const [left, right] = range.map((time) => this.axis.x(time));
      const movable = right - left < (this.axis.right - this.axis.left) * 0.6;
      if (movable && left < x && x < right) return { which, moved: range };
    }
    return null;
  }

  grab(event) {
    const x = event.offsetX;
    const fresh = { which: event.shiftKey ? "baseline" : "range", anchor: this.axis.time(x) };
    this.drag = { x, ...((!event.shiftKey && this.grip(x)) || fresh) };
    this.canvas.setPointerCapture(event.pointerId);
  }

  pull(event) {
    const { drag, axis } = this;
    if (!drag.range && Math.abs(event.offsetX - drag.x) < 3) return;
    const time = axis.time(event.offsetX);
    drag.range = drag.moved
      ? this.shifted(drag.moved, time - axis.time(drag.x))
      : [Math.min(drag.anchor, time), Math.max(drag.anchor, time)];
    this.ranges = { ...this.ranges, [drag.which]: drag.range };
    tooltip.show(event, describeRange(drag.range));
    this.repaint();
  }

  drop(event) {
    const { range, which, moved } = this.drag;
    const mark = this.markAt(event);
    this.drag = null;
    tooltip.hide();
    if (range) this.handlers.select(range[1] - range[0] >= 1000 ? range : null, which);
    else if (mark) this.handlers.mark(mark);
    else if (!moved) this.handlers.select(null, which);
  }

  shifted([since, until], by) {
    by = Math.max(this.data.since - since, Math.min(by, this.data.until - until));
    return [since + by, until + by];
  }

  steer(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || !this.data) return;
    event.preventDefault();
    const { since, until } = this.data;
    const { range } = this.ranges;
    const lastTenth = [Math.round(until - (until - since) / 10), until];
    this.handlers.select(range ? this.shifted(range, direction * (range[1] - range[0])) : lastTenth, "range");
  }

  markAt({ offsetX, offsetY }) {
    const row = Timeline.MARKS[Math.floor(offsetY / Timeline.MARK_ROW)];
    const near = ({ start, end }) => this.axis.x(start) - 3 <= offsetX && offsetX <= this.axis.x(end) + 5;
    const found = this.data.marks.filter((mark) => row?.kinds.includes(mark.kind) && near(mark));
    return found.sort((a, b) => b.end - b.start - (a.end - a.start))[0];
  }

  hover(event) {
    const { start, step, series, covered, gaps } = this.data;
    const mark = this.markAt(event);
    const grip = this.grip(event.offsetX);
    this.canvas.style.cursor = mark ? "pointer" : !grip ? "crosshair" : grip.moved ? "grab" : "ew-resize";
    if (mark) {
      const title = `${mark.kind}, ${duration(mark.end - mark.start)} at ${clock(mark.start, SECOND / 10)}`;
      return tooltip.show(event, title, mark.text, `${mark.service}, pid ${mark.pid}`);
    }
    if (event.offsetX < this.axis.left) return tooltip.hide();
    const time = this.axis.time(event.offsetX);
    const bin = Math.floor((time - start) / step);
    const gap = gaps.find(({ start, end }) => start <= time && time <= end);
    if (!covered[bin]) return tooltip.show(event, clock(time), "not recorded", gap?.reason);
    const lines = Timeline.CHARTS.flatMap(({ parts, unit }) =>
      parts
        .filter((part) => series[part][bin] >= 0.0005)
        .map((part) => `${ACTIVITIES[part].padEnd(12)}${rate(series[part][bin])} ${unit}`),
    );
    tooltip.show(event, clock(start + bin * step, step), ...(lines.length ? lines : ["idle"]));
  }

  draw() {
    const { GUTTER, BOTTOM, CHARTS } = Timeline;
    const width = this.container.clientWidth;
    const context = blank(this.canvas, width, BOTTOM + TimeAxis.HEIGHT);
    context.font = `11px ${theme("sans")}`;
    this.axis = new TimeAxis(this.data, GUTTER, width);
    this.axis.draw(context, BOTTOM + 12, 0, BOTTOM + 3);
    this.drawMarks(context);
    for (const chart of CHARTS) this.drawChart(context, chart);
    this.drawRanges(context);
  }

  drawMarks(context) {
    Timeline.MARKS.forEach(({ title, kinds }, row) => {
      const y = row * Timeline.MARK_ROW;
      context.fillStyle = theme("muted");
      context.fillText(title, 0, y + 7);
      context.fillStyle = theme(kinds[0]);
      for (const { start, end } of this.data.marks.filter(({ kind }) => kinds.includes(kind))) {
        const x = this.axis.x(start);
        context.beginPath();
        context.roundRect(x, y + 2, Math.max(this.axis.x(end) - x, 3), 9, 2);
        context.fill();
      }
    });
  }

  drawChart(context, { title, unit, top, height, parts }) {
    const { start, step, series, covered } = this.data;
    const sums = covered.map((_, bin) => parts.reduce((sum, part) => sum + series[part][bin], 0));
    const most = Math.max(0.01, ...sums);
    const size = 10 ** Math.floor(Math.log10(most));
    const ceiling = [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * size >= most) * size;
    const snap = (value) => Math.round(value * devicePixelRatio) / devicePixelRatio;

    covered.forEach((share, bin) => {
      const [left, right] = [bin, bin + 1].map((edge) => snap(this.axis.x(start + edge * step)));
      let y = top + height;
      if (!share) {
        context.fillStyle = theme("unrecorded");
        context.fillRect(left, top, right - left, height);
      }
      for (const part of parts) {
        const tall = (series[part][bin] / ceiling) * height;
        context.fillStyle = theme(part);
        context.fillRect(left, (y -= tall), right - left, tall);
      }
    });
    context.fillStyle = theme("line");
    for (const y of [top, top + height]) context.fillRect(this.axis.left, y, this.axis.right, 1);
    context.fillStyle = theme("muted");
    context.fillText(`${Number(ceiling.toPrecision(2))} ${unit}`, 0, top + 5);
    context.save();
    context.font = `600 12px ${theme("sans")}`;
    context.fillStyle = theme("text");
    context.fillText(title, 0, top + height / 2 + 4);
    context.restore();
  }

  drawRanges(context) {
    const { range, baseline } = this.ranges;
    for (const [edges, colour, label] of [[baseline, "muted", "before"], [range, "accent", baseline && "after"]]) {
      if (!edges || edges[1] < this.data.since || edges[0] > this.data.until) continue;
      const [left, right] = edges.map((time) => Math.round(this.axis.x(time)));
      context.fillStyle = theme(colour);
      Object.assign(context, { globalAlpha: 0.13, globalCompositeOperation: "destination-over" });
      context.fillRect(left, 0, right - left, Timeline.BOTTOM);
      Object.assign(context, { globalAlpha: 1, globalCompositeOperation: "source-over" });
      for (const x of [left, right - 1]) {
        context.fillRect(x, 0, 1, Timeline.BOTTOM);
        context.fillRect(x - 2, 110, 5, 18);
      }
      context.textAlign = edges === baseline ? "right" : "left";
      if (label) context.fillText(label, edges === baseline ? right - 6 : left + 6, 47);
    }
  }
}
