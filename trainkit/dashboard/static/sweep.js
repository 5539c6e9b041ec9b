// A sweep or a search as one thing: who won and why, its trials in a table that sorts, and each key against the metric.

import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { scatter } from "./scatter.js";
import { api } from "./server.js";
import { empty, table } from "./widgets.js";
import { loading } from "./labels.js";
import { change, linkTo, unlessGone, view } from "./view.js";

const OVERLAID = 10; // settings
const LOG_SPAN = 20; // of a key's highest value to its lowest, from which its axis is logarithmic
const fetched = new Map(); // by id: the sweep, and what its trials were like when it was fetched
const plots = new Map(); // by key

export const kindOf = (sweep) => (sweep.is_search ? "Search" : "Sweep");
export const trialsOf = (id, runs) => runs.filter((run) => run.sweeps.some((sweep) => sweep.id === id));

/** A run's row in its latest sweep, once that has been fetched. */
export const rowOf = (run) => fetched.get(run.sweeps.at(-1)?.id)?.sweep?.rows?.find((row) => row.runs.includes(run.name));

export const rankedBy = (run) => fetched.get(run.sweeps.at(-1)?.id)?.sweep?.metric;

/** Only a trial's start or end changes a comparison. */
export async function load(ids, runs) {
  await Promise.all([...new Set(ids)].map(async (id) => {
    const version = JSON.stringify(trialsOf(id, runs).map((run) => [run.name, run.state === "running" || run.version]).sort());
    if (fetched.get(id)?.version !== version) fetched.set(id, { version, sweep: await api(`api/sweep/${encodeURIComponent(id)}`).catch(unlessGone) });
  }));
}

export function show(id) {
  const sweep = fetched.get(id)?.sweep;
  if (!sweep) return render($("sweep"), sweep === null ? empty("This sweep is gone", "No run in the folder is a trial of it.") : loading());
  const heading = el("h1.text", el("span.muted", `${kindOf(sweep)} `), sweep.title);
  if (sweep.problem) return render($("sweep"), heading, el("p.note.bad", sweep.problem));
  const overlay = () => change({ sweep: "", tab: "curves", runs: sweep.rows.slice(0, OVERLAID).map((row) => row.runs[0]) });
  return render($("sweep"),
    el("div.row", el("div.grow", { id: "title" }, heading), el("button", { onclick: overlay }, "Overlay the curves")),
    el("section.card.stack", { id: "winner" }, el("p.lead.text", sweep.lead), sweep.warnings.map((text) => el("p.note", text)), sweep.notes.map((text) => el("p.text", text))),
    el("section.card.stack", { id: "trials" }, trialTable(sweep),
      el("p.muted.small", `${sweep.higher_is_better ? "Higher" : "Lower"} is better. ${sweep.method}`)),
    sweep.rows.some((row) => figureOf(row) != null) && el("div.grid", { id: "keys" }, sweep.keys.map((key, column) => keyCard(sweep, key, column))));
}

const figureOf = (row) => row.value ?? row.stopped_at?.[1];

/** The address has the column's name, with a minus sign for the reverse order. Settings with no final figure stay last. */
function sorted({ rows, keys, metric }) {
  const name = view.sort.replace(/^-/, ""), sign = view.sort.startsWith("-") ? -1 : 1;
  const ranked = rows.map((row, place) => ({ ...row, rank: place + 1 }));
  const valueOf = (row) => (name === metric ? row.value : name === "outcome" ? row.outcome : keys.includes(name) ? row.settings[keys.indexOf(name)] : row.rank);
  return ranked.sort((one, other) => {
    const [first, second] = [one, other].map(valueOf);
    if (first == null || second == null) return (first == null) - (second == null);
    return sign * (typeof first === "number" && typeof second === "number" ? first - second : String(first).localeCompare(String(second), "en", { numeric: true }));
  });
}

function trialTable(sweep) {
  const names = ["#", ...sweep.keys, sweep.metric, "outcome"], current = view.sort || "#";
  const sorter = (name) => el("button.sorter", { key: name, onclick: () => change({ sort: current === name ? `-${name}` : name }), "aria-label": `Sort by ${name}` },
    name, current === name ? " ▲" : current === `-${name}` ? " ▼" : "");
  const rows = sorted(sweep), cells = rows.map((row) => [
    el("a", linkTo({ sweep: "", runs: row.runs }), row.is_best ? el("b", `${row.rank} ★ winner`) : row.rank, row.runs.length > 1 && ` (${row.runs.length} runs)`),
    ...row.shown, row.value == null ? "–" : [row.value.toFixed(4), row.std != null && el("span.muted", ` ± ${row.std.toFixed(4)}`)],
    el(row.value == null ? "span.muted" : "span", row.outcome),
  ]);
  return [
    el("div.row.sorters", el("span.muted.small", "Sort by"), names.map(sorter)),
    table(names.map(sorter), cells, { keys: rows.map((row) => row.runs[0]), stacked: true, labels: names }),
  ];
}

function keyCard(sweep, key, column) {
  const rows = sweep.rows.filter((row) => figureOf(row) != null).toReversed(), values = rows.map((row) => row.settings[column]);
  const xNames = values.every((value) => typeof value === "number") ? null : [...new Set(rows.map((row) => row.shown[column]))].sort();
  const points = rows.map((row) => ({
    x: xNames ? xNames.indexOf(row.shown[column]) : row.settings[column], y: figureOf(row), kind: row.is_best ? "best" : row.value == null ? "stopped" : "",
    text: `${key} ${row.shown[column]}: ${number(figureOf(row))}${row.value == null ? ` at step ${number(row.stopped_at[0])}` : ""}`,
  }));
  const isLog = !xNames && Math.min(...values) > 0 && Math.max(...values) >= LOG_SPAN * Math.min(...values);
  if (!plots.has(key)) plots.set(key, scatter(`the metric against ${key}`));
  return el("div.card", { key }, el("h2.text", `${sweep.metric} against ${key}`), plots.get(key).draw(points, { xName: key, xNames, xKind: isLog ? "log" : "linear" }),
    el("p.muted.small.legend", el("i.best", "●"), " winner ", el("i", "●"), " finished ", el("i.stopped", "○"), " when stopped"));
}
