// The tables: where the time went, and what changed.
"use strict";

/** A column is {title, value(row), text(row), bar(row)?}; the first cell of each row is its name. */
function sortableTable(columns, rows, name, onpick) {
  const body = el("tbody");
  const lines = new Map(rows.map((row) => [row, tableLine(columns, row, name, onpick)]));
  const sortBy = (column, header) => {
    for (const other of headers) other.ariaSort = other === header ? "descending" : null;
    const sorted = [...rows].sort((a, b) => column.value(b) - column.value(a));
    body.replaceChildren(...sorted.map((row) => lines.get(row)));
  };
  const headers = columns.map((column) => {
    const header = el("th", {}, el("button", { onclick: () => sortBy(column, header) }, column.title));
    return header;
  });
  body.append(...lines.values());
  return el("table", {}, el("thead", {}, el("tr", {}, ...headers, el("th.name", {}, name.title))), body);
}

function tableLine(columns, row, name, onpick) {
  const cells = columns.map(({ text, bar }) => {
    const cell = el(bar ? "td.share" : "td", {}, text(row));
    if (bar) {
      const [share, colour] = bar(row);
      cell.style.setProperty("--share", `${100 * share}%`);
      cell.style.setProperty("--bar", `var(--${colour})`);
    }
    return cell;
  });
  const [text, detail] = name.text(row).map(printable);
  const label = el("td.name", { title: printable(row.file) }, text, el("small", {}, detail));
  const onkeydown = (event) => event.key === "Enter" && onpick(row);
  return el("tr", { tabIndex: 0, onclick: () => onpick(row), onkeydown }, ...cells, label);
}

/** From an answer of the `top` query. */
function topTable({ rows, total, by }, onpick) {
  const share = (title, value) => ({
    title,
    value,
    text: (row) => (value(row) ? percent(value(row), total.time) : ""),
    bar: (row) => [value(row) / total.time, row.own ? "own" : "library"],
  });
  const time = (part) => ({
    title: ACTIVITIES[part],
    value: (row) => row.total[part],
    text: (row) => (row.total[part] ? duration(row.total[part]) : ""),
  });
  const ofCode = ["function", "line", "package"].includes(by);
  const columns = [
    share(ofCode ? "self" : "share", (row) => row.self.time),
    ...(ofCode ? [share("with libraries", (row) => row.charged), share("total", (row) => row.total.time)] : []),
    ...["cpu", "gc", "lock", "gil", "runnable", "io", "sleep"].filter((part) => total[part]).map(time),
  ];
  const name = { title: by, text: (row) => [row.name, row.pid ? `pid ${row.pid}` : placeOf(row)] };
  return sortableTable(columns, rows, name, onpick);
}

/** From an answer of `diff`. */
function changeTable({ functions, unit }, onpick) {
  if (!functions.length) return el("p.summary", {}, "No function differs by more than sampling noise.");
  const shown = functions.slice(0, 500);
  const largest = Math.max(...shown.map((row) => Math.abs(row.change)));
  const columns = [
    {
      title: `change, ${unit}`,
      value: (row) => row.change,
      text: (row) => signed(row.change),
      bar: (row) => [Math.abs(row.change) / largest, row.change > 0 ? "more-2" : "less-2"],
    },
    ...["before", "after"].map((side) => ({ title: side, value: (row) => row[side], text: (row) => rate(row[side]) })),
  ];
  const text = (row) => {
    const caller = row.via && `${row.via} > `;
    const note = row.via && row.origin !== "own" ? "  · also counted in its caller" : "";
    return [caller + row.function + (row.with_callees ? " and callees" : ""), placeOf(row) + note];
  };
  return sortableTable(columns, shown, { title: "function", text }, onpick);
}
