// The shards in trouble, and the slowest and the busiest.
import { $, Pager, el, empty, show } from "./dom.js";
import { chip, count, dot, duration, number, shardLink } from "./format.js";

const ranked = 5, namedInGroup = 24;

export const trouble = s => !s.leader ? "no leader" : s.no_quorum ? "no quorum" : s.down && "a member is down";

export const members = s => [
  (s.voters ?? []).map(host => chip(host, !s.down?.includes(host), s.down?.includes(host) ? "down" : host === s.leader && "leader")),
  (s.learners ?? []).map(host => chip(host, !s.down?.includes(host), "learner")),
];

let latest;
const pager = new Pager("troubles", 6, () => showTroubles(latest));

// Shards with the same members and the same trouble share a row, so a dead host makes few.
export function showTroubles(overview) {
  latest = overview;
  const groups = [...Map.groupBy(overview.shards.filter(trouble), s => JSON.stringify([trouble(s), s.voters, s.learners, s.down])).values()]
    .sort((a, b) => (b[0].no_quorum ?? 0) - (a[0].no_quorum ?? 0) || b.length - a.length);
  const row = shards => el("div.trouble",
    el(`b.${shards[0].no_quorum ? "bad" : "warn"}`, `${count(shards.length, "shard")}: ${trouble(shards[0])}`),
    el("div", members({ ...shards[0], leader: undefined })),
    el("div.ids", shards.slice(0, namedInGroup).map(s => shardLink(s, "trouble")),
      shards.length > namedInGroup && el("span.dim", `and ${number(shards.length - namedInGroup)} more`)));
  show("troubles", pager.page(groups).map(row), pager.button(groups.length));
  $("troubles").parentElement.hidden = !$("troubles").hasChildNodes();
}

export function showRanking({ shards }) {
  const active = shards.filter(s => s.latency), stopped = shards.filter(s => s.no_quorum);
  const part = (title, list) => [
    el("tr", el("th", title), el("th", "Leader"), ["Req/s", "Own sync", "Latency"].map(name => el("th.num", name))),
    list.slice(0, ranked).map(s => el("tr", el("td.host", shardLink(s, title)), el("td.host", s.leader ?? "–"),
      s.no_quorum ? el("td.num.bad", { colspan: 3 }, trouble(s))
        : [el("td.num", number(s.rate ?? 0)), el("td.num.dim", s.sync ? duration(s.sync) : "–"), el("td.num", duration(s.latency), dot(s.latency))])),
  ];
  const by = key => active.toSorted((a, b) => (b[key] ?? 0) - (a[key] ?? 0));
  show("ranking", active.length + stopped.length
    ? el("tbody", part("Slowest", stopped.concat(by("latency"))), active.length > 0 && part("Busiest", by("rate")))
    : el("caption", empty("No shard has served a request in the last minute.")));
}
