// One trace, laid out.
import { el, empty } from "./dom.js";
import { duration } from "./format.js";

// A scan of thousands of shards keeps all of its critical path, and the first of the rest.
const maxRows = 300;

export function waterfall(trace) {
  const percent = ns => `${100 * ns / (trace.extent || 1)}%`;
  const shown = trace.rows.filter((row, i) => row.critical || i < maxRows);
  const rows = shown.map(row => el(`tr.${row.critical ? "critical" : "aside"}`,
    el("td.name", { style: { paddingLeft: `${8 + 14 * row.depth}px` } }, row.name, row.peer && el("span.dim", ` → ${row.peer}`)),
    el("td.host", row.host),
    el("td.num", duration(row.duration)),
    el("td.track", el("div", el(`i.bar.${row.error ? "failed" : row.depth ? "" : "top"}`, { style: { left: percent(row.offset), width: percent(row.duration) } }))),
    el("td.note", row.note)));
  const head = el("tr", el("th", "Span"), el("th", "Host"), el("th.num", "Time"),
    el("th.axis", el("div", el("span", "0"), el("span", el("i.swatch.path"), "critical path"), el("span", duration(trace.extent)))), el("th"));
  return [
    el("ul.findings", el("li", el("b", `The caller waited ${duration(trace.latency)}.`)), trace.findings.map(text => el("li", text))),
    el("table", el("thead", head), el("tbody", rows)),
    shown.length < trace.rows.length && empty(`${trace.rows.length - shown.length} more spans are off the critical path.`),
  ];
}
