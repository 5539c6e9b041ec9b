// Calling the server's routes by hand, with the same call as a curl command.

import { $, create, el, render } from "./dom.js";
import { command } from "./widgets.js";

const VARIABLES = { token: "SECRET_TOKEN", key: "TRAINKIT_API_KEY" }; // by what the page's user holds
const UPLOAD = "file"; // in place of a body, for a route that takes a file in a form
let served; // the role, the model and what the user holds, as JSON
let variable; // for the secret in the curl command, if it needs one
let examples = {}; // a request body by route, or null for a GET
let isEdited = false, pending = null;

function examplesFor({ role, model, holds }, takesWorkers) {
  const input = model?.image ? create(el("canvas", { width: 1, height: 1 })).toDataURL() : model?.row;
  const named = model?.models?.length > 1 && { model: $("model").value };
  return {
    ...(model?.has_chat && {
      "POST /v1/chat/completions": { ...named, messages: [{ role: "user", content: "Hello" }], max_tokens: 32 },
      "POST /v1/responses": { ...named, input: "Hello", max_output_tokens: 32 },
    }),
    ...(model?.context && { "POST /v1/completions": { ...named, prompt: "the", max_tokens: 32 }, "GET /v1/models": null }),
    ...(input && { "POST /predict": { inputs: [input] } }),
    ...(model?.entities && { "POST /predict": { inputs: ["Ada booked a table for two at 7pm"] } }),
    ...(model?.embedding && {
      "POST /v1/embeddings": { input: ["How do I pay?"] },
      "POST /predict": { inputs: ["How do I pay?"], documents: ["We take cards.", "We open at nine."] },
    }),
    ...(model?.audio && { "POST /v1/audio/transcriptions": UPLOAD }),
    ...((model?.audio || model?.embedding) && { "GET /v1/models": null }),
    ...(holds === "token" && { "POST /api/status": {} }),
    ...(takesWorkers && { "POST /api/get_workers": {} }),
    ...(((takesWorkers && !model) || role === "worker") && {
      "POST /api/store_shard": { name: "layer_0_weight", data: [[1, 0], [0, -1]], shape: [2, 2], dtype: "float32" },
      "POST /api/forward": { data: [[1, 2]], shape: [1, 2] },
    }),
  };
}

/** When the server changes, so do the routes. A body that the person has edited stays, if its route does. */
export function showApiForm(server, takesWorkers) {
  const latest = JSON.stringify([server.role, server.model, server.holds, $("model").value]), route = $("route").value;
  if (latest === served) return;
  served = latest;
  examples = examplesFor(server, takesWorkers);
  variable = VARIABLES[server.holds];
  const keepsBody = isEdited && route in examples;
  $("api").hidden = !Object.keys(examples).length;
  if ($("api").hidden) return;
  render($("route"), Object.keys(examples).map((name) => el("option", { key: name }, name)));
  $("route").value = keepsBody ? route : Object.keys(examples)[0];
  if (keepsBody) onRequestChanged();
  else showExample();
}

function currentRequest() {
  const [method, path] = $("route").value.split(" ");
  const url = new URL(`.${path}`, location);
  if (examples[$("route").value] !== UPLOAD) return { method, url, body: method === "GET" ? undefined : $("body").value };
  const body = new FormData();
  body.append("file", $("upload").files[0] ?? "");
  return { method, url, body };
}

function showExample() {
  const example = examples[$("route").value];
  [$("body").value, $("body").hidden, isEdited] = [JSON.stringify(example), !example || example === UPLOAD, false];
  $("upload").hidden = !($("upload").required = example === UPLOAD);
  onRequestChanged();
}

function onRequestChanged() {
  const { url, body } = currentRequest(), json = body === undefined ? "" : body instanceof FormData ? " -F file=@clip.wav" : ` --json '${body.replaceAll("'", "'\\''")}'`;
  const header = variable ? ` -H "Authorization: Bearer $${variable}"` : "";
  render($("curl"),
    command(`curl ${url}${header}${json}`),
    variable === VARIABLES.key && el("p.muted.small", `Set ${variable} to your key, which follows “token=” in the address that you were given.`));
  pending = null;
  render($("answer"));
}

async function answerTo({ method, url, body }) {
  try {
    const response = await fetch(url, { method, body, headers: body instanceof FormData ? {} : { "content-type": "application/json" } });
    const text = await response.text(), isJson = response.headers.get("content-type") === "application/json";
    return `${response.status} ${response.statusText}\n${isJson ? JSON.stringify(JSON.parse(text), null, 2) : text}`;
  } catch {
    return `The server did not answer at ${new Date().toLocaleTimeString()}.`;
  }
}

$("route").onchange = showExample;
$("upload").onchange = onRequestChanged;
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
