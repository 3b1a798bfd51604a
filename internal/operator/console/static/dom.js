// Everything on the page is built with el, which takes strings only as text, and put there with show.

export const $ = id => document.getElementById(id);

const drawings = new Set(["svg", "path", "line"]);

// el("td.num", { title: "…" }, "text", node, …) skips children that are false, null or undefined.
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = drawings.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...attributes } = children.shift();
    Object.assign(node.style, style);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(child => child || child === 0));
  return node;
}

export const empty = text => el("p.empty", text);

// show changes only what differs, so the keyboard's focus and selected text stay. If the
// selected text itself would change, the part is left as it is, and says so.
export function show(id, ...children) {
  const part = $(id), edits = [], selection = getSelection();
  compareChildren(part, el("div", children), edits);
  const held = !selection.isCollapsed && edits.some(({ loses }) => loses && selection.containsNode(loses, true));
  part.classList.toggle("held", held);
  if (held) return;
  // A link or a button has a key, by which the focus follows it to its new place.
  const key = part.contains(document.activeElement) && document.activeElement.dataset.key;
  for (const { apply } of edits) apply();
  if (key && document.activeElement.dataset.key !== key) part.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

function compareChildren(old, fresh, edits) {
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  olds.forEach((child, i) => compare(child, freshes[i], edits));
  if (freshes.length > olds.length) edits.push({ apply: () => old.append(...freshes.slice(olds.length)) });
}

function compare(old, fresh, edits) {
  if (!fresh) edits.push({ loses: old, apply: () => old.remove() });
  else if (old.nodeName !== fresh.nodeName) edits.push({ loses: old, apply: () => old.replaceWith(fresh) });
  else if (old.nodeType === Node.TEXT_NODE) old.data !== fresh.data && edits.push({ loses: old, apply: () => { old.data = fresh.data; } });
  else if (!old.isEqualNode(fresh)) {
    edits.push({ apply: () => copyAttributes(old, fresh) });
    compareChildren(old, fresh, edits);
  }
}

function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's policy forbids a style that is set as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
}

// onClick serves the elements that match a selector, now or later.
export function onClick(selector, serve) {
  addEventListener("click", event => {
    const target = event.target.closest?.(selector);
    if (target) serve(target);
  });
}

// A Pager shortens a long list, and lets the reader ask for more of it.
export class Pager {
  constructor(name, size, redraw) {
    Object.assign(this, { name, size, limit: size });
    onClick(`[data-key="more-${name}"]`, () => { this.limit += this.size; redraw(); });
  }

  page(list) { return list.slice(0, this.limit); }

  button(length) {
    return length > this.limit && el("button.link.more", { "data-key": `more-${this.name}` }, `Show more (${(length - this.limit).toLocaleString("en")} hidden)`);
  }
}

// penFor clears a canvas, and returns a pen that draws in the page's pixels.
export function penFor(canvas) {
  const { width, height } = canvas.getBoundingClientRect(), pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}
