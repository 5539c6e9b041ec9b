// The page. `load` fetches whatever has changed, every second. `show` draws the view from what has been fetched.
//
// Each tab has the same two functions, and keeps its data by run. So `show` can follow a click at once, and never has
// one run's data to put under another's name.

import { $, el, render } from "./dom.js";
import { api, poll } from "./server.js";
import { command, empty } from "./widgets.js";
import { change, onUpdate, routeOf, settle, unlessGone, view } from "./view.js";
import { showList } from "./list.js";
import { showHeading } from "./heading.js";
import { forgetFailures } from "./media.js";
import * as results from "./results.js";
import * as sweep from "./sweep.js";
import * as curves from "./curves.js";
import * as predictions from "./predictions.js";
import * as machine from "./machine.js";
import * as details from "./details.js";

const TABS = { results, curves, predictions, machine, details };
const fetched = new Map(); // by run: its details, and the version that they were fetched at
let listing = null, hasChosen = false;
let opened = {}; // the chosen runs, and the tab that suited them then. A run that ends is not taken from under its reader.

function tabFor(runs) {
  const names = JSON.stringify(runs.map(({ name }) => name));
  if (opened.names !== names) opened = { names, tab: runs.length === 1 && runs[0].state === "completed" && runs[0].figures ? "results" : "curves" };
  return view.tab || opened.tab;
}

/** The chosen runs that exist. `details` is missing until it has been fetched. */
const chosenRuns = () => view.runs.flatMap((name) => listing.runs.filter((run) => run.name === name))
  .map((run) => ({ ...run, details: fetched.get(run.name)?.details }));

async function load() {
  listing = { ...listing, ...(await api(`api/runs?v=${listing?.version ?? ""}`, { timeout: 8000 })) };
  const [first] = listing.runs;
  if (!hasChosen && !view.runs.length && !view.sweep && first) settle(first.sweeps.length ? { sweep: first.sweeps.at(-1).id } : { runs: [first.name] });
  hasChosen ||= view.runs.length > 0 || Boolean(view.sweep);
  show();
  const runs = chosenRuns(), sweeps = [view.sweep, ...runs.map((run) => run.sweeps.at(-1)?.id)].filter(Boolean);
  const heading = [loadDetails(runs), sweep.load(sweeps, listing.runs)].map((loading) => loading.then(show));
  await Promise.all([...heading, TABS[tabFor(runs)].load?.(runs)]);
  show(); // after the heading, which would else push a chart from under the pointer
}

async function loadDetails(runs) {
  for (const name of fetched.keys()) if (!view.runs.includes(name)) fetched.delete(name);
  const changed = runs.filter(({ name, version }) => fetched.get(name)?.version !== version);
  await Promise.all(changed.map(async ({ name, version }) => {
    fetched.set(name, { version, details: await api(routeOf(name, "details")).catch(unlessGone) });
  }));
}

function show() {
  if (!listing) return;
  const runs = chosenRuns(), tab = tabFor(runs), hasNothing = !runs.length && tab !== "machine";
  document.title = runs.length === 1 ? `${runs[0].name} · trainkit` : "trainkit";
  render($("root"), listing.root);
  showList(listing.runs, listing.now);
  showHeading(runs, view.runs.filter((name) => !runs.some((run) => run.name === name)));
  for (const button of $("tabs").children) button.setAttribute("aria-selected", button.dataset.tab === tab);
  for (const name in TABS) $(name).hidden = name !== tab || hasNothing || Boolean(view.sweep);
  $("sweep").hidden = !view.sweep;
  $("tabs").hidden = $("heading").hidden = Boolean(view.sweep);
  $("nothing").hidden = !hasNothing || Boolean(view.sweep);
  if (view.sweep) sweep.show(view.sweep);
  else if (hasNothing) render($("nothing"), listing.runs.length ? empty("No run is chosen", "Pick one from the list.") : noRuns());
  else TABS[tab].show(runs);
}

const noRuns = () => el("div.column",
  empty("No runs yet", `Runs in ${listing.root} show here as soon as they start. To watch another folder, give --runs.`),
  command(listing.start_command));

const loadNow = poll(load, 1000, "trainkit serve", (isStale) => isStale || forgetFailures());
onUpdate(() => (show(), loadNow()));
for (const button of $("tabs").children) button.onclick = () => change({ tab: button.dataset.tab });
