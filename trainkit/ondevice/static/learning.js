// The card with Learn and Roll back, and the result of the last Learn.

import { $, el, render } from "./dom.js";
import { number, percent } from "./format.js";
import { button } from "./parts.js";
import { api, textOf } from "./server.js";
import { stats, table } from "./widgets.js";

export class LearningCard {
  #isBusy = false;
  #failure = null;
  #rolledBackTo = null;

  /** `refresh` resolves when the session has the server's state. */
  constructor(session, refresh) {
    Object.assign(this, { session, refresh });
  }

  draw() {
    const { generation, parent, figures: metrics, unlearnt, learnt_but_withdrawn: withdrawn, is_learning: isLearning, outcome } = this.session.state;
    const isWorking = this.#isBusy || isLearning;
    render($("learning"),
      el("div.row", el("h2.grow", "Learning"),
        button("button", { id: "rollback", onclick: () => this.#change("api/rollback", { generation }) }, !isWorking && parent, "Roll back"),
        button("button.primary", { id: "learn", onclick: () => this.#change("api/learn", {}) }, !isWorking && unlearnt, "Learn")),
      stats({ checkpoint: generation, "accuracy on the original data": percent(metrics.val_acc) }),
      el("div.stack", { id: "outcome", role: "status" },
        this.#failure && el("p.note.bad", textOf(this.#failure)),
        this.#rolledBackTo === generation && el("p.note", `Rolled back to checkpoint ${generation}. The reviews are kept, and can be learnt again.`),
        withdrawn > 0 && el("p.note", `The model keeps what it learnt from ${number(withdrawn)} ${withdrawn > 1 ? "reviews that have" : "review that has"} `,
          "since been taken back. To change that, review again and press Learn, or Roll back to before that Learn."),
        isWorking ? el("p.muted", "Working… You can continue reviewing.")
          : outcome ? [
            el("p", outcome.promoted ? el("b.good", "Promoted. ") : el("b.bad", "Not promoted. "), outcome.explanation.join(" ")),
            table(outcome.heading, outcome.rows, { stacked: true }),
          ] : el("p.muted", "Learn trains a candidate on the reviews. It replaces the model only if it passes checks on held-out data.")));
  }

  async #change(path, json) {
    [this.#isBusy, this.#failure, this.#rolledBackTo] = [true, null, null];
    this.draw();
    await this.session.saved();
    await api(path, { json, timeout: 3600e3 }).catch((error) => (this.#failure = error));
    await this.refresh();
    if (path === "api/rollback" && !this.#failure) this.#rolledBackTo = this.session.state.generation;
    this.#isBusy = false;
    this.draw();
  }
}
