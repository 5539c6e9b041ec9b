// The form and the result of a model that reads plain text: one that finds entities, or one that ranks passages.

import { $, el } from "./dom.js";
import { percent } from "./format.js";
import { markedText, meter, table } from "./widgets.js";

const field = (label, id, rows) => el("label.field", { key: id }, label, el("textarea", { id, rows, dir: "auto", required: true }));

/** `fields` are its form's, `request` reads them, and `view` shows the prediction for that request. */
export const TEXT_MODELS = {
  entities: {
    action: "Find entities",
    title: "Entities",
    fields: (model) => [field("Text", "text", 6), el("p.muted.small.text", `It finds: ${model.entities.join(", ")}.`)],
    request: () => ({ inputs: [$("text").value] }),
    view: ({ entities }, { inputs: [text] }) => [
      markedText(text, entities),
      entities.length
        ? table(["label", "text", "score"], entities.map((entity) => [entity.label, el("span.text", entity.text), percent(entity.score)]))
        : el("p.muted", "No entity."),
    ],
  },
  embedding: {
    action: "Rank",
    title: "Passages, the nearest first",
    fields: () => [field("Query", "query", 2), field("Passages, one on each line", "passages", 8)],
    request: () => ({ inputs: [$("query").value], documents: $("passages").value.split("\n").filter((line) => line.trim()) }),
    view: ({ hits }, { documents }) => [
      el("p.muted.small", "Each score is the cosine of the two vectors."),
      hits.map(({ index, score }) =>
        el("div.probability", { key: index }, el("span.text", { dir: "auto" }, documents[index]), el("span", score.toFixed(3)), meter(score))),
    ],
  },
};
