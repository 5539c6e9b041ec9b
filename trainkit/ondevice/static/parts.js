// What both the item under review and the past reviews show.

import { el } from "./dom.js";

const NOTES_SHOWN = 2;
const failedImages = new Set(); // keys
const attempts = new Map(); // by key: how often its image has been asked for again

export const button = (spec, attributes, isOn, ...label) => el(spec, { ...attributes, "aria-disabled": !isOn }, ...label);

/** It has a key, because an <img> whose source changes keeps showing the old image until the new one has loaded. */
export function image({ key, name }, onsettled) {
  const attempt = attempts.get(key) ?? 0;
  return el("img.pixels", {
    key: `${key} ${attempt}`, src: `api/image/${key}?attempt=${attempt}`, alt: name,
    onload: () => (failedImages.delete(key), onsettled?.()), onerror: () => (failedImages.add(key), onsettled?.()),
  });
}

export const isLoaded = (node) => Boolean(node?.complete && node.naturalWidth);
export const hasFailed = ({ key }) => failedImages.has(key);

export function retryImages() {
  for (const key of failedImages) attempts.set(key, (attempts.get(key) ?? 0) + 1);
}

/** A list of all labels. Choosing one saves nothing, since arrow keys choose too: Save or Enter does. */
export function labelPicker({ title, labels, chosen, canSave, onchoose, onsave }, ...more) {
  function onkeydown(event) {
    if (event.key !== "Enter" || !canSave) return;
    event.preventDefault();
    if (!event.repeat) onsave(chosen);
  }
  return el("div.picker",
    el("select", { "aria-label": title, onchange: ({ target }) => onchoose(target.value), onkeydown },
      chosen === null && el("option", { key: "none", value: "", selected: true, disabled: true }, `${title}…`),
      labels.map((label) => el("option", { value: label, selected: label === chosen }, label))),
    button("button", { onclick: () => onsave(chosen) }, canSave, "Save"), more);
}

/** The session's newest notes for a place, after that place's own. */
export function notes(session, place, ...own) {
  const all = session.notes.filter((note) => note.place === place), hidden = all.length - NOTES_SHOWN;
  return el("div.stack.notes", { role: "status" }, own,
    hidden > 0 && el("p.note.bad", `${hidden} more before these:`),
    all.slice(-NOTES_SHOWN).map((note) => el(note.isFailure ? "div.note.row.bad" : "div.note.row",
      el("span.grow", note.text), el("button", { onclick: () => session.dismiss(note) }, "Dismiss"))));
}
