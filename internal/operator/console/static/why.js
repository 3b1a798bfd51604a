// The causes of slow requests, as "raft-host why" gives them.
import { Pager, el, empty, show } from "./dom.js";
import { clock } from "./format.js";

let latest;
const pager = new Pager("why", 3, () => showWhy(latest));

const finding = f => el("li", el("p", el("span.pill.warn", f.cause.replace("_", " ")), f.text),
  el("p.dim", `${f.advice} Last at ${clock(f.last)}. `, f.trace && el("a.link", { href: `#${f.trace}`, "data-key": `why-${f.cause}-${f.host}-${f.neighbour}` }, "Open the slowest")));

export function showWhy(report) {
  const { summary, findings, notes } = latest = report;
  show("why", el(`p.${findings.length ? "" : "good"}`, summary), el("ol.causes", pager.page(findings).map(finding)), pager.button(findings.length), notes.map(empty));
}

export const showNoWhy = error => show("why", empty(`The causes could not be gathered: ${error.message}.`));
