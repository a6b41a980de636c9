// One lane for each thread, coloured by what it was doing.
"use strict";

class Lanes {
  static ROW = 20;
  static GUTTER = 260;

  /** `onpick` gets the lane that was clicked. */
  constructor(container, onpick) {
    this.note = el("span.summary");
    this.canvas = el("canvas", { role: "img" });
    this.canvas.ariaLabel = "Thread lanes";
    this.sheet = el("div.sheet", {}, this.canvas);
    this.scroller = el("div.scroller", {}, this.sheet);
    const legend = el("span.legend", {}, ...activityLegend(Object.keys(ACTIVITIES).slice(1)));
    container.append(el("div.toolbar", {}, this.note, legend), this.scroller);
    this.scroller.onscroll = this.repaint = painter(this.scroller, () => this.data && this.draw());
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = () => tooltip.hide();
    this.canvas.onclick = (event) => this.laneAt(event) && onpick(this.laneAt(event));
  }

  show(data) {
    this.data = data;
    const hidden = data.threads - data.lanes.length;
    const count = hidden ? `The ${data.lanes.length} busiest of ${data.threads} threads. ` : "";
    this.note.textContent = `${count}Click a thread for its flame graph.`;
    this.sheet.style.height = `${TimeAxis.HEIGHT + data.lanes.length * Lanes.ROW}px`;
    this.repaint();
  }

  laneAt({ offsetY }) {
    if (offsetY < TimeAxis.HEIGHT) return undefined;
    return this.data.lanes[Math.floor((offsetY - TimeAxis.HEIGHT + this.scroller.scrollTop) / Lanes.ROW)];
  }

  hover(event) {
    const { since, step, stacks } = this.data;
    const lane = this.laneAt(event);
    this.canvas.style.cursor = lane ? "pointer" : "";
    if (!lane) return tooltip.hide();
    const title = `${lane.name}  (pid ${lane.pid}, thread ${lane.tid})`;
    const bin = event.offsetX < Lanes.GUTTER ? -1 : (this.axis.time(event.offsetX) - since) / step;
    const cell = lane.cells.find(([first, count]) => first <= bin && bin < first + count);
    if (!cell) return tooltip.show(event, title, lane.service);
    const [first, count, activity, stack, share] = cell;
    const when = `${duration(count * step)} from ${clock(since + first * step, step)}`;
    const what = `${ACTIVITIES[activity]}, ${share < 1 ? `busy ${Math.round(share * 100)}% of ` : ""}${when}`;
    tooltip.show(event, title, what, ...stacks[stack].map((line) => `  ${line}`));
  }

  draw() {
    const { ROW, GUTTER } = Lanes;
    const { since, step, lanes } = this.data;
    const { clientWidth: width, clientHeight, scrollTop } = this.scroller;
    const height = Math.min(clientHeight, this.sheet.clientHeight);
    const context = blank(this.canvas, width, height);
    const axis = (this.axis = new TimeAxis(this.data, GUTTER, width));
    const room = Math.floor(GUTTER / context.measureText("0").width) - 10;

    lanes.forEach((lane, row) => {
      const y = TimeAxis.HEIGHT + row * ROW - scrollTop;
      if (y < 0 || y > height) return;
      context.fillStyle = theme("muted");
      if (lanes[row - 1]?.pid !== lane.pid) context.fillText(String(lane.pid), 0, y + ROW / 2);
      context.fillStyle = theme("text");
      context.fillText(shorten(printable(lane.name), room), 62, y + ROW / 2);
      for (const [first, count, activity, , share] of lane.cells) {
        const [left, right] = [first, first + count].map((edge) => Math.round(axis.x(since + edge * step)));
        const tall = Math.max(3, Math.round(share * (ROW - 4)));
        context.fillStyle = theme("idle");
        context.fillRect(left, y + 2, Math.max(right - left, 1), ROW - 4);
        context.fillStyle = theme(activity);
        context.fillRect(left, y + ROW - 2 - tall, Math.max(right - left, 1), tall);
      }
    });
    context.clearRect(0, 0, width, TimeAxis.HEIGHT);
    axis.draw(context, 8, 15, TimeAxis.HEIGHT);
  }
}
