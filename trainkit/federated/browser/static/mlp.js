// An MLP with ReLU and softmax cross-entropy, on weights in the protocol's order.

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
    this.parameters = this.layers.flatMap(({ matrix, bias }) => [[matrix.length, true], [bias.length, false]]);
  }

  /** `backward` on some rows of a shard. */
  lossOn(shard, rows, dropout, random) {
    const width = this.layers[0].inputs;
    if (shard.width * (shard.vocab || 1) !== width) throw new Error("The shard does not fit the model.");
    this.inputs.fill(0);
    rows.forEach((row, n) => {
      const inputs = this.inputs.subarray(n * width, (n + 1) * width), example = shard.example(row, random).inputs;
      if (shard.vocab) example.forEach((token, place) => (inputs[place * shard.vocab + token] = 1));
      else inputs.set(example);
    });
    return this.backward(rows.map((row) => shard.targets[row]), dropout, random);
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
