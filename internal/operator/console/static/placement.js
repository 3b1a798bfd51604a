// The map of shards by host has a row for each host, and a column for each shard.
import { $, el, penFor, show } from "./dom.js";
import { ink, number, swatch } from "./format.js";
import { describeShard, findShard } from "./heat.js";

const rowHeight = 26, canvas = $("placement");

// Where shards share a pixel, the later role is the one that shows.
const roles = [
  { name: "follower", fill: ink.follower, has: (s, host) => s.voters?.includes(host) },
  { name: "leader", fill: ink.leader, has: (s, host) => s.leader === host },
  { name: "learner", fill: ink.changing, has: (s, host) => s.learners?.includes(host) },
  { name: "down", fill: ink.bad, has: (s, host) => s.down?.includes(host) },
];

let hosts = [], shards = [], pointed;

export function showPlacement(overview) {
  ({ hosts, shards } = overview);
  show("holders", hosts.map(h => el("div", { style: { height: `${rowHeight}px` } },
    el(`b.host.${h.answered ? "" : "bad"}`, h.name), el("span.dim", `${number(h.leading)} / ${number(h.replicas)}`))));
  draw();
  describe();
}

function draw() {
  canvas.style.height = `${hosts.length * rowHeight}px`;
  const { pen, width } = penFor(canvas), step = width / shards.length, gap = step > 12 ? 3 : step > 3 ? 1 : 0;
  hosts.forEach((host, row) => {
    for (const role of roles) {
      pen.fillStyle = role.fill;
      shards.forEach((shard, i) => {
        const left = Math.floor(i * step);
        if (role.has(shard, host.name)) pen.fillRect(left, row * rowHeight + 2, Math.max(1, Math.floor((i + 1) * step) - left - gap), rowHeight - 4);
      });
    }
  });
}

const describe = () => show("placed", shards[pointed] ? describeShard(shards[pointed]) : el("span.dim", "Point at a shard to see its members"));

const indexAt = event => Math.floor(event.offsetX / canvas.clientWidth * shards.length);
canvas.addEventListener("mousemove", event => { pointed = indexAt(event); describe(); });
canvas.addEventListener("mouseleave", () => { pointed = undefined; describe(); });
canvas.addEventListener("click", event => findShard(shards[indexAt(event)]?.id ?? ""));
addEventListener("resize", draw);

show("roles", roles.map(role => swatch({ background: role.fill }, role.name)));
