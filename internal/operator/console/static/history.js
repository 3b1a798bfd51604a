// The last minutes of rate and latency, with elections and moves marked.
import { $, el, empty, show } from "./dom.js";
import { clock, count, duration, ink, number, swatch } from "./format.js";

const plots = [
  {
    title: "requests/s", label: number, lines: [{ key: "requests", style: "rate", zeroes: true }],
    scale(values) {
      const most = Math.max(2, ...values), unit = 10 ** Math.floor(Math.log10(most)), top = unit * [1, 2, 4, 6, 8, 10].find(n => n * unit >= most);
      return { ticks: [0, top / 2, top], place: v => v / top };
    },
  },
  {
    title: "latency", label: duration, lines: [{ key: "p50", style: "median" }, { key: "p99", style: "tail" }],
    scale(values) {
      const logs = values.length ? values.map(Math.log10) : [6], low = Math.floor(Math.min(...logs)), high = Math.max(low + 1, Math.ceil(Math.max(...logs)));
      const ticks = Array.from({ length: high - low + 1 }, (_, i) => 10 ** (low + i));
      return { ticks, place: v => (Math.log10(v) - low) / (high - low) };
    },
  },
];
const marks = [{ key: "elections", noun: "election", colour: ink.bad }, { key: "moves", noun: "move", colour: ink.changing }];

// A young cluster's plots begin with its first request, but span a minute at least.
const leastSeconds = 60;

let seconds = [], missing = [], pointed;

export function showHistory(history) {
  const all = history.seconds.map((s, i) => ({ ...s, time: Date.parse(history.start) + 1000 * i }));
  const first = all.findIndex(s => s.requests || s.elections || s.moves);
  seconds = all.slice(Math.max(0, Math.min(first, all.length - leastSeconds)));
  missing = history.missing ?? [];
  show("history", plots.map(plot), el("div.times.dim", [0, seconds.length >> 1, seconds.length - 1].map(i => el("span", clock(seconds[i].time)))));
  describe();
}

export function showNoHistory(error) {
  if (!seconds.length) show("history", empty(`No history: ${error.message}.`));
}

function plot({ title, label, lines, scale }) {
  const { ticks, place } = scale(lines.flatMap(l => seconds.map(s => s[l.key])).filter(Boolean));
  const y = v => (100 * (1 - place(v))).toFixed(1);
  // Each second is a step, so that a lone one can be seen. A second without requests has no latency.
  const path = ({ key, zeroes }) => seconds.map((s, i) =>
    s[key] || zeroes ? `${i && (zeroes || seconds[i - 1][key]) ? "L" : "M"}${i} ${y(s[key] ?? 0)}h1` : "").join("");
  return el("div.plot",
    el("div.ticks.dim", ticks.map(t => el("span", { style: { top: `${y(t)}%` } }, label(t)))),
    el("span.plot-title.dim", title),
    el("svg", { viewBox: `0 0 ${seconds.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": `${title} in the last minutes` },
      el("path.rule", { d: ticks.map(t => `M0 ${y(t)}H${seconds.length}`).join("") }),
      marks.map((m, n) => el(`path.mark.${m.key}`, { stroke: m.colour, d: seconds.map((s, i) => s[m.key] ? `M${i + (n + 1) / 3} 0V100` : "").join("") })),
      lines.map(l => el(`path.${l.style}`, { d: path(l) }))));
}

function describe() {
  const s = seconds[pointed], total = m => seconds.reduce((sum, s) => sum + (s[m.key] ?? 0), 0);
  show("moment", s
    ? [clock(s.time), count(s.requests ?? 0, "request"), s.requests && `p50 ${duration(s.p50)}`, s.requests && `p99 ${duration(s.p99)}`,
      ...marks.map(m => s[m.key] && count(s[m.key], m.noun))].filter(Boolean).join(" · ")
    : [swatch({ background: "var(--good)" }, "p50"), swatch({ background: "var(--warn)" }, "p99"),
      marks.map(m => swatch({ background: m.colour }, count(total(m), m.noun))),
      missing.length > 0 && el("span.warn", ` · without ${missing.join(", ")}`)]);
}

$("history").addEventListener("mousemove", event => {
  const box = $("history").querySelector("svg")?.getBoundingClientRect();
  pointed = box && Math.floor((event.clientX - box.left) / box.width * seconds.length);
  describe();
});
$("history").addEventListener("mouseleave", () => { pointed = undefined; describe(); });
