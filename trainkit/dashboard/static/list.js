// The list of runs. A click opens one, and the boxes overlay several.

import { $, el, render } from "./dom.js";
import { duration, number } from "./format.js";
import { meter } from "./widgets.js";
import { figuresOf, mainLabelOf, nameOf, progressOf, stateOf } from "./labels.js";
import { addressOf, change, colourOf, reflect, update, view } from "./view.js";

const PAGE = 100; // rows added at a time
const FREEZE_ORDER_MS = 2000; // milliseconds after the pointer last moved over the list, during which no row moves
let limit = PAGE, places = new Map(), pointedAt = -Infinity;

export function showList(runs, now) {
  const words = view.q.toLowerCase().split(/\s+/);
  const found = inOrder(runs).filter((run) => {
    const text = [run.name, run.state, run.kind, ...run.tags].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const shown = found.filter((run, place) => place < limit || view.runs.includes(run.name));
  render($("runs"), shown.map((run) => row(run, now)));
  render($("list-end"), shown.length < found.length
    ? el("button", { onclick: () => ((limit += PAGE), update()) }, `Show more of ${number(found.length)}`)
    : found.length < runs.length && `${number(found.length)} of ${number(runs.length)} runs match.`);
  render($("show-list"), `Runs (${number(runs.length)})`);
  reflect($("filter"), view.q);
}

/** The server's order, unless the pointer has just moved over the list. Then the rows keep their places, and new ones go last. */
function inOrder(runs) {
  if (performance.now() - pointedAt > FREEZE_ORDER_MS) places = new Map(runs.map((run, place) => [run.name, place]));
  const placeOf = (run) => places.get(run.name) ?? places.size;
  return runs.toSorted((one, other) => placeOf(one) - placeOf(other));
}

function row(run, now) {
  const { name } = run, isChosen = view.runs.includes(name), alone = { runs: [name], zoom: "", step: "", of: "" };
  function overlay({ target }) {
    change({ runs: target.checked ? [...view.runs, name] : view.runs.filter((other) => other !== name) });
  }
  function open(event) {
    if (event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    setOpen(false);
    $("show-list").focus(); // on a narrow screen, where it is shown and the list has just closed
    change(alone);
  }
  const label = mainLabelOf(run);
  const style = { accentColor: isChosen ? colourOf(name) : null };
  return el(isChosen ? "div.run.chosen" : "div.run", { key: name },
    el("label", el("input", { type: "checkbox", "aria-label": `Overlay ${name}`, checked: isChosen, onchange: overlay, style })),
    el("a", { href: addressOf(alone), onclick: open }, nameOf(run),
      el("div.facts.small.muted", stateOf(run), el("span", [progressOf(run), timeOf(run, now)].filter(Boolean).join(" · ")),
        label && el("span", `${label} ${number(figuresOf(run)[label])}`)),
      run.total_steps > 0 && run.state !== "completed" && meter(run.step / run.total_steps, run.state === "running" ? null : "var(--muted)")));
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
