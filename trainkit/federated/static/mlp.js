// An MLP with ReLU and softmax cross-entropy, on weights in the protocol's order, and its optimizers.

import { addProduct, addTransposedProduct, backThrough } from "./kernels.js";

/** Each layer's matrix (inputs, outputs) and bias, as views of one vector. */
function layersOf(vector, widths) {
  let at = 0;
  return widths.slice(1).map((outputs, n) => ({
    inputs: widths[n], outputs, matrix: vector.subarray(at, (at += widths[n] * outputs)), bias: vector.subarray(at, (at += outputs)),
  }));
}

export class Mlp {
  /** For `n` examples at a time. The caller writes them into `inputs`. */
  constructor(widths, n) {
    const size = widths.slice(1).reduce((total, outputs, layer) => total + (widths[layer] + 1) * outputs, 0);
    Object.assign(this, { n, weights: new Float32Array(size), gradient: new Float32Array(size) });
    [this.layers, this.gradients] = [layersOf(this.weights, widths), layersOf(this.gradient, widths)];
    this.values = widths.map((width) => new Float32Array(n * width));
    this.deltas = widths.slice(1).map((width) => new Float32Array(n * width));
    this.inputs = this.values[0];
  }

  /** Logits (n, classes). */
  forward(dropout = 0, random = null) {
    const { n, values, layers } = this, gain = 1 / (1 - dropout);
    layers.forEach(({ inputs, outputs, matrix, bias }, layer) => {
      const out = values[layer + 1];
      for (let row = 0; row < n; row++) out.set(bias, row * outputs);
      addProduct(out, values[layer], matrix, n, inputs, outputs);
      if (layer === layers.length - 1) return;
      for (let i = 0; i < out.length; i++) out[i] = out[i] <= 0 || (dropout && random() < dropout) ? 0 : out[i] * gain;
    });
    return values.at(-1);
  }

  /** Fill `gradient` with that of the mean loss, and return that loss. */
  backward(targets, dropout = 0, random = null) {
    const { n, values, deltas, layers } = this, logits = this.forward(dropout, random), classes = layers.at(-1).outputs;
    let loss = 0;
    for (let row = 0; row < n; row++) {
      const own = logits.subarray(row * classes, (row + 1) * classes), delta = deltas.at(-1).subarray(row * classes, (row + 1) * classes);
      loss += softmax(own, delta) - own[targets[row]];
      delta[targets[row]] -= 1;
      for (let i = 0; i < classes; i++) delta[i] /= n;
    }
    this.gradient.fill(0);
    for (let layer = layers.length - 1; layer >= 0; layer--) {
      const { inputs, outputs, matrix, bias } = this.gradients[layer], delta = deltas[layer];
      addTransposedProduct(matrix, values[layer], delta, n, inputs, outputs);
      for (let at = 0; at < delta.length; at += outputs) for (let i = 0; i < outputs; i++) bias[i] += delta[at + i];
      if (layer) backThrough(deltas[layer - 1], delta, layers[layer].matrix, values[layer], 1 / (1 - dropout), n, inputs, outputs);
    }
    return loss / n;
  }
}

/** Write the probabilities into `out`, and return the logsumexp. */
export function softmax(logits, out, temperature = 1) {
  let most = -Infinity, total = 0;
  for (let i = 0; i < logits.length; i++) most = Math.max(most, logits[i]);
  for (let i = 0; i < logits.length; i++) total += out[i] = Math.exp((logits[i] - most) / temperature);
  for (let i = 0; i < logits.length; i++) out[i] /= total;
  return most + Math.log(total);
}

/** A function that applies the model's gradient at a learning rate, as trainkit's own SGD or AdamW would, and keeps its state. */
export function optimizer(model, { kind, clip, weight_decay: decay, momentum = 0, betas = [] }) {
  const { weights, gradient } = model, isAdam = kind === "adamw", [beta1, beta2] = betas;
  const mean = new Float32Array(isAdam || momentum ? weights.length : 0), square = new Float32Array(isAdam ? weights.length : 0);
  const stretches = model.layers.flatMap(({ matrix, bias }) => [[matrix, decay], [bias, 0]])
    .map(([part, shrink]) => [part.byteOffset / 4, part.byteOffset / 4 + part.length, shrink]);
  let updates = 0;

  function adamw(start, end, shrink, rate, scale) {
    const stride = rate / (1 - beta1 ** updates), root = 1 / Math.sqrt(1 - beta2 ** updates), keep = 1 - rate * shrink;
    for (let i = start; i < end; i++) {
      const g = scale * gradient[i], m = beta1 * mean[i] + (1 - beta1) * g, v = beta2 * square[i] + (1 - beta2) * g * g;
      mean[i] = m;
      square[i] = v;
      weights[i] = weights[i] * keep - (stride * m) / (Math.sqrt(v) * root + 1e-8);
    }
  }

  function sgd(start, end, shrink, rate, scale) {
    for (let i = start; i < end; i++) {
      const g = scale * gradient[i] + shrink * weights[i];
      weights[i] -= rate * (momentum ? g + momentum * (mean[i] = momentum * mean[i] + g) : g);
    }
  }

  return (rate) => {
    let total = 0;
    if (clip) for (let i = 0; i < gradient.length; i++) total += gradient[i] * gradient[i];
    updates += 1;
    for (const stretch of stretches) (isAdam ? adamw : sgd)(...stretch, rate, clip ? Math.min(1, clip / (Math.sqrt(total) + 1e-6)) : 1);
  };
}
