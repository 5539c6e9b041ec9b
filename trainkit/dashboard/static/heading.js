// The top of the page: one run's progress and controls, or how several differ.

import { $, el, render } from "./dom.js";
import { duration, number, shown } from "./format.js";
import { command, stats, swatch, table } from "./widgets.js";
import { downloadButton, failureOf, pauseButton } from "./actions.js";
import { figureText, figuresOf, mainLabelOf, nameOf, progressOf, stateOf } from "./labels.js";
import { kindOf, rowOf } from "./sweep.js";
import { change, colourOf, linkTo, view } from "./view.js";

export function showHeading(runs, missing) {
  render($("heading"), runs.length === 1 && summary(runs[0]), runs.length > 1 && comparison(runs), missing.map(missingNote));
}

function missingNote(name) {
  const dismiss = () => change({ runs: view.runs.filter((other) => other !== name) });
  return el("p.note", { key: `missing ${name}` }, `${name} is not in the runs folder. It may have been deleted or moved.`,
    el("button", { onclick: dismiss }, "Dismiss"));
}

/** The latest loss is left to its chart. The one in status.json is a mean over several steps, and would not match it. */
function summary(run) {
  const { status, manifest, intervals, test } = run.details ?? {}, known = (value, form = number) => (typeof value === "number" ? form(value) : null);
  const main = mainLabelOf(run), inItsForm = (value) => figureText(run, main, value);
  const phase = run.state === "running" && run.phase !== "running" && el("span.muted.small", run.phase);
  return el("div.stack", { key: `run ${run.name}` },
    el("div.row", el("div.row.grow", { id: "title" }, el("h1", nameOf(run)), stateOf(run), phase),
      el("div.row", pauseButton(run), downloadButton(run))),
    stats({
      [run.kind === "federated" ? "round" : "step"]: progressOf(run) || "–", // keeps the row in place while a long log is read
      "time left": known(run.seconds_left, duration),
      [main]: known(figuresOf(run)[main], inItsForm),
      "95% interval": intervals?.[main]?.map(inItsForm).join(" to ") ?? null,
      "on the test data": known(test?.[main], inItsForm),
      "val_loss of its parent": known(manifest?.parent?.figures?.val_loss),
      [run.kind === "federated" ? "at its best round" : "at its best step"]: known(run.best_step, (step) => step.toLocaleString("en")),
      elapsed: known(status?.seconds, duration),
      parameters: known(manifest?.parameters, (count) => count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })),
    }),
    failureOf(run), notesOn(run));
}

function notesOn(run) {
  const { error, resume_command: resume } = run.details ?? {};
  const sweep = run.sweeps.at(-1), row = rowOf(run);
  return [
    sweep && el("p.text", row?.is_best ? el("b", "★ The winner of the ") : "A trial of the ", el("a", linkTo({ sweep: sweep.id, runs: [] }), `${kindOf(sweep).toLowerCase()} ${sweep.title}`),
      row && !row.is_best && run.state !== "running" ? `: ${row.outcome}.` : "."),
    error && el("p.note.bad", shown(error)),
    run.state === "damaged" && el("p.note.bad", "This run's manifest.json is damaged. The rest of the run is shown."),
    run.state === "interrupted" && el("p.note", run.kind === "foreign"
      ? "The script has written nothing for over a minute, and did not say that it had ended."
      : "The process that trained this run is gone. What it saved is intact."),
    run.state === "running" && run.pause_requested && !run.pause_taken
      && el("p.note", "A pause is requested. The trainer will save and exit when it next checks for its stop file."),
    resume && !run.is_dropped && command(resume),
  ];
}

/** The keys that differ come first. Each metric has a column of its own, so that no column mixes two. */
function comparison(runs) {
  const configs = runs.filter((run) => run.details).map((run) => run.details.config);
  const keys = [...new Set(configs.flatMap(Object.keys))]
    .filter((key) => key !== "name" && configs.some((config) => shown(config[key]) !== shown(configs[0][key])));
  const labels = [...new Set(runs.map(mainLabelOf).filter(Boolean))];
  const rows = runs.map((run) => [
    [swatch(colourOf(run.name)), nameOf(run)], ...keys.map((key) => (run.details ? shown(run.details.config[key]) : "…")),
    ...labels.map((label) => figureText(run, label)), stateOf(run), progressOf(run),
  ]);
  const heading = ["run", ...keys, ...labels, "state", "step"];
  return [el("h1", `${runs.length} runs`), el("div.card", table(heading, rows, { keys: runs.map((run) => run.name), stacked: true }),
    !keys.length && configs.length === runs.length && el("p.muted.small", "Their configs do not differ."))];
}
