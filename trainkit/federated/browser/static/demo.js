// A demo of the model: text that it generates, or its prediction for a digit that you draw.

import { create, el, render } from "./dom.js";
import { percent } from "./format.js";
import { Mlp, softmax } from "./mlp.js";
import { writePixels } from "./packed.js";
import { meter } from "./widgets.js";

/** A node with `use(weights)`, or null for a job that has nothing to show. */
export function demoOf(job, chars) {
  if (job.in_browser && chars) return writing(job, [...chars]);
  return job.in_browser && job.picture?.shape[0] === 1 ? drawing(job) : null;
}

function writing({ layers, ctx, vocab }, alphabet) {
  const model = new Mlp(layers, 1), probabilities = new Float32Array(vocab), out = create(el("pre.written", { tabindex: 0, "aria-label": "The model's text" }));
  const prompt = create(el("input.grow", { "aria-label": "Start of the text", placeholder: "Start of the text", maxlength: 200 }));
  function write() {
    const unknown = [...prompt.value].find((character) => !alphabet.includes(character));
    if (unknown) return render(out, el("span.bad", `The model does not know the character “${unknown}”.`));
    const tokens = [...(prompt.value || "\n")].map((character) => Math.max(0, alphabet.indexOf(character))), given = tokens.length;
    while (tokens.length < given + 320) {
      model.inputs.fill(0);
      tokens.slice(-ctx).forEach((token, place, last) => (model.inputs[(ctx - last.length + place) * vocab + token] = 1));
      softmax(model.forward(), probabilities, 0.7);
      let left = Math.random();
      tokens.push(Math.max(0, probabilities.findIndex((probability) => (left -= probability) < 0)));
    }
    render(out, el("b", prompt.value), tokens.slice(given).map((token) => alphabet[token]).join(""));
  }
  const form = el("form.row", { onsubmit: (event) => (event.preventDefault(), write()) }, prompt, el("button", { type: "submit" }, "Write"));
  const node = create(el("div.stack", form, out));
  // Each round's model generates new text, until the visitor interacts with it. From then on only Write replaces it.
  let isInUse = false;
  for (const kind of ["focusin", "pointerdown", "scroll"]) node.addEventListener(kind, () => (isInUse = true), true);
  return Object.assign(node, { use: (weights) => (model.weights.set(weights), isInUse || write()) });
}

function drawing({ layers, picture }) {
  const model = new Mlp(layers, 1), probabilities = new Float32Array(layers.at(-1)), answer = create(el("div.stack.grow.guesses"));
  const canvas = create(el("canvas.pad", { width: 196, height: 196, "aria-label": "Draw here" }));
  const pen = Object.assign(canvas.getContext("2d", { willReadFrequently: true }), { lineWidth: 17, lineCap: "round", strokeStyle: "#fff" });
  let last = null;
  function guess() {
    const pixels = centred(canvas, picture.shape[2], picture.shape[1]);
    if (!pixels) return render(answer, el("p.muted", picture.labels.join("") === "0123456789" ? "Draw a digit." : "Draw something."));
    writePixels(pixels, picture, model.inputs);
    softmax(model.forward(), probabilities);
    const best = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]).slice(0, 3);
    render(answer, best.map((n) => el("div", el("div.row", el("b.grow.text", picture.labels[n]), el("span.muted", percent(probabilities[n]))), meter(probabilities[n]))));
  }
  function stroke({ offsetX, offsetY }) {
    pen.beginPath();
    pen.moveTo(...(last ?? [offsetX, offsetY]));
    pen.lineTo(...(last = [offsetX, offsetY]));
    pen.stroke();
    guess();
  }
  canvas.onpointerdown = (event) => (canvas.setPointerCapture(event.pointerId), stroke(event));
  canvas.onpointermove = (event) => last && stroke(event);
  canvas.onlostpointercapture = () => (last = null);
  const clear = el("button", { onclick: () => (pen.clearRect(0, 0, canvas.width, canvas.height), guess()) }, "Clear");
  const node = create(el("div.row.drawing", canvas, el("div.stack.grow", answer, clear)));
  return Object.assign(node, { use: (weights) => (model.weights.set(weights), guess()) });
}

/** The drawing as MNIST has its digits: scaled into 20 of 28 pixels, with its centre of mass in the middle. */
function centred(canvas, width, height) {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let mass = 0, sumX = 0, sumY = 0, left = Infinity, right = 0, top = Infinity, bottom = 0;
  for (let i = 0; i < data.length / 4; i++) {
    const ink = data[4 * i + 3], x = i % canvas.width, y = Math.floor(i / canvas.width);
    if (!ink) continue;
    [mass, sumX, sumY] = [mass + ink, sumX + ink * x, sumY + ink * y];
    [left, right, top, bottom] = [Math.min(left, x), Math.max(right, x), Math.min(top, y), Math.max(bottom, y)];
  }
  if (!mass) return null;
  const scale = (20 / 28) * Math.min(width / (right - left + 1), height / (bottom - top + 1));
  const small = Object.assign(create(el("canvas", { width, height })).getContext("2d"), { imageSmoothingQuality: "high" });
  small.drawImage(canvas, width / 2 - (scale * sumX) / mass, height / 2 - (scale * sumY) / mass, scale * canvas.width, scale * canvas.height);
  return small.getImageData(0, 0, width, height).data.filter((_, at) => at % 4 === 3);
}
