// The reconfigurations under way, with the majority of each side.
import { Pager, el, empty, show } from "./dom.js";
import { chip, number } from "./format.js";

let latest;
const pager = new Pager("changes", 16, () => showChanges(latest));

const reachable = voters => voters.filter(v => v.reachable).length, needed = voters => Math.floor(voters.length / 2) + 1;
const hasMajority = voters => reachable(voters) >= needed(voters);

function side(title, voters, decides, leader) {
  const state = v => !v.reachable ? "silent" : v.copying ? `copying ${number(v.copied_bytes / 2 ** 20)} MiB` : v.host === leader ? "leader" : v.lag > 0 && `${number(v.lag)} behind`;
  const verdict = hasMajority(voters) ? el("span.good", "majority") : el("span.bad", "no majority");
  return el(`div.side.${decides ? "decides" : ""}`,
    el("div.title", el("b", title), el("span.dim", `${reachable(voters)} of ${voters.length} answer, ${needed(voters)} needed`), decides ? verdict : el("span.dim", "no vote yet")),
    el("div", voters.map(v => chip(v.host, v.reachable, state(v)))));
}

const change = c => el("div.change-row",
  el("div", el("b", `Shard ${c.shard}`), el("div.steps", ["catch-up", "joint", "final"].map(step =>
    el(`span.${step === c.phase ? "now" : ""}`, step === "joint" && c.hold ? "joint, held" : step)))),
  side("Old voters", c.old ?? [], true, c.leader), el("span.and", c.phase === "joint" ? "and" : "then"),
  side("New voters", c.new ?? [], c.phase === "joint", c.leader));

export function showChanges(overview) {
  const { changes } = latest = overview;
  const healthy = c => hasMajority(c.old ?? []) && hasMajority(c.new ?? []);
  show("change-count", changes.length > 0 && `${number(changes.length)} under way`);
  show("changes", changes.length ? pager.page(changes.toSorted((a, b) => healthy(a) - healthy(b))).map(change) : empty("None under way."), pager.button(changes.length));
}
