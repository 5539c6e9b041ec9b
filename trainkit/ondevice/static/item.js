// The item under review. It owns the keys, and every label, by key or by button, goes through `#save`.

import { $, el, render } from "./dom.js";
import { percent } from "./format.js";
import { areTyped, assignKeys, labelOfKey, lookUp } from "./keys.js";
import { button, hasFailed, image, isLoaded } from "./parts.js";
import { whatTheModelKeeps } from "./session.js";
import { empty, fields } from "./widgets.js";

const MOST_BUTTONS = 36; // with more labels, only the likeliest have buttons, or those that match what is typed
const LIKELIEST = 9;
const PRELOADED = 12; // images
const CHARACTER = 9; // pixels, about, in a label's button
// Milliseconds:
const TO_SEE = 180; // for which an item must have been on the screen. Nobody reacts sooner.
const DOUBLE_PRESS = 600; // within which a second click on one spot belongs to the first
const TRAILING_ENTER = 700; // within which Enter belongs to the label key before it
const SAME_PLACE = 40; // pixels
const LEAST_VISIBLE = 60; // pixels of the item

export class ItemCard {
  refusal = ""; // why the last key or click saved nothing
  #item = null; // the one that the fields below are about
  #seenSince = null; // null until it has been painted, and while it is off the screen
  #typed = "";
  #last = null; // the last gesture that acted: {time, isLabelKey, x, y}
  #clickedAt = 0;

  constructor(session) {
    this.session = session;
    document.addEventListener("keydown", (event) => this.#onKey(event));
    document.addEventListener("click", ({ timeStamp }) => (this.#clickedAt = timeStamp));
    // Enter confirms. After a click it would otherwise press the clicked button again, on another item.
    document.addEventListener("click", ({ detail, target }) => detail && target.closest("#item button, #learning button") && this.focus());
    for (const kind of ["scroll", "resize", "visibilitychange"]) addEventListener(kind, () => this.#watch(), true);
  }

  draw() {
    const item = this.session.current, isNew = item !== this.#item, hadItem = this.#item !== null;
    if (isNew) [this.#item, this.#seenSince, this.#typed, this.refusal] = [item, null, "", ""];
    if (isNew && $("typed")) $("typed").value = "";
    render($("item"), item ? [this.#looking(item), this.#remarks(item)] : this.#nothing());
    if (isNew && item) $("subject").scrollTop = 0;
    if (isNew && item && hadItem && !this.#isOnScreen) $("item").scrollIntoView();
    this.#watch();
  }

  focus() {
    $("item").focus({ preventScroll: true });
  }

  get #isOnScreen() {
    if (!this.#item || $("item").hidden || document.hidden) return false;
    const { top, bottom, height } = $("subject").getBoundingClientRect(), end = $("saves").lastElementChild?.getBoundingClientRect().top ?? innerHeight;
    return Math.min(bottom, end) - Math.max(top, 0) >= Math.max(height / 2, Math.min(height, LEAST_VISIBLE));
  }

  get #isDisplayed() {
    return this.#isOnScreen && (Boolean(this.#item.row) || isLoaded($("subject").querySelector("img")));
  }

  /** Starts the clock with the frame that paints the item, and stops it when the item leaves the screen. */
  #watch() {
    const item = this.#item, wasSeen = this.#hasBeenSeen;
    if (!this.#isDisplayed) {
      this.#seenSince = null;
      if (wasSeen) this.session.onchange();
    } else if (this.#seenSince === null) {
      const since = (this.#seenSince = { time: Infinity });
      requestAnimationFrame(() => {
        since.time = performance.now();
        setTimeout(() => item === this.#item && this.session.onchange(), TO_SEE + 5);
      });
    }
  }

  get #hasBeenSeen() {
    return this.#seenSince !== null && performance.now() - this.#seenSince.time >= TO_SEE;
  }

  get #exists() {
    return this.#item.in_inbox || this.#item.is_stored;
  }

  /** Why this key or click cannot be meant for the item, or "". */
  #doubtAbout(event) {
    const last = this.#last, since = last ? event.timeStamp - last.time : Infinity;
    const isRepeatedClick = event.type === "click" && event.detail > 0 && last?.x !== undefined && since < DOUBLE_PRESS
      && Math.hypot(event.clientX - last.x, event.clientY - last.y) < SAME_PLACE;
    if (isRepeatedClick) return "That was a double click, and only its first click counted.";
    if (event.key === "Enter" && last?.isLabelKey && since < TRAILING_ENTER) return "A label's key needs no Enter after it, so that Enter saved nothing.";
    if (!this.#isOnScreen) return "The item was not on the screen, so nothing was saved. Here it is.";
    if (!this.#isDisplayed) return "The image is not displayed, so nothing was saved.";
    const hasBeenSeen = this.#seenSince !== null && event.timeStamp - this.#seenSince.time >= TO_SEE;
    return hasBeenSeen ? "" : "This item had only just appeared, so nothing was saved. Press again.";
  }

  /** `label` null removes the item's review. */
  #save(label, event, isLabelKey = false) {
    const doubt = this.#exists ? this.#doubtAbout(event) : "This item has left the inbox, so nothing was saved.";
    if (doubt) return this.#refuse(doubt);
    this.#last = { time: event.timeStamp, isLabelKey, ...(event.type === "click" && event.detail > 0 && { x: event.clientX, y: event.clientY }) };
    return this.session.label(label);
  }

  #skip(event) {
    const doubt = event.type === "click" && this.#doubtAbout(event).startsWith("That was a double");
    if (doubt || !this.#isOnScreen) return this.#refuse(this.#doubtAbout(event));
    this.#last = { time: event.timeStamp, ...(event.type === "click" && event.detail > 0 && { x: event.clientX, y: event.clientY }) };
    return this.session.skip();
  }

  #refuse(reason) {
    this.refusal = reason;
    if (!this.#isOnScreen) $("item").scrollIntoView();
    this.session.onchange();
  }

  /** What Enter saves: the typed label, or else the label that the item has, or else the model's. */
  get #proposal() {
    return this.#typed ? lookUp(this.session.state.labels, this.#typed).label : this.#item.review.label ?? this.#item.probabilities[0][0];
  }

  #confirm(event) {
    if (this.#proposal === undefined) this.#refuse(`No one label fits “${this.#typed}”, so nothing was saved.`);
    else this.#save(this.#proposal, event);
  }

  #looking(item) {
    const { session } = this, { labels } = session.state, isTyped = areTyped(labels), keys = isTyped ? new Map() : assignKeys(labels);
    const [guess, probability] = item.probabilities[0], probabilities = new Map(item.probabilities), proposal = this.#proposal;
    const offered = labels.length <= MOST_BUTTONS ? labels
      : this.#typed ? lookUp(labels, this.#typed).matches.slice(0, MOST_BUTTONS) : [...probabilities.keys()].slice(0, LIKELIEST);
    const canLabel = this.#hasBeenSeen && this.#exists, next = item.row ? [] : session.upcoming.slice(0, PRELOADED);
    const least = Math.min(340, 96 + CHARACTER * Math.max(...labels.map((label) => label.length))); // so that no word breaks
    const choice = (label) => button(label === proposal ? "button.likeliest" : "button", { key: label, onclick: (event) => this.#save(label, event) }, canLabel,
      keys.has(label) && keys.get(label) !== label && el("kbd", keys.get(label)), el("span.text", label), el("span.muted.small", probabilities.has(label) && percent(probabilities.get(label))));
    const action = this.#typed ? "Save" : item.review.label === null ? "Confirm" : "Keep";
    return el(item.row ? "div.looking.of-row" : "div.looking", { "data-answers-itself": true },
      el("div.stack", { id: "subject", tabindex: item.row ? 0 : null }, item.row ? fields(Object.entries(item.row)) : image(item, () => session.onchange()),
        el("p.muted.small.text", { id: "name" }, item.name)),
      el("div.stack",
        el("p.guess", el("span.muted", item.isPast ? "The model said " : "The model says "), el("b.text", { id: "guess" }, guess), probability != null && el("span.muted", ` (${percent(probability)})`)),
        el("div.row",
          el("button", { id: "skip", onclick: (event) => this.#skip(event) }, "Skip ", el("kbd", "→")),
          button("button.primary.text", { id: "confirm", onclick: (event) => this.#confirm(event) }, canLabel && proposal !== undefined,
            action, action !== "Confirm" && proposal !== undefined && ` “${proposal}”`, " ", el("kbd", "Enter")),
          item.review.label !== null && button("button", { id: "remove", onclick: (event) => this.#save(null, event) }, canLabel, "Remove the review")),
        el("h2", "Or it is"),
        isTyped && el("input", {
          id: "typed", type: "text", autocomplete: "off", autocapitalize: "off", placeholder: "Type a label, then Enter", "aria-label": "Type a label",
          oninput: ({ target }) => (([this.#typed, this.refusal] = [target.value.trim(), ""]), session.onchange()),
        }),
        el("div.choices", { style: { gridTemplateColumns: `repeat(auto-fill, minmax(min(${least}px, 100%), 1fr))` } }, offered.map(choice)),
        next.length > 0 && el("div.row.next", el("span.muted.small", "Next"), next.map((upcoming) => image(upcoming)))));
  }

  #nothing() {
    const { state, isBehind } = this.session;
    const words = isBehind ? ["Saving…"]
      : state.waiting ? ["Nothing is left for you", "Another reviewer has the rest on their screen."]
      : state.problem_count ? ["Part of the inbox could not be read", "Nothing else is waiting. What was left out is named below."]
      : state.reviewed ? ["All reviewed", "New files in the inbox show here by themselves."]
      : ["The inbox is empty", "Put files into it, and they show here."];
    return empty(...words);
  }

  #remarks(item) {
    const isGone = !item.in_inbox, who = item.isPast ? "It is labelled" : this.session.isOwn(item.review) ? "You have labelled this" : "Another reviewer has labelled this";
    return [
      item.review.label !== null && `${who} “${item.review.label}”. Choosing another label replaces that.`,
      isGone && !item.is_stored && "This item has left the inbox, so it cannot be labelled. Skip moves to the next.",
      this.#exists && !item.row && hasFailed(item) && "The image could not be loaded, so it cannot be labelled. The page keeps trying.",
      whatTheModelKeeps(item),
    ].map((text) => text && el("p.note", text));
  }

  #onKey(event) {
    const { key, target } = event, { session } = this, isChord = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (!session.state || $("item").hidden || isChord || event.isComposing) return;
    // Learn keeps the focus after it is pressed. Once it is disabled, Enter confirms again, unless it is a double press.
    const isSpent = target.matches("#learning [aria-disabled=true]") && event.timeStamp - this.#clickedAt > DOUBLE_PRESS;
    if ((key === "Enter" || key === " ") && target.matches("button") && !isSpent) return;
    const action = this.#actionFor(event);
    if (!action) return;
    event.preventDefault();
    if (event.repeat) return;
    if (target !== $("typed")) this.focus();
    action();
  }

  #actionFor(event) {
    const { key, target } = event, { session } = this, field = $("typed"), isEditing = target === field && field.value !== "";
    if (key === "Backspace") return target === field ? null : () => session.last && session.undo();
    if (!this.#item) return null;
    if (key === "Enter") return () => (this.#confirm(event), this.#typed || this.focus());
    if (key === "Escape" && field) return () => (([field.value, this.#typed] = ["", ""]), this.focus(), session.onchange());
    if (key === "ArrowRight") return isEditing ? null : () => this.#skip(event);
    if ([...key].length > 1 || key === " ") return null;
    if (field) return void field.focus({ preventScroll: true }); // the character then goes into it
    const label = labelOfKey(assignKeys(session.state.labels), key);
    return label === undefined ? null : () => this.#save(label, event, true);
  }
}
