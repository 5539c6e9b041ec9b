// One reviewer's session: the item under review, the actions that can be undone, and the requests that save them.
// Only the reviewer's own actions replace the item. What the server sends is only ever noted beside it.

import { api } from "./server.js";

const NO_REVIEW = { id: null, label: null };
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);

export class Session {
  state = null; // the server's
  current = null; // the item under review as it was first displayed, with its latest `review`, `learnt` and `in_inbox`
  notes = []; // of {text, place, isFailure}
  #actions = []; // of {item, place, before, after}, newest last. A skip has no `after`.
  #displaced = []; // items that an undo took out of view, which come back next
  #changes = []; // of {key, isAnswered}: requests that `state` may not reflect yet
  #ownIds = new Set(); // of the reviews that were made here
  #sending = Promise.resolve();

  /** `onchange` is called when there is something to draw, and `onsaved` when the server's state has changed. */
  constructor(onchange, onsaved) {
    Object.assign(this, { onchange, onsaved });
  }

  get canUndo() {
    return this.#actions.length > 0;
  }

  get hasUnsaved() {
    return this.#changes.some((change) => !change.isAnswered);
  }

  get isBehind() {
    return this.#changes.length > 0;
  }

  isOwn({ id }) {
    return this.#ownIds.has(id);
  }

  /** The items that follow the current one. */
  get upcoming() {
    const taken = new Set([this.current, ...this.#displaced, ...this.#changes].map((one) => one?.key));
    return [...this.#displaced.toReversed(), ...this.state.queue.filter(({ key }) => !taken.has(key))];
  }

  async refresh(query) {
    const reflected = this.#changes.filter((change) => change.isAnswered);
    this.state = await api(`api/state?${new URLSearchParams({ ...query, current: this.current?.key ?? "" })}`);
    this.#changes = this.#changes.filter((change) => !reflected.includes(change));
    const status = this.state.current;
    if (!this.current) this.#advance();
    else if (status?.key === this.current.key && !this.#changes.some(({ key }) => key === status.key)) Object.assign(this.current, status);
  }

  label(label) {
    const item = this.current;
    this.#act({ item, place: "item", before: item.review, after: { id: newId(), label } }, item.probabilities[0][0]);
    this.#advance();
    this.onchange();
  }

  /** Change a past review. The label null removes it. */
  correct(item, label) {
    this.#act({ item, place: "history", before: item.review, after: label === null ? NO_REVIEW : { id: newId(), label } });
    item.review = this.#actions.at(-1).after;
    this.onchange();
  }

  skip() {
    const item = this.current;
    this.#clearNotes();
    this.#actions.push({ item, place: "item", before: item.review });
    this.#send(item, "item", "was not skipped", () => api("api/skip", { json: { key: item.key } }));
    this.#advance();
    this.onchange();
  }

  undo() {
    const action = this.#actions.pop(), { item, place, before, after } = action;
    this.#clearNotes();
    this.#send(item, "item", "was not undone", async () => {
      if (!after) return api("api/skip", { json: { key: item.key, is_skipped: false } });
      if (action.wasRefused) return;
      const status = await api("api/review", { json: { key: item.key, ...before, replaces: after.id } });
      if (place === "history") this.#note("item", `${item.name} is “${before.label}” again. ${whatTheModelKeeps(status)}`);
    });
    if (place === "item") {
      if (this.current) this.#displaced.push(this.current);
      this.#displaced = this.#displaced.filter(({ key }) => key !== item.key);
      this.current = { ...item, review: before };
    }
    this.onchange();
  }

  /** Resolves when every action so far has been answered. */
  saved() {
    return this.#sending;
  }

  dismiss(note) {
    this.notes = this.notes.filter((other) => other !== note);
    this.onchange();
  }

  #advance() {
    const [next] = this.upcoming;
    this.#displaced.pop();
    this.current = next ? { review: NO_REVIEW, in_inbox: true, ...next } : null;
  }

  #act(action, predicted) {
    const { item, place, before, after } = action;
    this.#clearNotes();
    this.#actions.push(action);
    this.#ownIds.add(after.id);
    this.#send(item, place, "was not saved", async () => {
      const status = await api("api/review", { json: { key: item.key, ...after, replaces: before.id, predicted } }).catch((error) => {
        action.wasRefused = error.status !== 0; // with no answer, it may have been saved
        throw error;
      });
      if (after.label === null) this.#note(place, `The review of ${item.name} is removed. ${whatTheModelKeeps(status)}`);
      else if (place === "item" && whatTheModelKeeps(status)) this.#note(place, `${item.name}: ${whatTheModelKeeps(status)}`);
    });
  }

  /** Requests go one after another, and the page does not wait for them. */
  #send({ key, name }, place, failure, request) {
    const change = { key, isAnswered: false };
    this.#changes.push(change);
    this.#sending = this.#sending.then(request).then(
      () => (this.notes = this.notes.filter((note) => !note.text.startsWith(`${name} ${failure}. `))),
      (error) => this.#note(place, `${name} ${failure}. ${error.message}`, true),
    ).then(() => {
      change.isAnswered = true;
      this.onchange();
      this.onsaved();
    });
  }

  #note(place, text, isFailure = false) {
    this.notes = [...this.notes.filter((note) => note.text !== text), { place, text, isFailure }];
  }

  /** A failure stays until it is dismissed, or the same action succeeds. */
  #clearNotes() {
    this.notes = this.notes.filter((note) => note.isFailure);
  }
}

/** What to tell a reviewer who has changed or taken back a review that Learn has used; "" for any other. */
export function whatTheModelKeeps({ learnt, review }) {
  if (learnt == null || learnt === review.label) return "";
  const remedy = review.label === null ? "label it again and press Learn" : "press Learn";
  return `It was already learnt as “${learnt}”, and the model keeps that. To change the model, ${remedy}, or Roll back to before it was learnt.`;
}
