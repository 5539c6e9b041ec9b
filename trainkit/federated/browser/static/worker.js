// The volunteer itself, off the page's thread: it asks for a turn, trains, sends the update, and repeats.

import { Graph } from "./graph.js";
import { Mlp } from "./mlp.js";
import { optimizer } from "./optimizer.js";
import { deflate, gatherLevels, inflate, pack, quantise, shardFrom, sparsify, unpack, weightsFrom } from "./packed.js";

const MAX_REFUSALS = 5; // in a row
const say = (text, share) => postMessage({ text, share });

/** Numbers from 0 to 1: a counter through an integer hash. */
function randomFrom(seed) {
  return () => {
    let bits = (seed = (seed + 0x9e3779b9) | 0);
    bits = Math.imul(bits ^ (bits >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return ((bits ^ (bits >>> 16)) >>> 0) / 2 ** 32;
  };
}

/** Let the heartbeat's timer run. A message, unlike a timeout, is not delayed in a background tab. */
function yieldToTimers() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => ((port1.onmessage = () => (port1.close(), resolve())), port2.postMessage(null)));
}

async function train({ model, update, config }, shard, turn) {
  const random = randomFrom(turn.seed + 7919 * turn.round), { weights, gradient } = model, start = weights.slice();
  const order = Int32Array.from({ length: shard.n }, (_, index) => index), rows = new Int32Array(model.n);
  const { proximal } = config.federated;
  let drawn = 0, total = 0, shownAt = 0;
  for (const [step, rate] of turn.rates.entries()) {
    for (let row = 0; row < model.n; row++) { // shuffled as it is drawn, so no example comes twice before all have
      const place = drawn++ % shard.n, other = place + Math.floor(random() * (shard.n - place));
      [order[place], order[other]] = [order[other], order[place]];
      rows[row] = order[place];
    }
    total += await model.lossOn(shard, rows, config.model.dropout, random);
    if (proximal) for (let i = 0; i < gradient.length; i++) gradient[i] += proximal * (weights[i] - start[i]);
    update(rate);
    if (performance.now() < shownAt + 100) continue;
    say(`Training in round ${turn.round}.`, step / turn.rates.length);
    await yieldToTimers();
    shownAt = performance.now();
  }
  return total / turn.rates.length;
}

/** The update's form and its parts, and what int8 has rounded off. */
async function encoded({ model, config, unsent, densities }, start) {
  const { compress } = config.federated;
  if (compress === "none") return { form: "float32", parts: [model.weights], unsent };
  const difference = unsent.map((left, i) => model.weights[i] - start[i] + left);
  const [scales, levels] = compress === "sparse" ? sparsify(difference, densities) : quantise(difference);
  const floats = [scales, model.weights.subarray(unsent.length)];
  if (compress === "int8") return { form: compress, parts: [...floats, levels], unsent: difference };
  return { form: compress, parts: [await deflate([...floats, ...gatherLevels(levels)])], unsent };
}

async function lend({ base, invite, job, volunteer, user }) {
  /** Every request may be repeated, so a lost connection or a restart only costs time. */
  async function ask(route, { timeout = 300000, ...options } = {}) {
    for (let wait = 300; ; wait = Math.min(1.5 * wait, 10000)) {
      try {
        const headers = { "x-invite": invite, ...options.headers };
        const response = await fetch(`${base}/${route}`, { ...options, headers, signal: AbortSignal.timeout(timeout) });
        if (response.status < 500 && response.status !== 429) return { status: response.status, body: await response.arrayBuffer() };
      } catch { /* reported below */ }
      say("The coordinator does not answer. Trying again.");
      await new Promise((resolve) => setTimeout(resolve, wait));
    }
  }
  const parsed = ({ body }) => JSON.parse(new TextDecoder().decode(body));
  async function need(route, options) {
    const reply = await ask(route, options);
    if (reply.status !== 200) throw new Error(parsed(reply).detail);
    return reply;
  }

  const post = (body) => ({ method: "POST", headers: { "x-invite": invite, "content-type": "application/json" }, body: JSON.stringify(body) });

  /** They are sent from here and not from the page, whose timers a background tab slows to one a minute. */
  function startHeartbeats({ round, shard, ticket, heartbeat_every: seconds }) {
    const beat = post({ round, shard, task_id: ticket.task_id });
    const send = () => fetch(`${base}/turns/${volunteer}/heartbeat`, { ...beat, signal: AbortSignal.timeout(5000) }).catch(() => {});
    return setInterval(send, 1000 * seconds);
  }

  let runtime = null, attempts = 0;

  async function openGraph() {
    for (;;) {
      const { state, reason, graph } = parsed(await need("browser"));
      if (state === "refused") throw new Error(reason);
      say(graph ? "Fetching the model and its runtime." : "The coordinator is exporting the model for browsers.");
      if (graph) {
        runtime ??= await Graph.fetchRuntime(attempts++).catch(() => null);
        const reply = runtime && await ask("graph");
        if (reply?.status === 200) return Graph.open(runtime, graph, reply.body);
        say("The connection dropped while the model was being fetched. Trying again.");
      }
      await new Promise((resolve) => setTimeout(resolve, Math.min(10000, 500 * (1 + attempts))));
    }
  }

  async function build() {
    const { id, config, densities } = parsed(await need("recipe"));
    const model = job.in_browser ? new Mlp(job.layers, config.train.batch) : await openGraph();
    return { recipe: id, config, densities, model, update: optimizer(model, config.optim), unsent: new Float32Array(model.gradient.length) };
  }

  let kit = job.in_browser ? null : await build(); // a graph takes a while, so it is fetched before a turn is held
  let shard = null, weights = null, sha256 = "", patience = 1, refusals = 0, heartbeats, lastRound;
  for (;;) {
    clearInterval(heartbeats);
    const asking = post({ volunteer, user, holds: shard?.number, patience, heartbeats: true, rates: true });
    const turn = parsed(await need("turns", { ...asking, timeout: 40000 }));
    if (["done", "cancelled"].includes(turn.status)) return `The job is ${turn.status}. Thank you.`;
    if (!turn.ticket) {
      say(turn.wait);
      patience = turn.status === "running" && turn.round === lastRound ? 1 : 10; // the first wait counts down the seconds
      continue;
    }
    [patience, lastRound, heartbeats] = [0, turn.round, startHeartbeats(turn)];
    if (kit?.recipe !== turn.recipe) kit = await build();
    const { model } = kit;
    if (shard?.number !== turn.shard) {
      say("Fetching your part of the data.");
      shard = { number: turn.shard, ...shardFrom(...unpack((await need(`shards/${turn.shard}`)).body)) };
    }
    while (sha256 !== turn.weights) { // step by step, if the job has steps
      const [header, payload] = unpack((await need(`weights?have=${sha256}`)).body);
      const bytes = header.form === "sparse" ? await inflate(payload) : payload;
      [weights, sha256] = [weightsFrom(header, bytes, weights, model.gradient.length), header.sha256];
      if (header.round < turn.round && header.form !== "float32") continue;
      postMessage({ weights, round: header.round });
      break;
    }
    if (sha256 !== turn.weights) continue; // the round closed meanwhile

    model.weights.set(weights);
    const started = performance.now(), loss = await train(kit, shard, turn);
    const rate = (1000 * turn.rates.length * model.n) / (performance.now() - started);
    const { form, parts, unsent } = await encoded(kit, weights), message = pack({ round: turn.round, base: sha256, form }, parts);
    const ticket = JSON.stringify(turn.ticket).replace(/[^ -~]/g, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);
    say("Sending the update.", 1);
    const reply = await ask("submit", { method: "POST", headers: { "x-ticket": ticket, "x-sig": turn.sig }, body: message });
    const answer = parsed(reply);
    if (reply.status === 200) [kit.unsent, refusals] = [unsent, 0];
    else if (![400, 401, 409].includes(reply.status) || (refusals += reply.status === 400) === MAX_REFUSALS) throw new Error(answer.detail);
    if (!Number.isFinite(loss)) kit = null; // its optimizer's state is not finite either
    postMessage({ turn: { round: turn.round, loss, rate, ...answer } });
  }
}

onmessage = ({ data }) => lend(data).then(
  (text) => postMessage({ text, isOver: true }), (error) => postMessage({ text: error.message, isOver: true, hasFailed: true }));
