// One streamed reply from the OpenAI routes: its text so far, and how it ended.

import { request } from "./server.js";

const API_MAX_TOKENS = 1024; // of a chat request that names none
const CUT_OFF = "The connection was lost before the reply ended.";

/** The objects of a stream of server-sent events. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const parts = (rest + value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export class Reply {
  text = "";
  reasoning = "";
  outcome = "running"; // then "done", "stopped" or "failed"
  error = null;
  created = Infinity; // when it began, in seconds by the server's clock
  #abort = new AbortController();
  #sentAt = performance.now();
  #firstAt;
  #lastAt = this.#sentAt;
  #tokens;
  #limit = "";
  #kept = null; // the summary of one that a reload has restored

  constructor(modelName) {
    this.modelName = modelName;
  }

  toJSON() {
    const { modelName, text, reasoning } = this, isRunning = this.outcome === "running";
    return { modelName, text, reasoning, outcome: isRunning ? "stopped" : this.outcome, summary: isRunning ? ["Stopped"] : this.summary };
  }

  static restored({ summary, ...fields }) {
    const reply = Object.assign(new Reply(), fields);
    reply.#kept = summary;
    return reply;
  }

  /** Ends when the reply does, and never throws. `onprogress` is called as the text grows. */
  async stream(path, body, onprogress) {
    const json = { ...body, stream: true, stream_options: { include_usage: true } };
    try {
      let reason;
      for await (const { created, choices: [choice], usage } of events(await request(path, { json, signal: this.#abort.signal }))) {
        this.created = created;
        reason = choice?.finish_reason ?? reason;
        this.#tokens = usage?.completion_tokens;
        this.#add(choice?.text ?? choice?.delta.content, choice?.delta?.reasoning);
        onprogress();
      }
      if (reason === "length") this.#limit = this.#tokens < (body.max_tokens ?? API_MAX_TOKENS) ? "The context is full." : "It stopped at Max tokens, in the settings.";
      this.outcome = "done";
    } catch (error) {
      if (this.#abort.signal.aborted) this.outcome = "stopped";
      else [this.outcome, this.error] = ["failed", error];
    }
  }

  #add(piece = "", reasoning = "") {
    if (!piece && !reasoning) return;
    this.text += piece;
    this.reasoning += reasoning;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
  }

  stop() {
    this.#abort.abort();
  }

  get secondsSilent() {
    return (performance.now() - this.#lastAt) / 1000;
  }

  /** Short status phrases for the reply. */
  get summary() {
    if (this.#kept) return this.#kept;
    if (this.outcome !== "done") return [{ running: "Writing…", stopped: "Stopped", failed: "Cut off" }[this.outcome]];
    if (!this.text) return ["The reply is empty.", this.#limit].filter(Boolean);
    const waited = (this.#firstAt - this.#sentAt) / 1000, writing = (this.#lastAt - this.#firstAt) / 1000;
    return [
      this.#tokens === 1 ? "1 token" : `${this.#tokens} tokens`, `first after ${waited.toFixed(2)} s`,
      writing > 0 && `${((this.#tokens - 1) / writing).toFixed(1)} tokens/s`, this.#limit,
    ].filter(Boolean);
  }
}
