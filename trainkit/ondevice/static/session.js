// One reviewer's session: the item under review, the actions that can be undone, and the requests that save them.
// Only the reviewer's own actions replace the item. What the server sends is only ever noted beside it.

import { api } from "./server.js";

const NO_REVIEW = { id: null, label: null };
const RETRY_AFTER = 1000; // milliseconds
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);

/** The same after a reload, so that the server does not keep this tab's item for a reviewer who has left. */
function reviewerId() {
  try {
    if (performance.getEntriesByType("navigation")[0]?.type !== "reload") sessionStorage.removeItem("reviewer");
    return (sessionStorage.reviewer ??= newId());
  } catch {
    return newId();
  }
}

/** Every request may be repeated, so one that gets no answer is sent until it does. */
async function post(path, json) {
  for (;;) {
    try {
      return await api(path, { json });
    } catch (error) {
      if (error.status !== 0) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_AFTER));
    }
  }
}

export class Session {
  state = null; // the server's
  current = null; // the item under review as it was first displayed, with its latest `review`, `learnt` and `in_inbox`
  notes = []; // of {text, error}
  #id = reviewerId();
  #actions = []; // of {item, before, after, isAnswered, error}, newest last. A skip has no `after`.
  #displaced = []; // items that an undo or a past review took out of view, which come back next
  #changes = []; // of {key, isAnswered}: requests that `state` may not reflect yet
  #ownIds = new Set(); // of the reviews that were made here
  #sending = Promise.resolve();

  /** `onchange` is called when there is something to draw, and `onsaved` when the server's state has changed. */
  constructor(onchange, onsaved) {
    Object.assign(this, { onchange, onsaved });
  }

  /** The action that `undo` would take back. */
  get last() {
    return this.#actions.at(-1);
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
    const held = { reviewer: this.#id, current: this.current?.key ?? "", upcoming: (this.current && this.upcoming[0]?.key) ?? "" };
    this.state = await api(`api/state?${new URLSearchParams({ ...query, ...held })}`);
    this.#changes = this.#changes.filter((change) => !reflected.includes(change));
    const status = this.state.current;
    if (!this.current) this.#advance();
    else if (status?.key === this.current.key && !this.#changes.some(({ key }) => key === status.key)) Object.assign(this.current, status);
  }

  /** The label null removes the item's review. The label that it has already changes nothing. */
  label(label) {
    const item = this.current, before = item.review;
    if (label !== before.label) {
      const action = { item, before, after: label === null ? NO_REVIEW : { id: newId(), label } };
      this.#ownIds.add(action.after.id);
      this.#act(action, "was not saved.", async () => {
        const status = await post("api/review", { key: item.key, ...action.after, replaces: before.id, predicted: item.probabilities[0][0] });
        if (whatTheModelKeeps(status)) this.#note(`${item.name}: ${whatTheModelKeeps(status)}`);
      });
    }
    this.#advance();
    this.onchange();
  }

  /** Make a past review the item under review. */
  open(entry) {
    this.#show({ ...entry, probabilities: [[entry.predicted, null]], isPast: true });
    this.onchange();
  }

  skip() {
    const item = this.current;
    this.#act({ item, before: item.review }, "was not skipped.", () => post("api/skip", { key: item.key }));
    this.#advance();
    this.onchange();
  }

  undo() {
    const action = this.#actions.pop(), { item, before, after } = action;
    this.#clearNotes();
    this.#send({ item }, "was not undone.", async () => {
      if (!after) await post("api/skip", { key: item.key, is_skipped: false });
      else if (!action.error) await post("api/review", { key: item.key, ...before, replaces: after.id });
    });
    this.#show({ ...item, review: before });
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

  #show(item) {
    this.#displaced = [...this.#displaced, this.current].filter((other) => other && other.key !== item.key);
    this.current = item;
  }

  #advance() {
    const [next] = this.upcoming;
    this.#displaced.pop();
    this.current = next ? { review: NO_REVIEW, in_inbox: true, ...next } : null;
  }

  #act(action, failure, request) {
    this.#clearNotes();
    this.#actions.push(action);
    this.#send(action, failure, request);
  }

  /** Requests go one after another, and the page does not wait for them. */
  #send(action, failure, request) {
    const change = { key: action.item.key, isAnswered: false }, text = `${action.item.name} ${failure}`;
    this.#changes.push(change);
    this.#sending = this.#sending.then(request).then(
      () => (this.notes = this.notes.filter((note) => note.text !== text)),
      (error) => this.#note(text, (action.error = error)),
    ).then(() => {
      change.isAnswered = action.isAnswered = true;
      this.onchange();
      this.onsaved();
    });
  }

  #note(text, error = null) {
    this.notes = [...this.notes.filter((note) => note.text !== text), { text, error }];
  }

  /** A failure stays until it is dismissed, or the same action succeeds. */
  #clearNotes() {
    this.notes = this.notes.filter((note) => note.error);
  }
}

/** What to tell a reviewer who has changed or taken back a review that Learn has used; "" for any other. */
export function whatTheModelKeeps({ learnt, review }) {
  if (learnt == null || learnt === review.label) return "";
  const remedy = review.label === null ? "label it again and press Learn" : "press Learn";
  return `It was already learnt as “${learnt}”, and the model keeps that. To change the model, ${remedy}, or Roll back to before it was learnt.`;
}
