// The bar at the foot of the screen: the last save with its item and an Undo, and why anything was not saved.

import { $, el, render } from "./dom.js";
import { button, image } from "./parts.js";
import { textOf } from "./server.js";

const NOTES_SHOWN = 2;

function lastAction({ item, after, isAnswered, error }) {
  const what = !after ? "Skipped" : after.label === null ? "Removed the review of" : error ? "Not saved:" : isAnswered ? "Saved" : "Saving…";
  return [
    !item.row && image(item),
    el("p.grow", { id: "saved" }, el(error ? "span.bad" : "span", `${what} `), after?.label != null && [el("b", el("bdi", after.label)), " for "], el("bdi", item.name),
      item.row && el("span.muted", ` (${Object.values(item.row).join(", ").slice(0, 200)})`)),
  ];
}

export function showSaves(session, card) {
  const { notes, last } = session, hidden = notes.length - NOTES_SHOWN;
  render($("saves"),
    el("div.stack.notes",
      card.refusal && el("p.note", { id: "refusal" }, card.refusal),
      hidden > 0 && el("p.note.bad", `${hidden} more before these:`),
      notes.slice(-NOTES_SHOWN).map((note) => el(note.error ? "div.note.row.bad" : "div.note.row",
        el("span.grow", note.text, note.error && ` ${textOf(note.error)}`), el("button", { onclick: () => session.dismiss(note) }, "Dismiss")))),
    el("div.row.last", last ? lastAction(last) : el("p.muted.grow", "Each save shows here."),
      button("button", { id: "undo", onclick: () => (session.undo(), card.focus()) }, last, "Undo ", el("kbd", "⌫"))));
}
