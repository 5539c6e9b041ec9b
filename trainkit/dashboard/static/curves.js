// A chart for each metric. The server downsamples what is in view, so zooming in fetches the detail.

import { chart } from "./chart.js";
import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { api } from "./server.js";
import { empty } from "./widgets.js";
import { loading, shortNames } from "./labels.js";
import { change, colourOf, reflect, routeOf, unlessGone, update, view } from "./view.js";

const FIRST = ["reward", "val_reward", "reward_std", "reply_tokens", "kl", "loss", "train_loss", "val_loss", "val_acc", "val_exact_match", "lr", "grad_norm", "tokens_per_s", "examples_per_s"];
const COUNTS = ["val_tokens", "val_examples", "val_replies", "val_documents"]; // they tell what a metric was measured on, and come last
const charts = new Map(); // by metric
let fetched = new Map(); // by run: the reply, and what it was asked for with

// A run may have hundreds of metrics. Only those on the screen are fetched and drawn.
const inView = new IntersectionObserver((entries) => {
  for (const entry of entries) entry.target.isInView = entry.isIntersecting;
  if (entries.some((entry) => entry.isIntersecting)) update();
}, { rootMargin: "150px" });

function zoom() {
  const range = view.zoom.split(",").map(parseFloat);
  return range.length === 2 && range[0] < range[1] ? range : null;
}

export async function load(runs) {
  const replies = (await Promise.all(runs.map(fetchCurves))).filter(Boolean);
  fetched = new Map(replies.map((reply) => [reply.name, reply]));
}

async function fetchCurves({ name, version }) {
  const { x, smoothing } = view, range = zoom();
  const wanted = [...charts].filter(([, node]) => node.isInView).map(([metric]) => metric);
  const query = new URLSearchParams([
    ...Object.entries({ x, smoothing: smoothing ** 2 / 500, ...(range && { start: range[0], end: range[1] }) }),
    ...(wanted.length ? wanted : ["loss", "train_loss"]).map((metric) => ["metric", metric]),
  ]);
  const key = `${name} ${version} ${query}`, known = fetched.get(name);
  if (known?.key === key) return known;
  const reply = await api(routeOf(name, `curves?${query}`)).catch(unlessGone);
  const earlier = known?.x === x ? known.curves : []; // shown when a chart comes back into view, until its reply is here
  return reply && { ...reply, key, name, x, range, curves: new Map([...earlier, ...Object.entries(reply.curves)]) };
}

export function show(runs) {
  reflect($("x"), view.x);
  reflect($("smoothing"), view.smoothing);
  $("log").checked = Boolean(view.log);
  $("unzoom").setAttribute("aria-disabled", !zoom());

  const replies = runs.map(({ name }) => fetched.get(name)).filter(Boolean), isOverlay = runs.length > 1;
  render($("notes"), replies.flatMap((reply) => notesOn(reply).map((note) => el("p.note", isOverlay && `${reply.name}: `, note))));
  const metrics = [...new Set(replies.flatMap((reply) => reply.metrics))].sort((one, other) => rank(one) - rank(other));
  for (const [metric, node] of charts) if (!metrics.includes(metric)) charts.delete(metric), inView.unobserve(node);
  const labels = isOverlay && new Map(shortNames(runs.map((run) => run.name)).map((label, place) => [runs[place].name, label]));
  render($("charts"), metrics.map((metric, place) => card(metric, place === 0, replies, labels)), !metrics.length
    && (replies.length < runs.length ? loading() : empty("No metrics yet", "Curves show here from the first step that is logged.")));
}

/** A source's loss follows `val_loss`. The layers' norms are many, and come last. */
function rank(metric) {
  if (metric.startsWith("val_loss/")) return FIRST.indexOf("val_loss") + 0.5;
  if (/^(grad|weight)_norm\//.test(metric)) return FIRST.length + 2;
  return FIRST.includes(metric) ? FIRST.indexOf(metric) : FIRST.length + COUNTS.includes(metric);
}

function notesOn({ notes, x, has_clock: hasClock, metrics }) {
  return x === "time" && !hasClock && metrics.length ? [...notes, "No times were logged, so it can only be drawn against steps."] : notes;
}

/** `labels` has each run's label, if several are overlaid. */
function card(metric, isWide, replies, labels) {
  const node = charts.get(metric) ?? newChart(metric);
  const having = replies.filter((reply) => reply.metrics.includes(metric) && reply.curves.has(metric));
  const curves = having.map((reply) => reply.curves.get(metric));
  // A chart that is out of view may wait for new points. It may not keep the lines of a run that is no longer chosen.
  const subject = JSON.stringify([view.runs, view.log]), data = JSON.stringify(having.map((reply) => reply.key));
  if (node.subject !== subject || (node.data !== data && node.isInView !== false)) {
    draw(node, metric, having, labels);
    Object.assign(node, { subject, data });
  }
  const last = !labels && curves[0]?.last;
  return el(isWide ? "div.card.wide" : "div.card", { key: metric, "data-metric": metric },
    el("h2.spread", el("span.metric", metric),
      last && el("span.muted", `${last.value === null ? "not finite" : number(last.value)} at step ${number(last.step)}`)),
    node,
    view.log && curves.some(({ y }) => y.some((value) => value <= 0))
      && el("p.note.small", "Values of 0 or less cannot be shown on a log axis."));
}

function newChart(metric) {
  const node = chart(metric, (range) => change({ zoom: range ? range.map((end) => +end.toPrecision(10)).join(",") : "" }));
  charts.set(metric, node);
  inView.observe(node);
  return node;
}

function draw(node, metric, replies, labels) {
  const lines = replies.flatMap(({ name, curves }) => {
    const { x, y, smooth } = curves.get(metric), colour = colourOf(name);
    const raw = { x, y, colour, name: labels ? labels.get(name) : metric, faint: Boolean(smooth) };
    return smooth ? [raw, { ...smooth, colour, quiet: true }] : [raw];
  });
  const marks = replies.flatMap(({ name, curves, marks: own }) => [
    ...curves.get(metric).not_finite.map((x) => ({ x, shape: "gap", text: "not finite" })),
    ...own.filter(({ kind }) => (kind === "checkpoint" ? metric.includes("loss") : !kind.startsWith("checkpoint") || /loss|^val_/.test(metric))).map(({ x, kind, step }) => ({
      x, text: `${kind} at step ${number(step)}`, ...(kind.startsWith("checkpoint") ? { shape: kind === "checkpoint" ? "saved" : "used", colour: labels ? colourOf(name) : null } : { shape: "rewind" }),
    })),
  ]);
  const { x, range } = replies[0] ?? {}; // as fetched: the view may be ahead of the data
  node.draw(lines, { marks, xRange: range, xKind: x === "time" ? "elapsed" : "whole", yKind: view.log ? "log" : "linear" });
}

$("x").onchange = ({ target }) => change({ x: target.value, zoom: "" });
$("smoothing").oninput = ({ target }) => change({ smoothing: target.value });
$("log").onchange = ({ target }) => change({ log: target.checked ? "1" : "" });
$("unzoom").onclick = () => change({ zoom: "" });
