// A dozen validation items of one run, with the model's outputs at one evaluation.

import { $, el, render } from "./dom.js";
import { number, shown } from "./format.js";
import { api } from "./server.js";
import { empty } from "./widgets.js";
import { itemCard } from "./item.js";
import { loading, shortNames } from "./labels.js";
import { recheck } from "./media.js";
import { change, reflect, routeOf, unlessGone, view } from "./view.js";

const MAX_LABEL = 40; // characters; images with longer references get the wide cards that texts have
let fetched = null; // the samples of one run, and what they were asked for with
let drawn = { subject: null, evaluations: [] }; // what the person chose to see, and the evaluation on each card

const runOf = (runs) => runs.find(({ name }) => name === view.of) ?? runs[0];

export async function load(runs) {
  if (!runs.length) return;
  const run = runOf(runs), { name, version } = run, { seed } = view;
  if (fetched?.name !== name || fetched.version !== version || fetched.seed !== seed) {
    const reply = await api(routeOf(name, `samples?seed=${seed}`)).catch(unlessGone);
    fetched = { clips: [], evals: [], ...reply, name, version, seed };
  }
  await recheck(run);
}

export function show(runs) {
  const run = runOf(runs), { name } = run, names = runs.map((own) => own.name), samples = fetched?.name === name ? fetched : null;
  render($("of"), shortNames(names).map((label, place) => el("option", { key: names[place], value: names[place] }, label)));
  reflect($("of"), name);
  $("of").hidden = runs.length < 2;

  // With no step in the address, the newest is shown, or a completed run's model. A step that it lacks gives the last one before.
  const inUse = run.best_step ?? (run.state === "completed" && run.figures ? run.step : null), usual = (run.state === "completed" && inUse) || Infinity;
  const evals = samples?.evals ?? [], wanted = view.step === "" ? usual : +view.step;
  const place = Math.max(0, evals.findLastIndex(({ step }) => step <= wanted)), evaluation = evals[place];
  Object.assign($("step"), { max: Math.max(0, evals.length - 1), hidden: !evaluation });
  if (+$("step").value !== place) $("step").value = place;
  $("step").oninput = ({ target }) => change({ step: +target.value === evals.length - 1 && evals.at(-1).step <= usual ? "" : evals[target.value].step });
  $("step").ariaValueText = evaluation ? `step ${number(evaluation.step)}` : "";
  render($("step-name"), $("step").ariaValueText);
  render($("in-use"), evaluation && inUse != null && (evaluation.step === inUse ? el("b.good", "The model in use") : `The model in use is that of step ${number(inUse)}`));
  $("shuffle").hidden = !samples?.reshuffle;

  if (samples?.clips.length) return showItems(samples, evaluation);
  render($("items"), samples ? empty("No predictions yet",
    "They are stored at each evaluation. A loop of your own stores them with run.log_predictions.") : loading());
}

function showItems({ name, seed, clips, evals }, evaluation) {
  const subject = JSON.stringify([name, seed, view.step]), cards = $("items").querySelectorAll(".item");
  const evaluations = clips.map((_, index) => (subject === drawn.subject && isInUse(cards[index]) && drawn.evaluations[index]) || evaluation);
  drawn = { subject, evaluations };

  const labels = [...clips.map((clip) => clip?.reference), ...evals.flatMap(({ hyps }) => hyps.map((output) => output?.label))];
  const longest = labels.reduce((most, label) => Math.max(most, shown(label).length), 0);
  $("items").classList.toggle("images", longest <= MAX_LABEL && clips.every((clip) => clip?.image));
  $("items").style.setProperty("--longest-label", `${longest}ch`);
  // Clips get a heading for each group, if each group's are next to one another.
  const groups = clips.map((clip) => clip?.audio && clip.group), changes = groups.filter((group, index) => group !== groups[index - 1]);
  const isGrouped = groups.every(Boolean) && changes.length === new Set(groups).size;
  render($("items"), clips.map((clip, index) => {
    const own = evaluations[index], heldAt = own?.step === evaluation?.step ? null : own?.step;
    const startsGroup = isGrouped && clip.group !== clips[index - 1]?.group;
    return [
      startsGroup && el("h2.group.text", { key: `group ${clip.group}`, dir: "auto" }, shown(clip.group)),
      itemCard(`${name} ${seed} ${index}`, name, isGrouped ? { ...clip, group: undefined } : clip, own?.hyps[index], heldAt, own?.step > 0 && evals[0].step === 0 ? evals[0].hyps[index] : null),
    ];
  }));
}

/** A new evaluation waits while a card has selected text, or someone listens to its output or has just paused that. */
function isInUse(card) {
  if (!card) return false;
  const audio = card.querySelector(".output audio"), selection = getSelection();
  if (audio && (!audio.paused || (audio.currentTime > 0 && !audio.ended && audio.matches(":focus-within, :hover")))) return true;
  return !selection.isCollapsed && selection.containsNode(card, true);
}

$("of").onchange = ({ target }) => change({ of: target.value });
$("shuffle").onclick = () => change({ seed: +view.seed + 1 });
