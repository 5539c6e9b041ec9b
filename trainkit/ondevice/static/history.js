// The view of past reviews: a page at a time, each with its image or row. Nothing is saved from here.

import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { button, image } from "./parts.js";
import { whatTheModelKeeps } from "./session.js";
import { fields } from "./widgets.js";

export class HistoryCard {
  #end = null; // the page's place, counted from the oldest review. It is fixed, so that others' reviews do not move the page.
  #search = "";

  /** `refresh` asks the server for the page that `query` names. `onopen` gets a review that is to be changed. */
  constructor(session, refresh, onopen) {
    Object.assign(this, { session, refresh, onopen });
  }

  get query() {
    return { search: this.#search, ...(this.#end !== null && { end: this.#end }) };
  }

  /** Show the newest reviews. */
  async reset() {
    await this.session.saved();
    await this.#show(null);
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
      el("div.grid.past", reviews.map((entry) => this.#entry(entry))));
  }

  async #show(end) {
    this.#end = end;
    const asked = JSON.stringify(this.query);
    await this.refresh();
    if (asked === JSON.stringify(this.query)) this.#end = this.session.state.history.end;
  }

  #entry(entry) {
    const { key, name, row, predicted, review: { label } } = entry;
    return el("article", { key, "aria-label": name },
      !row && image(entry),
      el("div.stack.grow",
        el("p", el("b.text", label), label !== predicted && el("span.muted.text", ` (the model said ${predicted})`)),
        el("p.muted.small.text", name),
        row && fields(Object.entries(row)),
        el("div", el("button", { onclick: () => this.onopen(entry) }, "Change")),
        whatTheModelKeeps(entry) && el("p.note.small", whatTheModelKeeps(entry))));
  }
}
