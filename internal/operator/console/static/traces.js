// The list of slow requests, and which trace is open.
import { ask } from "./api.js";
import { $, el, empty, onClick, show } from "./dom.js";
import { clock, dot, duration } from "./format.js";
import { waterfall } from "./waterfall.js";

// open is the trace that is wanted. It is asked for at each refresh until it has come.
let slow = [], open = {};

const chosen = () => location.hash.slice(1).toLowerCase() || slow[0]?.trace;

export function showSlow(overview) {
  slow = overview.slow;
  const request = r => el(`a.request.${r.trace === chosen() ? "chosen" : ""}`, { href: `#${r.trace}`, "data-key": r.trace },
    el("b.num", duration(r.duration), dot(r.duration)), el(`span.${r.error ? "bad" : ""}`, r.name),
    el("span.host.dim", r.shard ? `shard ${r.shard} ` : "", `via ${r.host}`), el("span.dim", clock(r.start)));
  show("slow", slow.length ? slow.map(request) : empty("No request has been traced in the last 5 minutes."));
  return load();
}

async function load() {
  if (open.id !== chosen()) open = { id: chosen() };
  const wanted = open;
  if (!wanted.id) {
    wanted.content = () => empty("Choose a slow request to see where its time went.");
  } else if (!wanted.settled) {
    await (wanted.asking ??= gather(wanted).finally(() => { wanted.asking = undefined; }));
  }
  if (wanted !== open) return;
  show("waterfall", wanted.content());
  if (!$("waterfall").classList.contains("held")) show("trace-id", wanted.id);
}

async function gather(wanted) {
  try {
    const trace = await ask(`console/trace/${encodeURIComponent(wanted.id)}`);
    wanted.settled = Boolean(trace.rows);
    wanted.content = () => trace.rows ? waterfall(trace) : empty("No host has this trace. It may be too old, or not have come yet.");
  } catch (error) {
    wanted.settled = error.status === 400;
    wanted.content = () => empty(`The trace could not be gathered: ${error.message}.${wanted.settled ? "" : " Trying again."}`);
  }
}

export async function revealTrace() {
  getSelection().removeAllRanges();
  await showSlow({ slow });
  $("waterfall").parentElement.scrollIntoView({ block: "nearest" });
}

addEventListener("hashchange", revealTrace);
onClick('a[href^="#"]', link => link.hash === location.hash && revealTrace());
