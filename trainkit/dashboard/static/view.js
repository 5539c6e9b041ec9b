// What the page shows. It lives in the address, so that any view can be bookmarked.

import { COLOURS } from "./chart.js";

const DEFAULTS = { tab: "", sweep: "", sort: "", wrong: "", x: "step", smoothing: "3", log: "", zoom: "", q: "", seed: "0", step: "", of: "" };
const TABS = ["results", "curves", "predictions", "machine", "details"];

export const view = {}; // With no `tab`, a completed run opens on its results and any other on its curves.
const colours = new Map(); // by run. Each keeps its own for as long as it is chosen.
let listener;

function read() {
  const query = new URLSearchParams(location.search);
  for (const [key, usual] of Object.entries(DEFAULTS)) view[key] = query.get(key) ?? usual;
  view.runs = view.sweep ? [] : [...new Set(query.getAll("run"))];
  for (const name of colours.keys()) if (!view.runs.includes(name)) colours.delete(name);
  for (const name of view.runs) if (!colours.has(name)) colours.set(name, COLOURS.find((colour) => ![...colours.values()].includes(colour)) ?? COLOURS[colours.size % COLOURS.length]);
  if (!TABS.includes(view.tab)) view.tab = DEFAULTS.tab;
  if (view.x !== "time") view.x = DEFAULTS.x;
  if (!/^(\d|10)$/.test(view.smoothing)) view.smoothing = DEFAULTS.smoothing;
  if (!/^\d{1,9}$/.test(view.seed)) view.seed = DEFAULTS.seed;
  if (!Number.isFinite(+view.step)) view.step = DEFAULTS.step;
  if (!view.runs.includes(view.of)) view.of = DEFAULTS.of;
}

export function addressOf(changes) {
  const { runs, ...rest } = { ...view, ...changes };
  const unusual = Object.entries(rest).filter(([key, value]) => String(value) !== DEFAULTS[key]);
  return `?${new URLSearchParams([...runs.map((name) => ["run", name]), ...unusual])}`;
}

/** Change the view without updating the page. */
export function settle(changes, how = "replaceState") {
  history[how](null, "", addressOf(changes));
  read();
}

/** A change of runs or of the tab is a step in the history. */
export function change(changes) {
  settle(changes, "runs" in changes || "tab" in changes ? "pushState" : "replaceState");
  update();
}

/** The attributes of a link to another view. */
export const linkTo = (changes, onfollow = () => {}) => ({
  href: addressOf(changes),
  onclick(event) {
    if (event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    onfollow();
    change(changes);
  },
});

/** Draw the page now, and fetch what it lacks. */
export const update = () => listener();

export function onUpdate(callback) {
  listener = callback;
  addEventListener("popstate", () => (read(), update()));
}

/** Give a control the view's value, only when that has changed: setting it would disturb an open menu, a drag or typing. */
export function reflect(control, value) {
  if (control.reflected !== value && control.value !== value) control.value = value;
  control.reflected = value;
}

export const colourOf = (name) => colours.get(name);
export const routeOf = (name, rest) => `api/run/${encodeURIComponent(name)}/${rest}`;

/** A run that is deleted between two requests is handled by the next poll of the list. */
export function unlessGone(error) {
  if (error.status !== 404) throw error;
  return null;
}

read();
