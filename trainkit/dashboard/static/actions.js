// The buttons that act on a run, and the message for when one fails.

import { el } from "./dom.js";
import { api, download, textOf } from "./server.js";
import { routeOf, update } from "./view.js";

const failures = new Map(); // by run: why its last action failed

async function attempt(run, failure, action) {
  failures.delete(run.name);
  await action().catch((error) => failures.set(run.name, { failure, error }));
  update();
}

export function pauseButton(run) {
  const [label, route, failure] = run.pause_requested
    ? ["Cancel pause", "pause?cancel=1", "The pause was not cancelled."] : ["Pause", "pause", "The run was not paused."];
  function onclick({ detail: clicks }) {
    if (clicks < 2) attempt(run, failure, () => api(routeOf(run.name, route), { method: "POST" })); // ignore a double click's second click, however slow
  }
  const title = run.pause_requested ? null : "Save a checkpoint and exit";
  return (run.state === "running" || run.pause_requested)
    && el("button", { key: "pause", onclick, title, "aria-disabled": run.pause_taken }, run.pause_taken ? "Saving…" : label);
}

export function downloadButton(run) {
  const onclick = () => attempt(run, "The CSV was not downloaded.", () => download(routeOf(run.name, "metrics.csv"), `${run.name}.csv`));
  return el("button", { key: "download", onclick }, "Download CSV");
}

export const failureOf = (run) => failures.has(run.name) && el("p.note.bad", { key: "failure", role: "status" },
  `${failures.get(run.name).failure} ${textOf(failures.get(run.name).error)}`, el("button", { onclick: () => (failures.delete(run.name), update()) }, "Dismiss"));
