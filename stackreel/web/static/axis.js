// Time along a canvas, for the timeline and the thread lanes. Times are microseconds since 1970.
"use strict";

const SECOND = 1e6;

const ACTIVITIES = {
  cpu: "CPU",
  python: "Python",
  native: "native code",
  gc: "GC",
  lock: "lock",
  gil: "GIL wait",
  runnable: "CPU wait",
  io: "I/O",
  sleep: "sleep",
  stopped: "stopped",
  idle: "idle",
};

const activityLegend = (names) => names.map((name) => swatch(`var(--${name})`, ACTIVITIES[name]));

/** Local time, with as many digits as tell apart moments that are `grain` apart. */
function clock(time, grain = SECOND) {
  const date = new Date(time / 1000);
  const text = date.toTimeString().slice(0, grain < 60 * SECOND ? 8 : 5);
  const decimals = Math.min(3, Math.ceil(-Math.log10(grain / SECOND)));
  return decimals > 0 ? `${text}.${String(date.getMilliseconds()).padStart(3, "0").slice(0, decimals)}` : text;
}

const day = (time) => new Date(time / 1000).toLocaleDateString("en", { month: "short", day: "numeric" });

function describeRange([since, until]) {
  const grain = until - since < 20 * SECOND ? SECOND / 10 : SECOND;
  const lastDay = day(until) === day(since) ? "" : `${day(until)}, `;
  const zone = new Date(until / 1000).toLocaleString("en", { timeZoneName: "short" }).split(" ").at(-1);
  const span = `${day(since)}, ${clock(since, grain)} – ${lastDay}${clock(until, grain)}`;
  return `${span} ${zone}  (${duration(until - since)})`;
}

class TimeAxis {
  static HEIGHT = 20;
  static STEPS = [0.001, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800]
    .concat([1, 2, 3, 6, 12, 24, 48, 168, 720].map((hours) => hours * 3600))
    .map((seconds) => seconds * SECOND);

  constructor({ since, until }, left, right) {
    Object.assign(this, { since, until, left, right });
  }

  x(time) {
    const share = (time - this.since) / (this.until - this.since);
    return this.left + Math.min(1, Math.max(0, share)) * (this.right - this.left);
  }

  time(x) {
    const share = Math.min(1, Math.max(0, (x - this.left) / (this.right - this.left)));
    return Math.round(this.since + share * (this.until - this.since));
  }

  /** Labels at `y`, and grid lines from `top` to `bottom`. */
  draw(context, y, top, bottom) {
    const least = ((this.until - this.since) * 110) / (this.right - this.left);
    const step = TimeAxis.STEPS.find((step) => step >= least) ?? least;
    const zone = new Date(this.since / 1000).getTimezoneOffset() * 60 * SECOND;
    context.save();
    context.font = `11px ${theme("sans")}`;
    context.textAlign = "center";
    for (let time = Math.ceil((this.since - zone) / step) * step + zone; time < this.until; time += step) {
      const x = Math.round(this.x(time));
      context.fillStyle = theme("line");
      context.fillRect(x, top, 1, bottom - top);
      context.fillStyle = theme("muted");
      const midnight = (time - zone) % (86400 * SECOND) === 0;
      if (x < this.right - 30) context.fillText(midnight ? day(time) : clock(time, step), x, y);
    }
    context.restore();
  }
}
