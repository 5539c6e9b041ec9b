// This tab's part in one job: the worker that trains, what it is doing, and the receipts that it has earned.

const KEPT_TURNS = 200;
const randomHex = (bytes) => Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (byte) => byte.toString(16).padStart(2, "0")).join("");
const NAMELESS = `visitor-${randomHex(2)}`;

export class Training {
  doing = { text: "" }; // with `share` of the turn, and `hasFailed`
  turns = []; // newest first, each with its `number`
  #worker = null;
  #volunteer = null;

  /** `base` is the job's address. `onchange` gets each message of the worker. */
  constructor(job, base, invite, onchange) {
    Object.assign(this, { job, base, invite, onchange });
  }

  get isOn() {
    return this.#worker !== null;
  }

  start(name) {
    const { job, base, invite } = this, user = name.replace(/[\s\p{Cc}]+/gu, " ").trim() || NAMELESS;
    this.#volunteer = randomHex(8); // one that has left gets no more turns
    this.#worker = new Worker("static/worker.js", { type: "module" });
    this.#worker.onmessage = ({ data }) => this.#hear(data);
    this.#worker.onerror = () => this.#hear({ text: "This browser could not start the training.", isOver: true, hasFailed: true });
    this.#worker.postMessage({ base, invite, job, volunteer: this.#volunteer, user });
    this.#hear({ text: "Asking for a turn." });
  }

  stop() {
    if (this.isOn) this.#hear({ text: "Stopped.", isOver: true, wasStopped: true });
  }

  #hear(message) {
    if (message.text) this.doing = message;
    if (message.turn) this.turns = [{ ...message.turn, number: (this.turns[0]?.number ?? 0) + 1 }, ...this.turns].slice(0, KEPT_TURNS);
    if (message.isOver) this.#leave();
    this.onchange(message);
  }

  /** The turn is given back, for another to take. */
  #leave() {
    this.#worker.onmessage = this.#worker.onerror = null;
    this.#worker.terminate();
    this.#worker = null;
    fetch(`${this.base}/turns/${this.#volunteer}`, { method: "DELETE", headers: { "x-invite": this.invite }, keepalive: true }).catch(() => {});
  }
}
