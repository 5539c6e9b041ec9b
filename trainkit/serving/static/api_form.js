// Calling the server's routes by hand, with the same call as a curl command.

import { $, create, el, render } from "./dom.js";
import { command } from "./widgets.js";

let served; // the role and the model, as JSON
let examples = {}; // a request body by route, or null for a GET
let isEdited = false, pending = null;

function examplesFor(role, model, takesWorkers) {
  const input = model?.image ? create(el("canvas", { width: 1, height: 1 })).toDataURL() : model?.row;
  return {
    ...(model?.has_chat && { "POST /v1/chat/completions": { messages: [{ role: "user", content: "Hello" }], max_tokens: 32 } }),
    ...(model?.context && { "POST /v1/completions": { prompt: "the", max_tokens: 32 }, "GET /v1/models": null }),
    ...(input && { "POST /predict": { inputs: [input] } }),
    "POST /api/status": {},
    ...(takesWorkers && { "POST /api/get_workers": {} }),
    ...((takesWorkers || role === "worker") && {
      "POST /api/store_shard": { name: "layer_0_weight", data: [[1, 0], [0, -1]], shape: [2, 2], dtype: "float32" },
      "POST /api/forward": { data: [[1, 2]], shape: [1, 2] },
    }),
  };
}

/** When the server changes, so do the routes. A body that the person has edited stays, if its route does. */
export function showApiForm(role, model, takesWorkers) {
  const latest = JSON.stringify([role, model]), route = $("route").value;
  if (latest === served) return;
  [served, examples] = [latest, examplesFor(role, model, takesWorkers)];
  const keepsBody = isEdited && route in examples;
  $("api").hidden = false;
  render($("route"), Object.keys(examples).map((one) => el("option", { key: one }, one)));
  $("route").value = keepsBody ? route : Object.keys(examples)[0];
  if (keepsBody) onRequestChanged();
  else showExample();
}

function currentRequest() {
  const [method, path] = $("route").value.split(" ");
  return { method, url: new URL(`.${path}`, location), body: method === "GET" ? undefined : $("body").value };
}

function showExample() {
  const example = examples[$("route").value];
  [$("body").value, $("body").hidden, isEdited] = [JSON.stringify(example), !example, false];
  onRequestChanged();
}

function onRequestChanged() {
  const { url, body } = currentRequest(), json = body === undefined ? "" : ` --json '${body.replaceAll("'", "'\\''")}'`;
  render($("curl"), command(`curl ${url} -H "Authorization: Bearer $SECRET_TOKEN"${json}`));
  pending = null;
  render($("answer"));
}

async function answerTo({ method, url, body }) {
  try {
    const response = await fetch(url, { method, body, headers: { "content-type": "application/json" } });
    const text = await response.text(), isJson = response.headers.get("content-type") === "application/json";
    return `${response.status} ${response.statusText}\n${isJson ? JSON.stringify(JSON.parse(text), null, 2) : text}`;
  } catch {
    return "The server does not answer.";
  }
}

$("route").onchange = showExample;
$("body").oninput = () => {
  isEdited = true;
  onRequestChanged();
};
$("api-form").onsubmit = async (event) => {
  event.preventDefault();
  render($("answer"), "Waiting…");
  const call = (pending = answerTo(currentRequest())), answer = await call;
  if (pending === call) render($("answer"), answer);
};
