// The inner loops. An MLP's inputs are mostly zeros (blank pixels, one-hot text, units that ReLU has zeroed), so each
// matmul first gathers what is not zero. It then takes eight rows in one pass, which saves seven loads and stores.

let starts = new Int32Array(0), factors = new Float32Array(0);

/** Note the nonzero ones of `count` values, `stride` apart, each with where its row of `width` begins. */
function gather(values, first, stride, count, width) {
  if (starts.length < count + 8) [starts, factors] = [new Int32Array(count + 8), new Float32Array(count + 8)];
  const s = starts, f = factors;
  let found = 0;
  for (let i = 0, at = first, row = 0; i < count; i++, at = (at + stride) | 0, row = (row + width) | 0) {
    const value = values[at];
    if (value !== 0) (s[found] = row), (f[found++] = value);
  }
  return found;
}

/** out[at + j] += the sum over the gathered rows of factor * rows[start + j]. */
function addRows(out, at, width, rows, count) {
  const s = starts, f = factors, end = at + width;
  let i = 0;
  for (; i + 8 <= count; i += 8) {
    const f0 = f[i], f1 = f[i + 1], f2 = f[i + 2], f3 = f[i + 3], f4 = f[i + 4], f5 = f[i + 5], f6 = f[i + 6], f7 = f[i + 7];
    const s0 = s[i] - at, s1 = s[i + 1] - at, s2 = s[i + 2] - at, s3 = s[i + 3] - at;
    const s4 = s[i + 4] - at, s5 = s[i + 5] - at, s6 = s[i + 6] - at, s7 = s[i + 7] - at;
    for (let j = at; j < end; j++) {
      out[j] += (f0 * rows[(s0 + j) | 0] + f1 * rows[(s1 + j) | 0]) + (f2 * rows[(s2 + j) | 0] + f3 * rows[(s3 + j) | 0])
        + ((f4 * rows[(s4 + j) | 0] + f5 * rows[(s5 + j) | 0]) + (f6 * rows[(s6 + j) | 0] + f7 * rows[(s7 + j) | 0]));
    }
  }
  for (; i + 2 <= count; i += 2) {
    const f0 = f[i], f1 = f[i + 1], s0 = s[i] - at, s1 = s[i + 1] - at;
    for (let j = at; j < end; j++) out[j] += f0 * rows[(s0 + j) | 0] + f1 * rows[(s1 + j) | 0];
  }
  if (i < count) {
    const f0 = f[i], s0 = s[i] - at;
    for (let j = at; j < end; j++) out[j] += f0 * rows[(s0 + j) | 0];
  }
}

/** out (n, outputs) += x (n, inputs) @ matrix (inputs, outputs). */
export function addProduct(out, x, matrix, n, inputs, outputs) {
  for (let row = 0; row < n; row++) addRows(out, row * outputs, outputs, matrix, gather(x, row * inputs, 1, inputs, outputs));
}

/** out (inputs, outputs) += x (n, inputs) transposed @ delta (n, outputs). */
export function addTransposedProduct(out, x, delta, n, inputs, outputs) {
  for (let unit = 0; unit < inputs; unit++) addRows(out, unit * outputs, outputs, delta, gather(x, unit, inputs, n, outputs));
}

/** out (n, inputs) = gain * delta (n, outputs) @ matrix transposed, where x is not zero, and 0 elsewhere. */
export function backThrough(out, delta, matrix, x, gain, n, inputs, outputs) {
  out.fill(0);
  for (let row = 0; row < n; row++) {
    const count = gather(x, row * inputs, 1, inputs, outputs), s = starts, at = row * outputs, end = at + outputs;
    for (let i = 0; i < count; i += 4) { // past the end, the last row is taken again
      const last = count - 1, s0 = s[i], s1 = s[Math.min(i + 1, last)], s2 = s[Math.min(i + 2, last)], s3 = s[Math.min(i + 3, last)];
      let a = 0, b = 0, c = 0, d = 0;
      for (let j = at, k = 0; j < end; j++, k++) {
        const value = delta[j];
        a += value * matrix[(s0 + k) | 0];
        b += value * matrix[(s1 + k) | 0];
        c += value * matrix[(s2 + k) | 0];
        d += value * matrix[(s3 + k) | 0];
      }
      const first = row * inputs;
      out[first + s0 / outputs] = gain * a;
      out[first + s1 / outputs] = gain * b;
      out[first + s2 / outputs] = gain * c;
      out[first + s3 / outputs] = gain * d;
    }
  }
}
