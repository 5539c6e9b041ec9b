// The nodes of a cluster: which layers each holds, what has happened lately, and how to add one.

import { $, el, render } from "./dom.js";
import { number, percent, size } from "./format.js";
import { command, meter, swatch, table } from "./widgets.js";

const COLOURS = ["#2f6fde", "#1a7f4b", "#a8570c", "#8347c9", "#0e7c8c", "#c23a6f", "#66701a", "#5a6478"];
const HEADING = ["node", "layers", "memory", "process uses", "cached tokens", "round trip", "device"];
let colours = new Map(); // by node key

export const layerRange = (span) => (!span ? "–" : span[1] - span[0] > 1 ? `${span[0]} to ${span[1] - 1}` : `${span[0]}`);

/** A node keeps its colour while it is there, and a new one gets the least used. */
function assignColours(keys) {
  colours = new Map([...colours].filter(([key]) => keys.includes(key)));
  const uses = (colour) => [...colours.values()].filter((used) => used === colour).length;
  for (const key of keys) if (!colours.has(key)) colours.set(key, COLOURS.reduce((a, b) => (uses(b) < uses(a) ? b : a)));
}

function layerBar(nodes) {
  const holders = nodes.filter((node) => node.span).sort((a, b) => a.span[0] - b.span[0]);
  return holders.length > 0 && el("div.layers", holders.map(({ key, name, span }) => el("div.cut", {
    key, title: `${name}: ${layerRange(span)}`, style: { flex: span[1] - span[0], background: colours.get(key) },
  }, name)));
}

function nodeRow({ key, name, span, loaded, needs, memory, resident, cached_tokens, latency, device }) {
  return [
    [swatch(colours.get(key)), name],
    loaded < 1 ? `loading ${percent(loaded)}` : layerRange(span),
    [`${size(needs)} of ${size(memory)}`, meter(needs / memory, colours.get(key))],
    resident ? size(resident) : "–",
    number(cached_tokens),
    latency ? `${(1000 * latency).toFixed(1)} ms` : "–",
    device ?? "–",
  ];
}

function eventList(events) {
  return events.length > 0 && [
    el("h2", "Recent events"),
    el("div.small", { id: "events" }, events.toReversed().map(({ time, text, is_warning }) => el("div", { key: `${time} ${text}` },
      el("span.muted", new Date(1000 * time).toLocaleTimeString()), el(is_warning ? "span.bad" : "span", text)))),
  ];
}

/** `cluster` is null unless the server takes workers and the page has the cluster's token. */
export function showNodes(cluster) {
  $("cluster").hidden = !cluster;
  if (!cluster) return;
  const nodes = [{ ...cluster.head, key: "head" }, ...cluster.workers.map((worker) => ({ ...worker, key: `worker ${worker.name}` }))];
  const keys = nodes.map((node) => node.key);
  assignColours(keys);
  render($("nodes"),
    layerBar(nodes),
    table(HEADING, nodes.map(nodeRow), { keys, stacked: true }),
    cluster.model && el("p", `Requests: ${cluster.running} running, ${Math.max(0, cluster.open - cluster.running)} waiting.`),
    el("p.muted.small", "To add a worker, run this where SECRET_TOKEN is the cluster's token:"),
    command(`trainkit serve worker --head ${cluster.url}`),
    eventList(cluster.events));
}
