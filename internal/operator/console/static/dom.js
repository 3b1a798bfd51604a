// Everything on the page is built with el, which takes strings only as text.

export const $ = id => document.getElementById(id);

// el("td.num", "text", node, …) skips children that are false, null or undefined.
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat().filter(child => child || child === 0));
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export const empty = text => el("p.empty", text);

export function duration(ns) {
  if (ns < 999.5e3) return `${Math.round(ns / 1e3)} µs`;
  if (ns < 999.5e6) return `${Number((ns / 1e6).toPrecision(3))} ms`;
  return `${(ns / 1e9).toFixed(2)} s`;
}

export const number = n => (n > 0 && n < 10 ? Number(n.toFixed(1)) : Math.round(n)).toLocaleString("en");

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

export async function ask(path) {
  // A page that was opened with a password in its address may not fetch relative to it.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(10000) });
  if (!response.ok) throw new Error((await response.text()).slice(0, 200));
  return response.json();
}
