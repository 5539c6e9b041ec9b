// The page of a head or a worker: what it serves, and which of the other parts apply to that.

import { showApiForm } from "./api_form.js";
import { showChat } from "./chat.js";
import { $, el, render } from "./dom.js";
import { number, size } from "./format.js";
import { layerRange, showNodes } from "./nodes.js";
import { showPredict } from "./predict.js";
import { api, poll } from "./server.js";
import { showTestModel } from "./test_model.js";
import { stats, state } from "./widgets.js";

const STATE_STYLES = { ready: "ready", connected: "ready", loading: "running", waiting: "paused" };
const NO_MODEL = "This head serves no model. To see its nodes, add ?token= and the cluster's token to this page's address.";
let server, cluster, worker; // as last known. Only the cluster's token opens the last two.
let isStale = false;

function summary(name, condition, figures, problem) {
  document.title = `${name} · trainkit`;
  const current = isStale ? "no connection" : condition;
  return [
    el("div.row", el("h1", name), el("span", { id: "state" }, state(STATE_STYLES[current] ?? "lost", current))),
    stats(figures),
    problem && el("p.note", problem),
  ];
}

function headSummary({ model, state, problem }) {
  return summary(model?.models?.length > 1 ? `${model.models.length} models` : model?.name ?? "No model", state, {
    layers: model?.layers, precision: model?.dtype, context: model?.context && number(model.context),
    predicts: model?.target, classes: model?.labels && number(model.labels.length), columns: model?.columns?.length,
    labels: model?.entities?.length, dimensions: model?.embedding?.dimensions, language: model?.audio?.language,
    "image size": model?.image && `${model.image[2]} × ${model.image[1]}`, step: model?.step && number(model.step),
    workers: cluster?.workers.length || null,
  }, model || cluster ? problem : NO_MODEL);
}

function workerSummary({ node_id, connected, head, span, memory, resident, cached_tokens, device, shards }) {
  return summary(node_id, connected ? "connected" : "connecting", {
    head, layers: layerRange(span), offers: size(memory), "process uses": size(resident),
    "cached tokens": number(cached_tokens), device, "test shards": number(shards.length),
  }, !connected && `This worker is not connected to the head at ${head}. It keeps trying.`);
}

function draw() {
  if (!server) return;
  const model = server.model, takesWorkers = Boolean(cluster && (!model || model.layers));
  render($("role"), worker ? "Worker" : takesWorkers || !model ? "Head" : "Model server");
  render($("summary"), worker ? workerSummary(worker) : headSummary(server));
  showChat(model?.context ? server : null, cluster, isStale);
  showPredict(model && !model.context ? model : null);
  showNodes(takesWorkers ? cluster : null);
  showApiForm(server, takesWorkers);
  showTestModel(takesWorkers ? cluster : null, refresh);
}

const refresh = poll(async () => {
  const latest = await api("summary"); // each time, because the server may have restarted in another role
  const details = latest.role === "worker" ? await api("api/status") : latest.holds === "token" ? await api("api/cluster") : null;
  server = latest;
  worker = server.role === "worker" ? details : null;
  cluster = server.role === "head" ? details : null;
  draw();
}, 1000, "trainkit serve", (hasFailed) => {
  isStale = hasFailed;
  draw();
});
