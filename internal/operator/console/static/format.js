// Numbers, times and colours, as every part of the page writes them.
import { el } from "./dom.js";

export function duration(ns) {
  if (ns < 999.5e3) return `${Math.round(ns / 1e3)} µs`;
  if (ns < 999.5e6) return `${Number((ns / 1e6).toPrecision(3))} ms`;
  return `${(ns / 1e9).toFixed(2)} s`;
}

export const number = n => (n > 0 && n < 10 ? Number(n.toFixed(1)) : Math.round(n)).toLocaleString("en");

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

export const clock = time => new Date(time).toLocaleTimeString("en-GB");

export const ink = { idle: "#1b212c", bad: "#ff4d6a", warn: "#ff9a52", changing: "#c9a2ff", leader: "#7db7ff", follower: "#35507a" };

// The scale of latency is logarithmic and fixed, so that a colour always means the same.
// It rises in lightness too, for readers who cannot tell the hues apart.
const stops = [[28, 58, 94], [37, 112, 140], [72, 168, 140], [238, 196, 80], [255, 236, 200]];
const fastest = 1e5, decades = stops.length - 1;

export function colour(ns) {
  const at = Math.min(Math.max(Math.log10(ns / fastest), 0), decades - 1e-9), i = Math.floor(at);
  return `rgb(${stops[i].map((from, c) => Math.round(from + (stops[i + 1][c] - from) * (at - i))).join(" ")})`;
}

export const swatch = (style, text) => [el("i.swatch", { style }), text];

export const dot = ns => swatch({ background: colour(ns) });

export const scale = () => el("span.scale", duration(fastest),
  el("i.ramp", { style: { background: `linear-gradient(to right, ${stops.map(s => `rgb(${s.join(" ")})`).join()})` } }), "1 s");

// chip is a host's name with a light, and perhaps a word on its state.
export const chip = (host, up, note) =>
  el(`span.chip.${up ? "" : "down"}`, el(`i.light.${up ? "good" : "bad"}`), el("span.host", host), note && el("span.dim", note));

export const shardLink = (shard, list) => el("button.link", { "data-shard": shard.id, "data-key": `${list}-${shard.id}` }, shard.name ?? shard.id);
