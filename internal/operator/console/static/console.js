import { $, el, styled, empty, duration, number, count, ask } from "./dom.js";
import { showHeat, findShard, colour } from "./heat.js";
import { showTrace } from "./waterfall.js";

const refreshMillis = 2000, ranked = 5, maxChanges = 6;

const table = (id, heads, rows) => $(id).replaceChildren(el("thead", el("tr", heads)), el("tbody", rows));
const heads = (...names) => names.map(name => el("th.num", name));
const dot = ns => styled(el("i.swatch"), { background: colour(ns) });

const build = h => `${h.version || "unknown version"}, up to level ${h.max_level}`;
const mixed = hosts => new Set(hosts.map(build)).size > 1;

function showHeader(o) {
  const down = o.hosts.filter(h => !h.answered).length, stuck = o.shards.filter(s => s.no_quorum).length;
  const worst = op => Math.max(0, ...o.hosts.map(h => h.latency?.[op]?.p99 ?? 0));
  $("identity").textContent = `cluster ${o.cluster} · level ${o.level}${mixed(o.hosts) ? " · mixed versions" : ""} · seen from ${o.from}`;
  if (stuck) setHealth("bad", `${count(stuck, "shard")} without a quorum`);
  else if (down) setHealth("warn", `${count(down, "host")} not answering`);
  else setHealth("good", "every shard has a quorum");
  $("totals").replaceChildren(...[
    ["hosts", `${o.hosts.length - down} / ${o.hosts.length}`],
    ["shards", number(o.shards.length)],
    ["requests/s", number(o.hosts.reduce((sum, h) => sum + h.rate, 0))],
    ...["write", "read"].map(op => [`worst ${op} p99`, worst(op) ? duration(worst(op)) : "–"]),
  ].map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

function setHealth(level, text) {
  $("health").className = `pill ${level}`;
  $("health").textContent = text;
}

function showHosts({ hosts }) {
  const stages = ["write", "read", "queue", "log.sync", "quorum", "apply"];
  const latency = q => q ? el("td.num", duration(q.p50), el("span.dim", ` / ${duration(q.p99)}`), dot(q.p99)) : el("td.num.dim", "–");
  const peer = ([name, p]) => el(`span.chip.${p.live ? "" : "down"}`, el("span.host", name),
    el("span.dim", p.live ? duration(p.round_trip) : "silent"), p.frames_lost > 0 && el("span.warn", `${number(p.frames_lost)} lost`));
  table("hosts", [el("th", "Host"), ...heads("Leads", "Asleep", "Req/s", ...stages), el("th.peers", "Round trip to peers")],
    hosts.map(h => el("tr",
      el("td", el(`i.light.${h.answered ? "good" : "bad"}`), el("b.host", h.name), el("span.dim.address", [h.address, h.zone, mixed(hosts) && build(h)].filter(Boolean).join(" · "))),
      h.answered ? [
        el("td.num", number(h.leading), el("span.dim", ` / ${number(h.replicas)}`)), el("td.num", number(h.asleep)), el("td.num", number(h.rate)),
        ...stages.map(stage => latency(h.latency?.[stage])),
        el("td.peers", Object.entries(h.peers ?? {}).map(peer)),
      ] : Object.assign(el("td.bad", "not answering"), { colSpan: stages.length + 4 }))));
}

function showRanking({ shards }) {
  const active = shards.filter(s => s.latency);
  const row = s => {
    const link = el("button.link", s.name ?? s.id);
    link.addEventListener("click", () => findShard(s.id));
    return el("tr", el("td", link), el("td.host", s.leader ?? "–"), el("td.num", number(s.rate ?? 0)),
      el("td.num.dim", s.sync ? duration(s.sync) : "–"), el("td.num", duration(s.latency), dot(s.latency)));
  };
  const part = (title, key) => [
    el("tr", el("th", title), el("th", "Leader"), heads("Req/s", "Own sync", "Latency")),
    ...active.toSorted((a, b) => (b[key] ?? 0) - (a[key] ?? 0)).slice(0, ranked).map(row),
  ];
  $("ranking").replaceChildren(active.length ? el("tbody", part("Slowest", "latency"), part("Busiest", "rate")) : el("caption", empty("No shard has served a request in the last minute.")));
}

function side(title, voters, decides, leader) {
  const reachable = voters.filter(v => v.reachable).length, needed = Math.floor(voters.length / 2) + 1;
  const state = v => !v.reachable ? "silent" : v.copying ? `copying ${number(v.copied_bytes / 2 ** 20)} MiB` : v.host === leader ? "leader" : v.lag > 0 && `${number(v.lag)} behind`;
  const verdict = reachable >= needed ? el("span.good", "majority") : el("span.bad", "no majority");
  return el(`div.side.${decides ? "decides" : ""}`,
    el("div.title", el("b", title), el("span.dim", `${reachable} of ${voters.length} answer, ${needed} needed`), decides ? verdict : el("span.dim", "no vote yet")),
    el("div", voters.map(v => el(`span.chip.${v.reachable ? "" : "down"}`, el(`i.light.${v.reachable ? "good" : "bad"}`), el("span.host", v.host), state(v) && el("span.dim", state(v))))));
}

function showChanges({ changes }) {
  const lacks = voters => 2 * (voters ?? []).filter(v => v.reachable).length <= (voters ?? []).length;
  const troubled = c => lacks(c.old) || lacks(c.new);
  const shown = changes.toSorted((a, b) => troubled(b) - troubled(a)).slice(0, maxChanges);
  $("change-count").textContent = changes.length ? `${number(changes.length)} under way${shown.length < changes.length ? `, ${shown.length} shown` : ""}` : "";
  $("changes").replaceChildren(...(changes.length ? shown.map(c => el("div.change",
    el("div", el("b", `Shard ${c.shard}`), el("div.steps", ["catch-up", "joint", "final"].map(step =>
      el(`span.${step === c.phase ? "now" : ""}`, step === "joint" && c.hold ? "joint, held" : step)))),
    side("Old voters", c.old ?? [], true, c.leader), el("span.and", c.phase === "joint" ? "and" : "then"),
    side("New voters", c.new ?? [], c.phase === "joint", c.leader))) : [empty("None under way.")]));
}

let slow = [], slowShown, opened;

// The list is redrawn only when it changes, so that it keeps the keyboard's focus.
function showSlow() {
  const chosen = location.hash.slice(1) || slow[0]?.trace, key = JSON.stringify([chosen, slow]);
  if (chosen && chosen !== opened) showTrace(opened = chosen);
  if (!chosen) $("waterfall").replaceChildren(empty("Choose a slow request to see where its time went."));
  if (key === slowShown) return;
  slowShown = key;
  $("slow").replaceChildren(...(slow.length ? slow.map(r => Object.assign(
    el(`a.request.${r.trace === chosen ? "chosen" : ""}`,
      el("b.num", duration(r.duration), dot(r.duration)), el(`span.${r.error ? "bad" : ""}`, r.name),
      el("span.host.dim", r.shard ? `shard ${r.shard} ` : "", `via ${r.host}`),
      el("span.dim", new Date(r.start).toLocaleTimeString([], { hour12: false }))),
    { href: `#${r.trace}` })) : [empty("No request has been traced in the last 5 minutes.")]));
}

async function refresh() {
  try {
    if (document.hidden) return;
    const o = await ask("console/overview");
    for (const list of ["hosts", "shards", "changes", "slow"]) o[list] ??= [];
    slow = o.slow;
    for (const show of [showHeader, showHosts, showHeat, showRanking, showChanges, showSlow]) show(o);
    document.body.className = "live";
  } catch (error) {
    setHealth("bad", `this host is not answering: ${error.message}`);
    document.body.className = "stale";
  } finally {
    setTimeout(refresh, refreshMillis);
  }
}

addEventListener("hashchange", showSlow);
refresh();
