// Describing elements, and updating the page in place to match. Users' text only ever becomes text nodes.

import "./clicks.js";

export const $ = (id) => document.getElementById(id);

const SVG_TAGS = ["svg", "path", "text", "circle"];
const PROPERTIES = ["checked", "selected"]; // a person changes these, so their attributes are not enough

/** The description of an element, for `render`: el("p.muted", {title: "..."}, "text", child).
 *
 * An attribute that starts with "on" is a listener, and `style` is an object. `key` (or else `id`) tells an element from
 * its siblings. A button submits its form only with type "submit".
 */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const { key, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) attributes.class = classes.join(" ");
  if (tag === "button") attributes.type ??= "button";
  const name = key ?? attributes.id;
  return new Description(tag, name == null ? spec : `${tag}#${name}`, attributes, children);
}

class Description {
  constructor(tag, key, attributes, children) {
    Object.assign(this, { tag, key, attributes, children });
  }
}

/** A real element, for one that the caller keeps using, such as a canvas. It can be a child in `render`. */
export const create = (description) => patch(blank(description), description);

/** Make a node's children match descriptions, texts and real nodes. Lists are flattened; null, false and "" are skipped.
 *
 * An element whose key was there before is updated and not replaced, so it keeps its focus, scroll position, selection,
 * typed text and playback. Without a key, elements of the same tag and classes are matched in order.
 */
export function render(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  const before = parent.rendered ?? new Map(), counts = new Map();
  parent.rendered = new Map();
  const nodes = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "").map((child) => {
    if (child instanceof Node) return child;
    const name = child instanceof Description ? child.key : "";
    const key = `${counts.set(name, (counts.get(name) ?? 0) + 1).get(name)} ${name}`;
    const node = name ? patch(before.get(key) ?? blank(child), child) : setText(before.get(key) ?? new Text(), String(child));
    parent.rendered.set(key, node);
    return node;
  });
  arrange(parent, nodes);
  if (hadFocus && !parent.contains(document.activeElement)) { // it was removed, and Tab should continue from here
    parent.tabIndex = -1;
    parent.focus({ preventScroll: true });
  }
  return parent;
}

function blank({ tag }) {
  return SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function patch(node, { attributes, children }) {
  const before = node.renderedAttributes ?? {};
  node.renderedAttributes = attributes;
  for (const name in { ...before, ...attributes }) {
    const value = attributes[name];
    if (name.startsWith("on")) node[name] = value || null;
    else if (PROPERTIES.includes(name)) node[name] = Boolean(value);
    else if (name === "style") for (const part in { ...before.style, ...value }) node.style[part] = value?.[part] ?? "";
    else if (value === before[name]) continue;
    else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
    else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
  return render(node, children);
}

/** Text that grows is appended to, which keeps a selection in it. */
function setText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
  return node;
}

/** Moving a node takes the focus from it, so the others move around the one that has it. */
function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || (node.parentNode === parent && node.contains(document.activeElement))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
