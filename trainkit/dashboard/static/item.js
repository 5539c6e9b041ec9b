// The card of one validation item: its input, its reference beside the model's output, and all its other fields.

import { el } from "./dom.js";
import { number, percent, shown } from "./format.js";
import { fields, markedText } from "./widgets.js";
import { differences } from "./diff.js";
import { media, mediaKeys } from "./media.js";

const REFERENCES = ["reference", "ref", "text", "target", "transcript", "transcription", "sentence", "label"];

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const named = (value) => (Array.isArray(value) && value.every((tag) => typeof tag === "string") ? value.join(", ") || "no tag" : shown(value));
const text = (...content) => el("p.text", { dir: "auto" }, content);
const marked = (stretches, tag) => text(stretches.map(([words, differs]) => (differs ? el(tag, words) : words)));

/** `step` is given if the output is not of the step that the page shows. `base` is the output before fine-tuning. */
export function itemCard(key, run, clip, output, step, base) {
  const item = isRecord(clip) ? clip : { reference: clip }, result = isRecord(output) ? output : { text: output };
  if (hasEntities(item) && typeof item.text === "string") return entityCard(key, item, result, step);
  const referenceKey = REFERENCES.find((name) => item[name] != null), reference = referenceKey && named(item[referenceKey]);
  const label = result.label ?? result.labels;
  const used = [referenceKey, "prompt", ...mediaKeys(item), isRecord(item.row) && "row", item.group === item.reference && "group"];
  const [expected, said] = reference != null && result.text != null && label == null && result.rank == null ? differences(reference, shown(result.text)) : [];
  const outputMedia = media(run, result), isEmpty = Object.values(result).every((value) => value == null);
  return el("div.card.item", { key }, media(run, item),
    item.prompt != null && el("p.text.muted", { dir: "auto" }, shown(item.prompt)),
    el(label == null ? "div.pair" : "div.pair.labels",
      el("div", el("h3", "Reference"), expected ? marked(expected, "del") : text(reference ?? "–")),
      el("div.output", modelHeading(step), outputMedia,
        label != null && verdict(named(label), reference),
        result.value != null && text(shown(result.value)),
        said ? marked(said, "ins") : result.rank != null ? verdict(shown(result.text), reference) : (result.text != null || isEmpty) && text(shown(result.text)),
        typeof result.confidence === "number" && el("p.muted.small", percent(result.confidence)),
        otherFields(result, ["text", "label", hasRollouts(result) && "rollouts", result.label == null && "labels", "value", typeof result.confidence === "number" && "confidence", ...mediaKeys(result)])),
      item.prompt != null && base != null && el("div.base", el("h3", "Base model"), text(shown(base.text ?? base)))),
    hasRollouts(result) && rollouts(result.rollouts),
    isRecord(item.row) && fields(Object.entries(item.row).map(([column, cell]) => [column, shown(cell)])),
    otherFields(item, used));
}

const hasEntities = ({ entities }) => Array.isArray(entities) && entities.every((entity) => Number.isInteger(entity?.start));

export const isNotIn = (others) => ({ start, end, label }) =>
  others && !others.some((other) => other.start === start && other.end === end && other.label === label);

function entityCard(key, item, result, step) {
  const said = hasEntities(result) ? result.entities : null;
  return el("div.card.item", { key }, el("div.pair",
    el("div", el("h3", "Reference"), markedText(item.text, item.entities, isNotIn(said))),
    el("div.output", modelHeading(step), said ? markedText(item.text, said, isNotIn(item.entities)) : text("–"))));
}

const modelHeading = (step) => el("h3", "Model", step != null && el("span.warn", `, still at step ${number(step)}`));

const hasRollouts = ({ rollouts: list }) => Array.isArray(list) && list.every((rollout) => typeof rollout?.reward === "number");

/** Sampled replies, the best first. */
function rollouts(list) {
  return el("div.rollouts", el("h3", "Reward"), el("h3", "Rollout"), [...list].sort((one, other) => other.reward - one.reward)
    .map((rollout) => [el("span.reward", number(rollout.reward)), text(shown(rollout.text))]));
}

function verdict(label, reference) {
  if (reference == null) return text(label);
  return label === reference ? el("p.text.good", "✓\u00a0", el("bdi", label)) : el("p.text.bad", "✗\u00a0", el("bdi", label));
}

function otherFields(record, used) {
  const others = Object.entries(record).filter(([key, value]) => !used.includes(key) && value !== undefined);
  return others.length > 0 && el("p.muted.small.text", { key: "fields" }, others.map(([key, value], place) => [
    place > 0 && " · ", `${key} `, el("bdi", key === "duration" && typeof value === "number" ? `${value.toFixed(1)} s` : shown(value)),
  ]));
}
