// Registering workers by address, and running the test model over them.

import { $, el, render } from "./dom.js";
import { duration, number } from "./format.js";
import { layerRange } from "./nodes.js";
import { api } from "./server.js";
import { state, table } from "./widgets.js";

const TIMEOUT = 600e3; // milliseconds, as the layers travel as JSON
let refresh, wasLoaded = false, pending = null;

function workerRow({ worker_id, url, refusal, test_span, last_seen }, now) {
  const condition = refusal ? [state("failed", "refused"), el("p.small", refusal)] : state("ready", "online");
  return [worker_id, url, condition, `${duration(Math.max(0, now - last_seen))} ago`, layerRange(test_span)];
}

/** `cluster` is null unless the server takes workers and the page has the cluster's token. `refreshNow` fetches it again. */
export function showTestModel(cluster, refreshNow) {
  const loaded = cluster?.test_model;
  if (wasLoaded && !loaded) clearResult(); // the server has restarted
  [refresh, wasLoaded] = [refreshNow, Boolean(loaded)];
  if ($("test-model").hidden) $("test-model").open = !cluster?.model; // with no model, it is all there is to run
  $("test-model").hidden = !cluster;
  if (!cluster) return;
  const workers = cluster.roster.filter((worker) => worker.url), keys = workers.map((worker) => worker.worker_id);
  render($("registered"), workers.length > 0 && table(
    ["worker", "address", "state", "last seen", "layers"], workers.map((worker) => workerRow(worker, cluster.time)), { keys, stacked: true }));
  render($("loaded"), loaded ? `Loaded: ${loaded.layers} × ${loaded.width}` : "Not loaded");
  $("run").ariaDisabled = !loaded;
}

function clearResult() {
  pending = null;
  render($("test-result"));
}

/** `work` returns what to show, unless a later request or an edit has come in the meantime. */
function onSubmit(id, work) {
  $(id).onsubmit = async (event) => {
    event.preventDefault();
    render($("test-result"), el("p.muted", "Working…"));
    const call = (pending = work().catch((error) => el("p.note.bad", error.status === 0 ? `The server did not answer at ${error.at.toLocaleTimeString()}.` : error.message))), result = await call;
    if (pending === call) render($("test-result"), result);
    refresh();
  };
}

$("test-text").oninput = clearResult;
onSubmit("register-form", async () => {
  const worker_url = $("worker-url").value;
  const { message } = await api("api/register_worker", { json: { worker_id: new URL(worker_url).host, worker_url, check: true } });
  return el("p.text", message);
});
onSubmit("load-form", async () => {
  await api("api/load_test_model", { json: { layers: +$("test-layers").value, width: +$("test-width").value }, timeout: TIMEOUT });
  return el("p", "The test model is loaded.");
});
onSubmit("run-form", async () => {
  const { output, stages } = await api("api/run_test_model", { json: { text: $("test-text").value }, timeout: TIMEOUT });
  const rows = stages.map(({ node, span, seconds }) => [node ?? "head", layerRange(span), `${(1000 * seconds).toFixed(0)} ms`]);
  return [
    table(["node", "layers", "time"], rows, { stacked: true }),
    el("code", `${output[0].slice(0, 6).map((value) => number(value, 3)).join(", ")}, …`),
  ];
});
