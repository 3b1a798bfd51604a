// The heat map is one canvas, so 16,384 shards cost no more elements than one.
import { $, el, styled, duration, number } from "./dom.js";

// The scale is logarithmic and fixed, so that a colour always means the same.
// It rises in lightness too, for readers who cannot tell the hues apart.
const stops = [[28, 58, 94], [37, 112, 140], [72, 168, 140], [238, 196, 80], [255, 236, 200]];
const fastest = 1e5, decades = stops.length - 1;
const idle = "#1b212c", noQuorum = "#ff4d6a", changing = "#c9a2ff";

export function colour(ns) {
  const at = Math.min(Math.max(Math.log10(ns / fastest), 0), decades - 1e-9), i = Math.floor(at);
  return `rgb(${stops[i].map((from, c) => Math.round(from + (stops[i + 1][c] - from) * (at - i))).join(" ")})`;
}

const orders = {
  keys: () => 0,
  leader: (a, b) => (a.leader ?? "").localeCompare(b.leader ?? ""),
  latency: (a, b) => (b.no_quorum ?? 0) - (a.no_quorum ?? 0) || (b.latency ?? 0) - (a.latency ?? 0),
};

const canvas = $("heat");
let shards = [], ordered = [], moving = new Set(), grid, hovered;

export function showHeat(overview) {
  shards = overview.shards;
  moving = new Set(overview.changes.map(c => c.shard));
  draw();
}

export function findShard(id) {
  $("find").value = id;
  draw();
}

// layout finds the largest square cells with which all shards fit.
function layout(n, width, height) {
  let columns = Math.max(1, Math.floor(Math.sqrt(n * width / height)));
  while (Math.ceil(n / columns) * (width / columns) > height) columns++;
  const rows = Math.ceil(n / columns);
  columns = Math.ceil(n / rows);
  return { columns, w: width / columns, h: height / rows };
}

function draw() {
  const { width, height } = canvas.getBoundingClientRect(), scale = devicePixelRatio;
  if (!shards.length || !width) return;
  canvas.width = width * scale;
  canvas.height = height * scale;
  ordered = shards.toSorted(orders[$("order").value]);
  grid = layout(ordered.length, width, height);
  const pen = canvas.getContext("2d"), side = Math.min(grid.w, grid.h), gap = side > 16 ? 3 : side > 3.5 ? 1 : 0;
  const cell = i => {
    const x = i % grid.columns, y = Math.floor(i / grid.columns), snap = v => Math.round(v * scale) / scale;
    const left = snap(x * grid.w), top = snap(y * grid.h);
    return [left, top, snap((x + 1) * grid.w) - left - gap, snap((y + 1) * grid.h) - top - gap];
  };
  pen.scale(scale, scale);
  pen.textAlign = "center";
  pen.textBaseline = "middle";
  pen.font = "500 12px Inter, system-ui, sans-serif";
  ordered.forEach((shard, i) => {
    const [x, y, w, h] = cell(i);
    pen.fillStyle = shard.no_quorum ? noQuorum : shard.latency ? colour(shard.latency) : idle;
    pen.fillRect(x, y, w, h);
    if (side < 30) return;
    const roomy = side > 56 && shard.latency;
    pen.fillStyle = shard.no_quorum || shard.latency > 2e6 ? "#10141b" : shard.latency ? "#f2f6fb" : "#8793a6";
    pen.fillText(shard.name ?? shard.id, x + w / 2, y + h / 2 - (roomy ? 8 : 0), w - 4);
    if (roomy) pen.fillText(duration(shard.latency), x + w / 2, y + h / 2 + 9, w - 4);
  });
  // Outlines grow around small cells, so that one in thousands can be seen.
  const outline = (i, style, least) => {
    const [x, y, w, h] = cell(i), grow = Math.max(-1, (least - side) / 2);
    // A dark edge sets the line off from a light cell.
    for (const [ink, width] of side > 16 ? [[idle, 6], [style, 2]] : [[style, 1.5]]) {
      pen.strokeStyle = ink;
      pen.lineWidth = width;
      pen.strokeRect(x - grow, y - grow, w + 2 * grow, h + 2 * grow);
    }
  };
  ordered.forEach((shard, i) => moving.has(shard.id) && outline(i, changing, 0));
  const found = foundIndex();
  if (found >= 0) outline(found, "#fff", 14);
  describe();
}

const foundIndex = () => ordered.findIndex(shard => [String(shard.id), shard.name].includes($("find").value.trim()));

function describe() {
  const shard = ordered[hovered ?? foundIndex()];
  if (!shard) {
    $("shard").replaceChildren(el("span.dim", $("find").value.trim() && hovered === undefined ? "No such shard" : "Point at a shard, or click to keep it"));
    return;
  }
  const facts = [shard.name, shard.leader ? `led by ${shard.leader}` : "no leader", shard.no_quorum && "no quorum",
    ...(shard.latency ? [duration(shard.latency), `${number(shard.rate ?? 0)}/s`] : ["idle"]),
    ...["queue", "sync", "quorum", "apply"].map(stage => shard[stage] && `${stage} ${duration(shard[stage])}`)];
  $("shard").replaceChildren(el("b", `Shard ${shard.id}`), ` · ${facts.filter(Boolean).join(" · ")}`);
}

function indexAt(event) {
  return grid && Math.floor(event.offsetY / grid.h) * grid.columns + Math.min(Math.floor(event.offsetX / grid.w), grid.columns - 1);
}

canvas.addEventListener("mousemove", event => { hovered = indexAt(event); describe(); });
canvas.addEventListener("mouseleave", () => { hovered = undefined; describe(); });
canvas.addEventListener("click", event => findShard(ordered[indexAt(event)]?.id ?? ""));
$("find").addEventListener("input", draw);
$("order").addEventListener("change", draw);
new ResizeObserver(draw).observe(canvas);

const swatch = (style, text) => [styled(el("i.swatch"), style), text];
$("legend").append(
  ...swatch({ background: idle, boxShadow: "inset 0 0 0 1px #465268" }, "idle"), ...swatch({ background: noQuorum }, "no quorum"),
  ...swatch({ boxShadow: `inset 0 0 0 1.5px ${changing}` }, "changing"),
  el("span.scale", duration(fastest),
    styled(el("i.ramp"), { background: `linear-gradient(to right, ${stops.map(s => `rgb(${s.join(" ")})`).join()})` }), "1 s"));
