import { $, el, styled, empty, duration, ask } from "./dom.js";

let wanted;

export async function showTrace(id) {
  wanted = id;
  let content;
  try {
    const trace = await ask(`console/trace/${encodeURIComponent(id)}`);
    content = trace.rows ? render(trace) : [empty("No host has this trace any longer.")];
  } catch (error) {
    content = [empty(`The trace could not be gathered: ${error.message}`)];
  }
  if (wanted !== id) return;
  $("trace-id").textContent = id;
  $("waterfall").replaceChildren(...content);
}

// A scan of thousands of shards keeps all of its critical path, and the first of the rest.
const maxRows = 300;

function render(trace) {
  const percent = ns => `${100 * ns / (trace.extent || 1)}%`;
  const shown = trace.rows.filter((row, i) => row.critical || i < maxRows);
  const rows = shown.map(row => el(`tr.${row.critical ? "critical" : "aside"}`,
    styled(el("td.name", row.name, row.peer && el("span.dim", ` → ${row.peer}`)), { paddingLeft: `${8 + 14 * row.depth}px` }),
    el("td.host", row.host),
    el("td.num", duration(row.duration)),
    el("td.track", el("div", styled(el(`i.bar.${row.error ? "failed" : row.depth ? "" : "top"}`), { left: percent(row.offset), width: percent(row.duration) }))),
    el("td.note", row.note)));
  const head = el("tr", el("th", "Span"), el("th", "Host"), el("th.num", "Time"),
    el("th.axis", el("div", el("span", "0"), el("span", el("i.swatch.path"), "critical path"), el("span", duration(trace.extent)))), el("th"));
  return [
    el("ul.findings", trace.findings.map(text => el("li", text))),
    el("table", el("thead", head), el("tbody", rows)),
    ...(shown.length < trace.rows.length ? [empty(`${trace.rows.length - shown.length} more spans are off the critical path.`)] : []),
  ];
}
