// The heat map is one canvas, so 16,384 shards cost no more elements than one.
import { $, el, onClick, penFor, show } from "./dom.js";
import { colour, count, duration, ink, number, scale, swatch } from "./format.js";
import { members, trouble } from "./shards.js";

const usualHeight = 288, leastBand = 30, bandGap = 6;

// Each order divides the shards into bands.
const orders = {
  keys: shards => [{ shards }],
  latency: shards => [{ shards: shards.toSorted((a, b) => (b.no_quorum ?? 0) - (a.no_quorum ?? 0) || (b.latency ?? 0) - (a.latency ?? 0)) }],
  leader: shards => [...Map.groupBy(shards, s => s.leader ?? "")].sort(([a], [b]) => a.localeCompare(b))
    .map(([leader, shards]) => ({ title: leader ? el("b.host", leader) : el("b.bad", "no leader"), shards })),
};

const canvas = $("heat");
let shards = [], bands = [], moving = new Set(), pointer;

export function showHeat(overview) {
  shards = overview.shards;
  moving = new Set(overview.changes.map(c => c.shard));
  draw();
}

export function findShard(id) {
  $("find").value = id;
  draw();
}

const isFound = shard => [String(shard.id), shard.name].includes($("find").value.trim());

// grid finds the largest square cells with which n shards fit.
function grid(n, width, height) {
  let columns = Math.max(1, Math.floor(Math.sqrt(n * width / height)));
  while (Math.ceil(n / columns) * (width / columns) > height && columns < n) columns++;
  const rows = Math.ceil(n / columns);
  columns = Math.ceil(n / rows);
  return { columns, w: width / columns, h: height / rows };
}

function draw() {
  bands = shards.length ? orders[$("order").value](shards) : [];
  let top = 0;
  for (const band of bands) {
    Object.assign(band, { top, height: Math.max(leastBand, Math.floor((usualHeight + bandGap) * band.shards.length / shards.length) - bandGap) });
    top += band.height + bandGap;
  }
  canvas.style.height = `${Math.max(usualHeight, top - bandGap)}px`;
  show("bands", bands.filter(b => b.title).map(b => el("div", { style: { height: `${b.height + bandGap}px` } }, b.title, el("span.dim", count(b.shards.length, "shard")))));
  const { pen, width } = penFor(canvas);
  Object.assign(pen, { textAlign: "center", textBaseline: "middle", font: "500 12px Inter, system-ui, sans-serif" });
  if (width) for (const band of bands) drawBand(pen, Object.assign(band, grid(band.shards.length, width, band.height)));
  describe();
}

function drawBand(pen, band) {
  const side = Math.min(band.w, band.h), gap = side > 16 ? 3 : side > 3.5 ? 1 : 0;
  const snap = v => Math.round(v * devicePixelRatio) / devicePixelRatio;
  const cell = i => {
    const x = i % band.columns, y = Math.floor(i / band.columns), left = snap(x * band.w), top = snap(y * band.h);
    return [left, band.top + top, snap((x + 1) * band.w) - left - gap, snap((y + 1) * band.h) - top - gap];
  };
  band.shards.forEach((shard, i) => drawCell(pen, shard, side, ...cell(i)));
  // Outlines grow around small cells, so that one in thousands can be seen.
  const outline = (i, style, least) => {
    const [x, y, w, h] = cell(i), grow = Math.max(-1, (least - side) / 2);
    // A dark edge sets the line off from a light cell.
    for (const [strokeStyle, lineWidth] of side > 16 ? [[ink.idle, 6], [style, 2]] : [[style, 1.5]]) {
      Object.assign(pen, { strokeStyle, lineWidth }).strokeRect(x - grow, y - grow, w + 2 * grow, h + 2 * grow);
    }
  };
  band.shards.forEach((shard, i) => moving.has(shard.id) && outline(i, ink.changing, 0));
  const found = band.shards.findIndex(isFound);
  if (found >= 0) outline(found, "#fff", 14);
}

function drawCell(pen, shard, side, x, y, w, h) {
  pen.fillStyle = shard.no_quorum ? ink.bad : shard.latency ? colour(shard.latency) : ink.idle;
  pen.fillRect(x, y, w, h);
  if (shard.down && !shard.no_quorum) {
    pen.fillStyle = ink.bad;
    const corner = side > 8 ? Math.min(side * .42, 22) : side;
    pen.fill(new Path2D(`M${x + w} ${y}h${-Math.min(corner, w)}L${x + w} ${y + Math.min(corner, h)}z`));
  }
  if (side < 26) return;
  const detail = side > 56 && (shard.no_quorum ? trouble(shard) : shard.latency && duration(shard.latency));
  pen.fillStyle = shard.no_quorum || shard.latency > 2e6 ? "#10141b" : shard.latency ? "#f2f6fb" : "#8793a6";
  pen.fillText(shard.name ?? shard.id, x + w / 2, y + h / 2 - (detail ? 8 : 0), w - 4);
  if (detail) pen.fillText(detail, x + w / 2, y + h / 2 + 9, w - 4);
}

function shardAt({ x, y }) {
  const band = bands.findLast(b => b.top <= y);
  return band?.shards[Math.floor((y - band.top) / band.h) * band.columns + Math.min(Math.floor(x / band.w), band.columns - 1)];
}

export function describeShard(shard) {
  const facts = [shard.name, shard.leader && `led by ${shard.leader}`,
    ...(shard.latency ? [duration(shard.latency), `${number(shard.rate ?? 0)}/s`] : [!shard.no_quorum && "idle"]),
    ...["queue", "sync", "quorum", "apply"].map(stage => shard[stage] && `${stage} ${duration(shard[stage])}`)];
  return [el("b", `Shard ${shard.id}`), trouble(shard) && el("span.bad", ` · ${trouble(shard)}`),
    facts.filter(Boolean).map(fact => ` · ${fact}`).join(""), " ", members(shard)];
}

function describe() {
  const shard = pointer ? shardAt(pointer) : shards.find(isFound);
  show("shard", shard ? describeShard(shard) : el("span.dim", $("find").value.trim() && !pointer ? "No such shard" : "Point at a shard, or click to keep it"));
}

const place = event => ({ x: event.offsetX, y: event.offsetY });
canvas.addEventListener("mousemove", event => { pointer = place(event); describe(); });
canvas.addEventListener("mouseleave", () => { pointer = undefined; describe(); });
canvas.addEventListener("click", event => findShard(shardAt(place(event))?.id ?? ""));
onClick("[data-shard]", link => {
  findShard(link.dataset.shard);
  $("shard").scrollIntoView({ block: "nearest" });
});
$("find").addEventListener("input", draw);
$("order").addEventListener("change", draw);
addEventListener("resize", draw);

show("legend", swatch({ background: ink.idle, boxShadow: "inset 0 0 0 1px #465268" }, "idle"), swatch({ background: ink.bad }, "no quorum"),
  swatch({ background: `linear-gradient(225deg, ${ink.bad} 40%, #465268 0)` }, "member down"),
  swatch({ boxShadow: `inset 0 0 0 1.5px ${ink.changing}` }, "changing"), scale());
