// How good a completed run's model is: its figure in words, its warnings, what it confuses, and its worst examples.

import { $, el, render } from "./dom.js";
import { number, percent, shown } from "./format.js";
import { scatter } from "./scatter.js";
import { api } from "./server.js";
import { command, empty, fields, markedText, table } from "./widgets.js";
import { isNotIn } from "./item.js";
import { loading, nameOf } from "./labels.js";
import { media } from "./media.js";
import { change, routeOf, unlessGone, view } from "./view.js";

const fetched = new Map(); // by run: its results, and the version that they were fetched at
const plots = new Map(); // by run

export async function load(runs) {
  for (const kept of [fetched, plots]) for (const name of kept.keys()) if (!view.runs.includes(name)) kept.delete(name);
  await Promise.all(runs.filter(({ name, version }) => fetched.get(name)?.version !== version).map(async ({ name, version }) => {
    fetched.set(name, { version, results: await api(routeOf(name, "results")).catch(unlessGone) });
  }));
}

/** Of several runs, only the figures. */
export function show(runs) {
  render($("results"), runs.map((run) => {
    const results = fetched.get(run.name)?.results;
    return el("div.stack", { key: run.name }, runs.length > 1 && el("h1", nameOf(run)),
      results === undefined ? loading() : !results ? nothing(run) : [verdict(results), runs.length === 1 && evidence(run.name, results)]);
  }));
}

const nothing = ({ state }) => (state === "completed"
  ? empty("No results", "This run has no validation figures. Its curves show what it logged.")
  : empty("No results yet", "They show here once the run is complete."));

const card = (title, ...content) => el("section.card.stack", { key: title }, el("h2", title), content);

function verdict({ lead, warnings, measures, step, counts, split, parent }) {
  const columns = [["Measure", "title"], ["Model", "value"], ["95% interval", "interval"], ["Constant guess", "baseline"],
    ["Before training", "before"], ["Test data", "test"], ["Meaning", "meaning"]].filter(([, key]) => measures.some((measure) => measure[key]));
  const amounts = Object.entries(counts).map(([unit, count]) => `${number(count)} ${unit}`).join(" and ");
  return el("section.card.stack", { id: "verdict" },
    el("p.lead.text", lead),
    warnings.map((text) => el("p.note.text", el("b", "Warning: "), text)),
    table(columns.map(([name]) => name), measures.map((measure) => columns.map(([, key]) => measure[key] || "–")), { stacked: true }),
    el("p.muted.small.text", parent ? `It was trained on all the data, so these are the figures of its parent, ${parent}.` : [
      `The model is that of step ${number(step)}, which the other commands use. It was scored on ${amounts || "examples"} that it was not trained on`,
      split ? ` (the split: ${split}).` : "."]));
}

function evidence(name, results) {
  const { per_class: classes, confusion, confusions, thresholds, points, examples, report_command: reportCommand } = results;
  return [
    el("div.grid",
      confusion ? card("What it confuses", matrix(results)) : confusions?.length > 0 && card("What it confuses most",
        table(["truth", "model", "examples"], confusions.map(([truth, said, count]) => [label(truth), label(said), number(count)]))),
      classes && card("Each label", el("div.tall", { tabindex: 0 }, labelTable(classes))),
      confusion?.length === 2 && thresholds && thresholdCard(thresholds, classes),
      points && card("Predictions against the truth", pointsChart(name, results), el("p.muted.small", "On the dashed line, the model is exactly right. Above it, it is too high."))),
    examples.length > 0 && examplesView(name, results),
    reportCommand && [el("p.muted.small", "For all of this and more, as one file to send:"), command(reportCommand)],
  ];
}

const label = (text) => el("span.text.label", text);

/** The worst first. */
function labelTable(classes) {
  const rows = Object.entries(classes).filter(([, own]) => own.f1 !== null).sort(([, one], [, other]) => one.f1 - other.f1);
  return table(["label", "examples", "found", "right when said"], rows.map(([name, { support, recall, precision }]) =>
    [label(name), number(support), el(recall === 0 ? "b.bad" : "span", percent(recall)), percent(precision)]));
}

function matrix({ labels, confusion }) {
  const cell = (row, said, count) => {
    const share = count / Math.max(1, confusion[row].reduce((sum, own) => sum + own));
    const background = `color-mix(in srgb, var(--${said === row ? "good" : "bad"}) ${Math.round(45 * share)}%, transparent)`;
    return el("td", { style: { background } }, number(count));
  };
  return [
    el("p.muted.small", "Each row is the truth, and each column is the model's answer."),
    el("div.scroll", { tabindex: 0 }, el("table.matrix", el("tr", el("th"), labels.map((name) => el("th", label(name)))),
      confusion.map((counts, row) => el("tr", el("th", label(labels[row])), counts.map((count, said) => cell(row, said, count)))))),
  ];
}

function thresholdCard(thresholds, classes) {
  const [[name, rows]] = Object.entries(thresholds), flagging = rows.filter(({ flagged }) => flagged > 0);
  return flagging.length > 0 && card(`Flagging “${name}” above another probability`, el("div.tall", { tabindex: 0 },
    table(["threshold", `found of ${number(classes[name].support)}`, "false alarms"],
      flagging.map(({ threshold, right, flagged }) => [String(threshold), number(right), number(flagged - right)]))));
}

function pointsChart(name, results) {
  if (plots.get(name)?.results !== results) {
    const points = results.points.map(([y, x]) => ({ x, y, text: `true ${number(x)}, predicted ${number(y)}` }));
    plots.set(name, { results, node: scatter("predictions against the truth").draw(points, { xName: `true ${results.target ?? "value"}`, hasDiagonal: true }) });
  }
  return plots.get(name).node;
}

function examplesView(name, { examples, points }) {
  const listed = examples.filter(({ is_wrong: isWrong }) => isWrong || !view.wrong), isImage = examples.some(({ image }) => image);
  const toggle = ({ target }) => change({ wrong: target.checked ? "1" : "" });
  return [
    el("div.row", el("h2.grow", "The worst examples"), !points && el("label", el("input", { type: "checkbox", checked: Boolean(view.wrong), onchange: toggle }), "Only the wrong ones")),
    el("p.muted.small", `The furthest off come first${points ? "" : ", and after the wrong ones, the right ones that it was least sure of"}. A wrong label in the data often shows up here.`),
    el(isImage ? "div.grid.photos" : "div.grid", { id: "examples" }, listed.map((example, place) => exampleCard(name, example, place, Boolean(points)))),
    !listed.length && el("p.muted", "No example is wrong."),
  ];
}

function exampleCard(run, example, place, isNumber) {
  const { input, truth, answer, base, prompt, row, text, entities, is_wrong: isWrong } = example;
  const side = (title, content) => el("div", el("h3", title), typeof content === "string" ? el("p.text", { dir: "auto" }, content || "–") : content);
  const judged = isNumber ? answer : el(isWrong ? "p.text.bad" : "p.text.good", isWrong ? "✗\u00a0" : "✓\u00a0", el("bdi", answer));
  return el("div.card.item", { key: `${place} ${input}` },
    example.image && media(run, { image: example.image }),
    prompt != null && el("p.text.muted", { dir: "auto" }, prompt),
    entities
      ? el("div.pair", side("Truth", markedText(text, example.true, isNotIn(entities))), side("Model", markedText(text, entities, isNotIn(example.true))))
      : el(text == null ? "div.pair.labels" : "div.pair", side(prompt == null ? "Truth" : "Reference", truth), side("Model", judged), base != null && side("Base model", base)),
    row && fields(Object.entries(row).map(([column, cell]) => [column, shown(cell)])),
    el("p.muted.small.text.place", input));
}
