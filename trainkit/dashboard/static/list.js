// The list of runs. A click opens one, and the boxes overlay several.

import { $, el, render } from "./dom.js";
import { duration, number } from "./format.js";
import { meter, state } from "./widgets.js";
import { figureText, figuresOf, mainLabelOf, nameOf, progressOf, stateOf } from "./labels.js";
import { kindOf, rankedBy, rowOf, trialsOf } from "./sweep.js";
import { change, colourOf, linkTo, reflect, update, view } from "./view.js";

const PAGE = 100; // rows added at a time
const FREEZE_ORDER_MS = 2000; // milliseconds after the pointer last moved over the list, during which no row moves
let limit = PAGE, places = new Map(), pointedAt = -Infinity;

export function showList(runs, now) {
  const words = view.q.toLowerCase().split(/\s+/);
  const found = inOrder(runs).filter((run) => {
    const text = [run.name, run.state, run.kind, ...run.tags].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const entries = view.q.trim() ? found : withSweeps(found);
  const shown = entries.filter((entry, place) => place < limit || view.runs.includes(entry.name));
  render($("runs"), shown.map((entry) => (entry.trials ? sweepRow(entry) : row(entry, now))));
  render($("list-end"), shown.length < entries.length
    ? el("button", { onclick: () => ((limit += PAGE), update()) }, `Show more of ${number(found.length)}`)
    : found.length < runs.length && `${number(found.length)} of ${number(runs.length)} runs match.`);
  render($("show-list"), `Runs (${number(runs.length)})`);
  reflect($("filter"), view.q);
}

/** A sweep stands where its first trial would. Its trials follow it while it, or one of them, is open. */
function withSweeps(runs) {
  const listed = new Set();
  return runs.flatMap((run) => {
    if (!run.sweeps.length) return run;
    return run.sweeps.toReversed().filter(({ id }) => !listed.has(id) && listed.add(id)).flatMap((sweep) => {
      const trials = trialsOf(sweep.id, runs), own = trials.filter((trial) => trial.sweeps.at(-1).id === sweep.id);
      const isOpen = view.sweep === sweep.id || own.some(({ name }) => view.runs.includes(name));
      return [{ ...sweep, trials }, ...(isOpen ? own.map((trial) => ({ ...trial, isNested: true })) : [])];
    });
  });
}

function closeList() {
  setOpen(false);
  $("show-list").focus(); // on a narrow screen, where it is shown and the list has just closed
}

function sweepRow(sweep) {
  const running = sweep.trials.filter((trial) => trial.state === "running").length;
  return el(view.sweep === sweep.id ? "div.run.group.chosen" : "div.run.group", { key: `sweep ${sweep.id}` },
    el("a", linkTo({ sweep: sweep.id, runs: [], sort: "" }, closeList), el("span.name", el("b", `${kindOf(sweep)} `), sweep.title),
      el("div.facts.small.muted", running > 0 && state("running", `${running} running`), el("span", `${number(sweep.trials.length)} ${sweep.trials.length > 1 ? "trials" : "trial"}`))));
}

/** The server's order, unless the pointer has just moved over the list. Then the rows keep their places, and new ones go last. */
function inOrder(runs) {
  if (performance.now() - pointedAt > FREEZE_ORDER_MS) places = new Map(runs.map((run, place) => [run.name, place]));
  const placeOf = (run) => places.get(run.name) ?? places.size;
  return runs.toSorted((one, other) => placeOf(one) - placeOf(other));
}

function row(run, now) {
  const { name } = run, isChosen = view.runs.includes(name), alone = { sweep: "", runs: [name], zoom: "", step: "", of: "" };
  function overlay({ target }) {
    change({ sweep: "", runs: target.checked ? [...view.runs, name] : view.runs.filter((other) => other !== name) });
  }
  const ranked = rankedBy(run), label = ranked in figuresOf(run) ? ranked : mainLabelOf(run);
  const style = { accentColor: isChosen ? colourOf(name) : null };
  return el(`div.run${isChosen ? ".chosen" : ""}${run.isNested ? ".nested" : ""}`, { key: name },
    el("label", el("input", { type: "checkbox", "aria-label": `Overlay ${name}`, checked: isChosen, onchange: overlay, style })),
    el("a", linkTo(alone, closeList), nameOf(run),
      el("div.facts.small.muted", stateOf(run), rowOf(run)?.is_best && el("b.warn", "★ winner"), run.warnings > 0 && el("b.warn", "⚠ warning"), el("span", [progressOf(run), timeOf(run, now)].filter(Boolean).join(" · ")),
        label && el("span", `${label} ${figureText(run, label)}`)),
      run.total_steps > 0 && run.state !== "completed" && !run.is_dropped && meter(run.step / run.total_steps, run.state === "running" ? null : "var(--muted)")));
}

function timeOf(run, now) {
  if (run.state === "running") return run.seconds_left != null && `${duration(run.seconds_left)} left`;
  const age = now - run.updated_at;
  return age < 60 ? "just now" : `${duration(age).replace(/ \d\d[ms]$/, "")} ago`;
}

function setOpen(isOpen) {
  $("list").classList.toggle("open", isOpen);
  $("show-list").setAttribute("aria-expanded", isOpen);
}

$("runs").onpointermove = $("runs").onpointerdown = () => (pointedAt = performance.now());
$("show-list").onclick = () => setOpen(!$("list").classList.contains("open"));
$("filter").oninput = ({ target }) => change({ q: target.value });
