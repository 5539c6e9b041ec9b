// The card of past reviews: a page at a time, each with its image or row, to be corrected or removed.

import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { button, hasFailed, image, isLoaded, labelPicker, notes } from "./parts.js";
import { whatTheModelKeeps } from "./session.js";
import { fields } from "./widgets.js";

export class HistoryCard {
  #end = null; // the page's place, counted from the oldest review; null follows the newest
  #heldEnd = null; // the newest page as it was when the reviewer turned to it, so that others' reviews do not move it
  #search = "";
  #chosen = new Map(); // labels that are picked and not yet saved, by key

  /** `refresh` asks the server for the page that `query` names. */
  constructor(session, refresh) {
    Object.assign(this, { session, refresh });
    const hold = ({ target }) => (this.#heldEnd = target.closest(".past") ? this.#heldEnd ?? session.state.history.end : null);
    for (const kind of ["focusin", "pointerdown"]) document.addEventListener(kind, hold);
  }

  get query() {
    const end = this.#end ?? this.#heldEnd;
    return { search: this.#search, ...(end !== null && { end }) };
  }

  draw() {
    const { reviews, end, total, page_size: size } = this.session.state.history;
    const turn = (name, isOn, to) => button("button", { onclick: () => this.#show(to < total ? to : null) }, isOn, name);
    render($("history"),
      el("div.row", el("h2.grow", "Past reviews"), el("input", {
        id: "search", type: "search", placeholder: "Find a name or a label", "aria-label": "Find a name or a label",
        oninput: ({ target }) => ((this.#search = target.value.trim()), this.#show(null)),
      })),
      total > size && el("div.row.pager",
        turn("Newest", end < total, total), turn("Newer", end < total, end + size), turn("Older", end > size, end - size), turn("Oldest", end > size, size),
        el("span.muted", { id: "range" }, `${number(total - end + 1)} to ${number(total - end + reviews.length)} of ${number(total)}`)),
      !total && el("p.muted", this.#search ? "No review has that name or label." : "None yet. Each is saved as you make it."),
      el("div.grid.past", reviews.map((entry) => this.#entry(entry))),
      notes(this.session, "history"));
  }

  #show(end) {
    [this.#end, this.#heldEnd] = [end, null];
    this.#chosen.clear();
    this.refresh();
  }

  #entry(entry) {
    const { key, name, row, predicted, review: { label } } = entry, chosen = this.#chosen.get(key) ?? label;
    const id = `review-${key}`, isDisplayed = Boolean(row) || isLoaded($(id)?.querySelector("img"));
    const save = (newLabel) => (this.#chosen.delete(key), this.session.correct(entry, newLabel));
    return label !== null && el("article", { id, "aria-label": name },
      !row && image(entry, () => this.draw()),
      el("div.stack.grow",
        el("p", el("b.text", label), label !== predicted && el("span.muted.text", ` (the model said ${predicted})`)),
        el("p.muted.small.text", name),
        row && fields(Object.entries(row)),
        labelPicker({
          title: "Label", labels: this.session.state.labels, chosen, canSave: isDisplayed && chosen !== label,
          onchoose: (picked) => (this.#chosen.set(key, picked), this.draw()), onsave: save,
        }, el("button", { onclick: () => save(null) }, "Remove")),
        hasFailed(entry) && el("p.note.small", "The image could not be loaded."),
        whatTheModelKeeps(entry) && el("p.note.small", whatTheModelKeeps(entry))));
  }
}
