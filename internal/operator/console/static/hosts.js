// The table of hosts, and what each sees of its peers.
import { $, el, empty, show } from "./dom.js";
import { dot, duration, number } from "./format.js";

const stages = ["write", "read", "queue", "log.sync", "quorum", "apply"];

const build = h => `${h.version || "unknown version"}, up to level ${h.max_level}`;

export const mixed = hosts => new Set(hosts.map(build)).size > 1;

const light = h => el(`i.light.${!h.answered ? "bad" : h.low_disk ? "warn" : h.draining ? "change" : "good"}`);

const latency = q => q ? el("td.num", duration(q.p50), el("span.dim", ` / ${duration(q.p99)}`), dot(q.p99)) : el("td.num.dim", "–");

export function showHosts({ hosts }) {
  const builds = mixed(hosts);
  const row = h => el("tr",
    el("td", light(h), el("b.host", h.name), h.low_disk && el("span.pill.warn", "low on disk"), h.draining && el("span.pill.change", "draining"),
      el("span.dim.address", [h.address, h.zone, builds && build(h)].filter(Boolean).join(" · "))),
    el("td.num", number(h.leading), el("span.dim", ` / ${number(h.replicas)}`)),
    h.answered ? [el("td.num", number(h.asleep)), el("td.num", number(h.rate)), stages.map(stage => latency(h.latency?.[stage]))]
      : el("td.bad.absent", { colspan: stages.length + 2 }, "not answering"));
  show("hosts", el("thead", el("tr", el("th", "Host"), ["Leads / holds", "Asleep", "Req/s", ...stages].map(name => el("th.num", name)))),
    el("tbody", hosts.map(row)));
}

export function showPeers({ hosts }) {
  const peer = ([name, p]) => el(`span.chip.${p.live ? "" : "down"}`, el("span.host", name),
    el("span.dim", !p.live ? "silent" : p.round_trip ? duration(p.round_trip) : "live"), p.frames_lost > 0 && el("span.warn", `${number(p.frames_lost)} lost`));
  const row = h => el("div.peers", el("b.host", h.name), h.answered ? el("div", Object.entries(h.peers ?? {}).map(peer)) : el("div.bad", "not answering"));
  $("peers").classList.toggle("many", hosts.length > 5 || hosts.some(h => h.name.length > 6));
  show("peers", hosts.length > 1 ? hosts.map(row) : empty("The cluster has one host."));
}
