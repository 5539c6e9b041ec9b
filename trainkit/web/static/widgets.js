// The small parts that several pages show. Each returns a description, for `render`.

import { el, render } from "./dom.js";
import { percent } from "./format.js";

export const state = (name, label = name) => el("span.state", { "data-state": name }, label);
export const empty = (title, ...text) => el("div.empty.wide", el("h2", title), el("p", ...text));
export const swatch = (colour) => el("span.swatch", { style: { background: colour } });

/** For an image's `onload`: one of a few pixels is drawn as squares, and a photo is smooth. */
export const sharpen = ({ target }) => (target.style.imageRendering = Math.max(target.naturalWidth, target.naturalHeight) > 96 ? "auto" : "");

export function meter(share, colour) {
  const width = `${100 * Math.min(1, Math.max(0, share || 0))}%`;
  return el("div.meter", el("div", { style: { width, background: colour } }));
}

export const stats = (named) => el("dl.stats", Object.entries(named)
  .filter(([, value]) => value != null).map(([name, value]) => el("div", { key: name }, el("dt", name), el("dd", value))));

/** Names beside their values, from [name, value] pairs. Both wrap, so a long name hides no value. */
export const fields = (pairs) => el("dl.fields", pairs.map(([name, value]) =>
  el("div", { key: name }, el("dt.text", name), el("dd.text", value))));

/** `keys` has one for each row, if rows can come, go or move. On a phone, a `stacked` table shows each row as a block,
 * with each cell under the text in `labels`. */
export const table = (heading, rows, { keys = [], stacked = false, labels = heading } = {}) => el("div.scroll", el(stacked ? "table.stacked" : "table",
  heading && el("tr.heading", heading.map((cell) => el("th", cell))),
  rows.map((row, n) => el("tr", { key: keys[n] }, row.map((cell, column) =>
    el("td", { "data-label": stacked && labels[column] }, el("div", cell)))))));

/** A text with its entities marked and labelled. Offsets count code points. One that `isWrong` is drawn as such. */
export function markedText(text, entities, isWrong = () => false) {
  const characters = [...text], between = (start, end) => characters.slice(start, end).join("");
  let position = 0;
  const parts = entities.map((entity) => {
    const before = between(position, entity.start), title = entity.score == null ? null : `score ${percent(entity.score)}`;
    position = Math.max(position, entity.end);
    return [before, el(isWrong(entity) ? "mark.wrong" : "mark", { title }, between(entity.start, entity.end), el("small", entity.label))];
  });
  return el("p.text.marked", { dir: "auto" }, parts, between(position));
}

/** A command line, with a button that copies it. Without TLS there is no clipboard, so it is selected instead. */
export function command(line) {
  async function copy({ currentTarget: button }) {
    getSelection().selectAllChildren(button.previousSibling);
    const copied = navigator.clipboard?.writeText(line) ?? Promise.reject();
    button.dataset.done = await copied.then(() => "Copied", () => "Selected");
    setTimeout(() => delete button.dataset.done, 2000);
  }
  return el("div.command", el("code", line), el("button", { onclick: copy }, "Copy"));
}

/** Render into a box that scrolls. It follows new content only while the reader is at its end. */
export function renderFollowing(box, ...children) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
  render(box, children);
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
