// How several parts of the page name a run, its state and its progress.

import { el } from "./dom.js";
import { number, percent } from "./format.js";
import { state } from "./widgets.js";

const TIMESTAMP = /_\d{14}(?:-\d+)?$/;

export const loading = () => el("p.empty.wide", { key: "loading" }, "Loading…");
export const stateOf = (run) => (run.is_dropped ? state("dropped") : state(run.state, run.state === "running" && run.pause_requested ? "pausing" : run.state));
export const progressOf = (run) => [run.step, run.total_steps].filter((part) => part != null).map((part) => number(part)).join(" / ");

/** The whole name, wrapped at its underscores: a sweep's values can be anywhere in it. The timestamp is muted. */
export function nameOf({ name }) {
  const stem = name.replace(TIMESTAMP, "");
  return el("span.name", stem.split(/(?=_)/).map((part) => [part, el("wbr")]), el("span.muted", name.slice(stem.length)));
}

/** Names for where there is little room: without the start that all share, and without timestamps if they still differ. */
export function shortNames(names) {
  const stems = names.map((name) => name.replace(TIMESTAMP, ""));
  const parts = (new Set(stems).size === names.length ? stems : names).map((name) => name.split("_"));
  let shared = 0;
  while (names.length > 1 && parts.every((own) => own.length > shared + 1 && own[shared] === parts[0][shared])) shared++;
  return parts.map((own) => (shared ? "…" : "") + own.slice(shared).join("_"));
}

/** By label, the main one first: the metrics of the checkpoint that commands use, or else the log's lowest losses. */
export function figuresOf(run) {
  return run.figures ?? Object.fromEntries(Object.entries(run.best_losses).map(([name, value]) => [`best ${name}`, value]));
}

/** A value of one of a run's metrics, in that metric's own form. */
export const figureText = (run, label, value = figuresOf(run)[label]) => (run.shares.includes(label) ? percent(value) : number(value));

export const mainLabelOf = (run) => Object.keys(figuresOf(run))[0];
