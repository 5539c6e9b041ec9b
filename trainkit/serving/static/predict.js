// A model's inputs, as a form of its columns or its texts, an image or a clip, and its prediction for exactly those inputs.

import { $, el, render } from "./dom.js";
import { number, percent } from "./format.js";
import { api, textOf } from "./server.js";
import { TEXT_MODELS } from "./texts.js";
import { meter } from "./widgets.js";

const TOP_LABELS = 10; // shown until all are asked for
let model = null, showsAll = false;
let chosen = null; // the image or audio file: {name, url, isUnviewable}, and for audio its `file`
let result = null; // {} while it is awaited; then the server's reply, or {error}

/** `latest` is null unless the served model takes rows, texts, images or audio. */
export function showPredict(latest) {
  if (JSON.stringify(latest) === JSON.stringify(model)) return void (result?.error && draw()); // its text may be out of date
  [model, result] = [latest, null];
  $("predict").hidden = !model;
  draw();
}

/** A recording goes as a form, which the server takes at any size. */
async function transcribe(file) {
  const body = new FormData();
  body.append("file", file);
  body.append("response_format", "verbose_json");
  return { predictions: [await api("v1/audio/transcriptions", { method: "POST", body, timeout: 6 * 3600e3 })] };
}

/** `read` returns the input, or for a text model the whole request. The reply is dropped if the inputs or the model have changed in the meantime. */
async function predict(read) {
  const pending = (result = {});
  draw();
  let reply;
  try {
    const request = model.audio ? null : textModel() ? read() : { inputs: [await read()] };
    reply = { request, ...await (model.audio ? transcribe(read()) : api("predict", { json: request })) };
  } catch (error) {
    reply = { error };
  }
  if (result !== pending) return;
  result = reply;
  draw();
  const invalid = $("predict").querySelector("[aria-invalid=true]");
  if (invalid) invalid.focus();
  else $("result").querySelector("p").scrollIntoView({ block: "nearest" }); // on a phone it lies below the form
}

function clearResult() {
  if (!result) return;
  result = null;
  draw();
}

// Rows

const columnInputs = () => [...$("predict").querySelectorAll(".field input, .field textarea")];

function readRow() {
  const valueOf = (input) => (input.value.trim() ? input.value : null);
  return Object.fromEntries(columnInputs().map((input, n) => [model.columns[n].name, valueOf(input)]));
}

function fillExample() {
  columnInputs().forEach((input, n) => (input.value = model.columns[n].example));
  clearResult();
}

/** The server's message without its number for the input, which here is the only one, and with the column as the form names it. */
function inOwnWords(message) {
  const rest = message.replace(/^[Ii]nput 0: /, ""), column = model.columns?.find(({ key }) => rest.startsWith(`${key} is `));
  return column ? column.name + rest.slice(column.key.length) : rest.replace(/^input 0\b/, chosen?.name ?? "The input");
}

/** A number is typed as text, because a number input drops a decimal comma without a word. */
function columnField({ key, name, kind, unit, example, categories }, n) {
  const problem = result?.error?.param === key && inOwnWords(result.error.message), marks = { "aria-invalid": Boolean(problem), "aria-describedby": problem && "problem" };
  const list = categories.length ? `categories-${n}` : null, placeholder = kind === "number" || kind === "date" ? `e.g. ${example}` : null;
  const input = kind === "text" ? el("textarea", { rows: 3, dir: "auto", ...marks }) : el("input", { type: "text", list, placeholder, autocapitalize: "off", ...marks });
  return [
    el("label.field", { key: `${kind} ${name}` }, unit ? `${name} (${unit})` : name, input),
    problem && el("p.note.bad.wide", { id: "problem" }, problem),
    list && el("datalist", { id: list }, categories.filter(Boolean).map((value) => el("option", { value }))),
  ];
}

function rowForm() {
  const onsubmit = (event) => (event.preventDefault(), predict(readRow));
  return el("form.card.stack", { onsubmit, oninput: clearResult },
    el("h2", "Input"),
    el("div.grid", model.columns.map(columnField)),
    el("p.muted.small", "An empty field is a missing value."),
    el("div.row", el("button.primary", { type: "submit" }, "Predict"), el("button", { onclick: fillExample }, "Fill in an example")));
}

// Texts

const textModel = () => Object.entries(TEXT_MODELS).find(([name]) => model[name])?.[1];

function textForm({ fields, request, action }) {
  const onsubmit = (event) => (event.preventDefault(), predict(request));
  return el("form.card.stack", { key: action, onsubmit, oninput: clearResult },
    el("h2", "Input"), fields(model), el("div.row", el("button.primary", { type: "submit" }, action)));
}

// Images and audio

const FILE_KINDS = {
  image: { noun: "an image", accept: "image/*,.heic,.heif,.pgm,.ppm" },
  audio: { noun: "an audio file", accept: "audio/*,video/*,.flac,.ogg,.opus" },
};
const fileKind = () => FILE_KINDS[model?.audio ? "audio" : model?.image && "image"];

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose ${fileKind().noun}.`));
    reader.readAsDataURL(file);
  });
}

function takeFile(file) {
  if (!file) return;
  if (chosen?.file) URL.revokeObjectURL(chosen.url);
  const taken = (chosen = model.audio ? { name: file.name, url: URL.createObjectURL(file), file } : { name: file.name });
  if (model.audio) return predict(() => file);
  predict(async () => {
    taken.url = await dataUrl(file);
    draw();
    return taken.url;
  });
}

function preview(shown) {
  const onerror = () => ((shown.isUnviewable = true), draw()); // such as a TIFF, which the server can read
  const media = model.audio ? el("audio", { src: shown.url, controls: true, onerror }) : el("img", { src: shown.url, alt: "The chosen image", onerror });
  return [shown.isUnviewable ? el("p.muted", "No preview") : shown.url && media, el("p.text.small", shown.name)];
}

function fileForm() {
  const { noun, accept } = fileKind();
  function onchange({ target }) {
    takeFile(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  }
  return el("div.card.stack", { key: noun },
    el("h2", "Input"),
    el("div.drop.stack", chosen && preview(chosen), el("p.muted", `Choose ${noun}, drop it here or paste it.`)),
    el("input", { id: "file", type: "file", accept, hidden: true, onchange }),
    el("div.row",
      el("button.primary", { onclick: () => $("file").click() }, `Choose ${noun}`),
      el("button", { onclick: () => predict(() => chosen.file ?? chosen.url), "aria-disabled": !chosen?.url }, model.audio ? "Transcribe" : "Predict")));
}

/** The whole page takes files, because the browser would open one that is dropped beside the box in place of the page. */
function onFiles(type, act) {
  addEventListener(type, (event) => {
    const transfer = event.dataTransfer ?? event.clipboardData;
    if (!fileKind() || !transfer?.types.includes("Files")) return;
    event.preventDefault();
    $("predict").classList.toggle("dragging", type === "dragover");
    act?.(transfer.files[0]);
  });
}
onFiles("dragover");
onFiles("dragleave");
onFiles("drop", takeFile);
onFiles("paste", takeFile);

// The prediction

function probabilitiesView(probabilities) {
  const ranked = Object.entries(probabilities).sort(([, a], [, b]) => b - a);
  const toggle = () => ((showsAll = !showsAll), draw());
  return [
    ranked.slice(0, showsAll ? Infinity : TOP_LABELS).map(([label, probability]) =>
      el("div.probability", { key: label }, el("span.text", label), el("span", percent(probability)), meter(probability))),
    ranked.length > TOP_LABELS && el("button", { onclick: toggle }, showsAll ? `Show the top ${TOP_LABELS}` : `Show all ${number(ranked.length)} labels`),
  ];
}

function segmentView({ id, start, text }) {
  const clock = `${Math.floor(start / 60)}:${String(Math.floor(start % 60)).padStart(2, "0")}`;
  return el("p.text", { key: id, dir: "auto" }, el("span.muted", clock), " ", text);
}

function resultView() {
  if (!result && textModel()) return el("p.muted", `Press ${textModel().action} to see the result.`);
  if (!result) return el("p.muted", fileKind() && !chosen ? `Choose ${fileKind().noun} to see its ${model.audio ? "transcript" : "prediction"}.` : "Press Predict to see the prediction for this input.");
  if (result.error) return el("p.note.bad", result.error.param && model.columns ? "Correct the marked field." : inOwnWords(textOf(result.error)));
  if (!result.predictions) return el("p.muted", "Predicting…");
  if (textModel()) return textModel().view(result.predictions[0], result.request);
  const [{ label, labels, value, low, high, text, segments, probabilities }] = result.predictions;
  if (segments?.length > 1) return segments.map(segmentView);
  if (text != null) return text ? el("p.prediction.text", { dir: "auto" }, text) : el("p.muted", "The model heard no words.");
  return [
    el("p.prediction.text", label ?? (labels ? labels.join(", ") || "No tag" : number(value, 6))),
    low != null && el("p.muted", `90% range: ${number(low, 4)} to ${number(high, 4)}`),
    model.decision && el("p.muted.text", model.decision),
    result.warnings.map((text) => el("p.note", inOwnWords(text))),
    probabilities && probabilitiesView(probabilities),
  ];
}

function draw() {
  render($("predict"), model && [
    model.columns ? rowForm() : textModel() ? textForm(textModel()) : fileForm(),
    el("div.card.stack", { id: "result", role: "status" }, el("h2.text", model.target ? `Predicted ${model.target}` : model.audio ? "Transcript" : textModel()?.title ?? "Prediction"), resultView()),
  ]);
}
