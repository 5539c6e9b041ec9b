// A run's sites, checkpoints, config and manifest. The heading needs them too, so dashboard.js fetches them.

import { $, el, render } from "./dom.js";
import { number, shown, size } from "./format.js";
import { fields, table } from "./widgets.js";
import { downloadButton, failureOf } from "./actions.js";
import { loading, nameOf } from "./labels.js";

export function show(runs) {
  render($("details"), runs.map((run) => el("div.stack", { key: run.name },
    runs.length > 1 && [el("div.row", el("h1.grow", nameOf(run)), downloadButton(run)), failureOf(run)],
    run.details ? cards(run.details) : loading())));
}

const cards = ({ generations: checkpoints, config, folder, manifest, sites }) => [
  sites.length > 0 && el("div.card.sites", el("h2", "Sites"), el("p.muted.small", "Each site’s training examples and, if it sends them, the joint model’s scores on the data that it holds back."), siteTable(sites)),
  el("div.card", el("h2", "Checkpoints"), checkpoints.length ? checkpointTable(checkpoints.toReversed()) : el("p.muted", "None is stored.")),
  el("div.grid", record("Config", config), record("Manifest", { folder, ...manifest })),
];

function siteTable(sites) {
  const columns = [...new Set(sites.flatMap(Object.keys))].filter((key) => sites.some((one) => one[key] != null));
  const rows = sites.map((one) => columns.map((key) => (key === "site" ? el("bdi", one.site) : number(one[key]))));
  return table(columns, rows, { keys: sites.map((one) => one.site) });
}

const checkpointTable = (checkpoints) => table(["name", "step", "score", "size", "saved", "weights", ""], checkpoints.map((one) => [
  one.name, number(one.step), number(one.score), size(one.bytes), one.saved_at ? new Date(one.saved_at).toLocaleString() : "–",
  el("code", { title: shown(one.weights_sha256) }, shown(one.weights_sha256).slice(0, 12)),
  ["current", "best", "set_aside"].filter((mark) => one[mark]).join(", ").replace("_", " "),
]), { keys: checkpoints.map((one) => one.name) });

function record(title, entries) {
  const value = (content) => (shown(content).length > 200
    ? el("details", el("summary.small", "show"), el("pre", JSON.stringify(content, null, 2))) : shown(content));
  const pairs = Object.entries(entries).map(([key, content]) => [key, value(content)]);
  return el("div.card", el("h2", title), pairs.length ? fields(pairs) : el("p.muted", "This run has none."));
}
