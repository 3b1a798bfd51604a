// The header says in a few words all that is wrong.
import { el, show } from "./dom.js";
import { count, duration, number } from "./format.js";
import { mixed } from "./hosts.js";

const pill = (level, text) => el(`span.pill.${level}`, text);

export function showHeader(o) {
  const hosts = test => o.hosts.filter(test).length, shards = test => o.shards.filter(test).length;
  const trouble = (level, n, noun, what) => n > 0 && pill(level, `${count(n, noun)} ${what}`);
  const troubles = [
    trouble("bad", shards(s => s.no_quorum), "shard", "without a quorum"),
    trouble("warn", hosts(h => !h.answered), "host", "not answering"),
    trouble("warn", shards(s => !s.no_quorum && s.down), "shard", "with a member down"),
    trouble("warn", hosts(h => h.low_disk), "host", "low on disk"),
    trouble("change", hosts(h => h.draining), "host", "draining"),
  ];
  show("health", troubles, !troubles[0] && pill(troubles.some(Boolean) ? "dim" : "good", "every shard has a quorum"));
  show("identity", `cluster ${o.cluster} · level ${o.level}${mixed(o.hosts) ? " · mixed versions" : ""} · seen from ${o.from}`);

  const worst = op => Math.max(0, ...o.hosts.map(h => h.latency?.[op]?.p99 ?? 0));
  show("totals", [
    ["hosts", `${hosts(h => h.answered)} / ${o.hosts.length}`],
    ["shards", number(o.shards.length)],
    ["requests/s", number(o.hosts.reduce((sum, h) => sum + h.rate, 0))],
    ...["write", "read"].map(op => [`worst ${op} p99`, worst(op) ? duration(worst(op)) : "–"]),
  ].map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

export const showFailure = error => show("health", pill("bad", error.message));
