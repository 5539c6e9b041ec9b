// SGD and AdamW for a model with `weights`, `gradient` and `parameters`: for each its size, and whether it decays.

/** A function that applies the model's gradient at a learning rate, as trainkit's own SGD or AdamW would, and keeps its state. */
export function optimizer(model, { kind, clip, weight_decay: decay, momentum = 0, betas = [] }) {
  const { weights, gradient } = model, isAdam = kind === "adamw", [beta1, beta2] = betas;
  const mean = new Float32Array(isAdam || momentum ? gradient.length : 0), square = new Float32Array(isAdam ? gradient.length : 0);
  let updates = 0, at = 0;
  const stretches = model.parameters.map(([size, decays]) => [at, (at += size), decays ? decay : 0]);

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
