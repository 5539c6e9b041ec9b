// The card of the item under review, and the keys that act on it.

import { $, el, render } from "./dom.js";
import { percent } from "./format.js";
import { NEXT_KEY_WITHIN, assignKeys, lookUp } from "./keys.js";
import { button, hasFailed, image, isLoaded, labelPicker, notes } from "./parts.js";
import { whatTheModelKeeps } from "./session.js";
import { empty, fields } from "./widgets.js";

const MOST_BUTTONS = 36; // with more labels, only the likeliest have buttons
const DOUBLE_PRESS = 600; // milliseconds
const LIKELIEST = 9;
const PRELOADED = 12; // images
const LONG_LABEL = 5; // characters

export class ItemCard {
  #item = null; // the one that the fields below are about
  #isPainted = false;
  #chosen = null; // in the list of all labels
  #typed = ""; // the start of a label of several digits
  #typo = "";
  #timer;
  #clickedAt = 0;

  constructor(session) {
    this.session = session;
    document.addEventListener("keydown", (event) => this.#onKey(event));
    document.addEventListener("click", ({ timeStamp }) => (this.#clickedAt = timeStamp));
    // Enter confirms. After a click it would otherwise press the clicked button again, on another item.
    document.addEventListener("click", ({ detail, target }) => detail && target.closest("#item button, #learning button") && this.#focus());
  }

  draw() {
    const { session } = this, item = session.current, isNew = item !== this.#item, hadItem = this.#item !== null;
    if (isNew) {
      clearTimeout(this.#timer);
      [this.#item, this.#isPainted, this.#chosen, this.#typed, this.#typo] = [item, Boolean(item?.row), null, "", ""];
    }
    render($("item"), item ? this.#looking(item) : this.#nothing(), notes(session, "item", item && this.#remarks(item)));
    if (isNew && hadItem) this.#reveal();
    if (item && !this.#isPainted && isLoaded($("subject").querySelector("img"))) {
      requestAnimationFrame(() => setTimeout(() => { // after the frame that paints it
        if (item === this.#item && !this.#isPainted) (this.#isPainted = true), this.draw();
      }));
    }
  }

  get #canLabel() {
    return this.#isPainted && (this.#item.in_inbox || this.#item.is_stored);
  }

  /** The labels that have a button, and every label's keys. Neither changes while the item is displayed. */
  get #choices() {
    const { labels } = this.session.state;
    const offered = labels.length <= MOST_BUTTONS ? labels : this.#item.probabilities.slice(0, LIKELIEST).map(([label]) => label);
    return { offered, keys: assignKeys(labels, offered) };
  }

  #label(label) {
    if (this.#canLabel) this.session.label(label);
  }

  #looking(item) {
    const { session } = this, { labels } = session.state, { offered, keys } = this.#choices;
    const [guess, probability] = item.probabilities[0], probabilities = new Map(item.probabilities);
    const next = item.row ? [] : session.upcoming.slice(0, PRELOADED);
    const choice = (label) => button(label === guess ? "button.likeliest" : "button", { key: label, onclick: () => this.#label(label) }, this.#canLabel,
      keys.has(label) && keys.get(label) !== label && el("kbd", keys.get(label)), el("span.text", label), el("span.muted.small", percent(probabilities.get(label))));
    return el(item.row ? "div.looking.of-row" : "div.looking",
      el("div.stack", { id: "subject" }, item.row ? fields(Object.entries(item.row)) : image(item, () => this.draw()),
        el("p.muted.small.text", { id: "name" }, item.name)),
      el("div.stack",
        el("p.guess", el("span.muted", "The model says "), el("b.text", { id: "guess" }, guess), el("span.muted", ` (${percent(probability)})`)),
        el("div.row",
          button("button.primary", { id: "confirm", onclick: () => this.#label(guess) }, this.#canLabel, "Confirm ", el("kbd", "Enter")),
          el("button", { id: "skip", onclick: () => session.skip() }, "Skip ", el("kbd", "→")),
          this.#undoButton()),
        el("h2", "Or it is"),
        el(labels.some((label) => label.length > LONG_LABEL) ? "div.choices.long" : "div.choices", offered.map(choice)),
        offered !== labels && labelPicker({
          title: "Another label", labels, chosen: this.#chosen, canSave: this.#canLabel && this.#chosen !== null,
          onchoose: (label) => ((this.#chosen = label), this.draw()), onsave: (label) => this.#label(label),
        }),
        next.length > 0 && el("div.row.next", el("span.muted.small", "Next"), next.map((one) => image(one)))));
  }

  #undoButton() {
    return button("button", { id: "undo", onclick: () => this.session.undo() }, this.session.canUndo, "Undo ", el("kbd", "⌫"));
  }

  #nothing() {
    const { state, isBehind, canUndo } = this.session;
    const words = isBehind || state.waiting ? ["Saving…"]
      : state.problem_count ? ["Part of the inbox could not be read", "Nothing else is waiting. What was left out is named below."]
      : state.reviewed ? ["All reviewed", "New files in the inbox show here by themselves."]
      : ["The inbox is empty", "Put files into it, and they show here."];
    return [empty(...words), canUndo && el("div.row", this.#undoButton())];
  }

  #remarks(item) {
    const isGone = !item.in_inbox, who = this.session.isOwn(item.review) ? "You have" : "Another reviewer has";
    return [
      item.review.label !== null && `${who} labelled this “${item.review.label}”. Skip keeps that label, and choosing one replaces it.`,
      isGone && (item.is_stored ? "This item has left the inbox. Its stored copy can still be labelled." : "This item has left the inbox, so it cannot be labelled. Skip moves to the next."),
      !isGone && !this.#isPainted && hasFailed(item) && "The image could not be loaded, so it cannot be labelled. The page keeps trying.",
      whatTheModelKeeps(item),
      this.#typed && `${this.#typed}… Type the rest of the label, or press Enter.`,
      this.#typo && `There is no label “${this.#typo}”, so nothing was saved.`,
    ].map((text) => text && el("p.note", text));
  }

  #focus() {
    $("item").focus({ preventScroll: true });
  }

  /** Scroll to the item if it is out of view, and say whether it was. */
  #reveal() {
    const box = $("subject")?.getBoundingClientRect(), isOutOfView = box && (box.bottom < 60 || box.top > innerHeight - 60);
    if (isOutOfView) $("item").scrollIntoView();
    return isOutOfView;
  }

  #onKey(event) {
    const { key, target } = event, isChord = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (!this.session.state || isChord || target.matches("input")) return;
    if (target.closest("select, #history") && key !== "Backspace") return;
    // Learn keeps the focus after it is pressed. Once it is disabled, Enter confirms again, unless it is a double press.
    const isSpent = target.matches("#learning [aria-disabled=true]") && event.timeStamp - this.#clickedAt > DOUBLE_PRESS;
    if (key === "Enter" && target.matches("button") && !isSpent && !this.#typed) return;
    const action = this.#actionFor(key);
    if (!action) return;
    event.preventDefault();
    if (event.repeat) return;
    this.#focus();
    if (!this.#reveal() || key === "Backspace") action();
  }

  #actionFor(key) {
    const { session } = this;
    if (this.#typed && ["Backspace", "Escape"].includes(key)) return () => this.#setTyped("");
    if (this.#typed && key === "Enter") return () => this.#finishTyping();
    if (key === "Backspace") return () => session.canUndo && session.undo();
    if (!this.#item) return null;
    if (key === "Enter") return () => $("confirm").click(); // so that Enter twice is one press, as on the button
    if (key === "ArrowRight") return () => session.skip();
    if ([...key].length > 1) return null;
    const { label, canContinue } = lookUp(this.#choices.keys, key);
    return this.#typed || label !== undefined || canContinue ? () => this.#canLabel && this.#type(key) : null;
  }

  #type(key) {
    this.#setTyped(this.#typed + key);
    if (lookUp(this.#choices.keys, this.#typed).canContinue) this.#timer = setTimeout(() => this.#finishTyping(), NEXT_KEY_WITHIN);
    else this.#finishTyping();
  }

  #finishTyping() {
    const { label } = lookUp(this.#choices.keys, this.#typed);
    this.#setTyped("", label === undefined ? this.#typed : "");
    if (label !== undefined) this.#label(label);
  }

  #setTyped(typed, typo = "") {
    clearTimeout(this.#timer);
    [this.#typed, this.#typo] = [typed, typo];
    this.draw();
  }
}
