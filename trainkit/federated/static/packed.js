// The wire format: packed messages, weights whole or as an int8 difference, and shards.

const BLOCK = 256; // numbers that share a scale
const TYPES = { "|u1": Uint8Array, "<i4": Int32Array, "<f4": Float32Array };

export function unpack(buffer) {
  const length = new DataView(buffer).getUint32(0, true);
  return [JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, length))), buffer.slice(4 + length)];
}

export function pack(header, parts) {
  const text = new TextEncoder().encode(JSON.stringify(header)), length = new DataView(new ArrayBuffer(4));
  length.setUint32(0, text.length, true);
  return new Blob([length, text, ...parts]);
}

/** The weights that a reply stands for. Each product is rounded to float32, so they are bit-identical to the coordinator's. */
export function weightsFrom({ form }, payload, before) {
  if (form === "float32") return new Float32Array(payload);
  const scales = new Float32Array(payload, 0, Math.ceil(before.length / BLOCK)), levels = new Int8Array(payload, scales.byteLength);
  return before.map((weight, i) => weight + Math.fround(levels[i] * scales[Math.floor(i / BLOCK)]));
}

/** A difference as the parts of an int8 message. What the rounding loses is left in `difference`. */
export function quantise(difference) {
  const scales = new Float32Array(Math.ceil(difference.length / BLOCK)), levels = new Int8Array(difference.length);
  for (let block = 0; block < scales.length; block++) {
    const start = block * BLOCK, part = difference.subarray(start, start + BLOCK);
    scales[block] = part.reduce((most, value) => Math.max(most, Math.abs(value)), 0) / 127;
    for (let i = 0; i < part.length && scales[block] > 0; i++) {
      levels[start + i] = Math.max(-127, Math.min(127, Math.round(part[i] / scales[block])));
      part[i] -= Math.fround(levels[start + i] * scales[block]);
    }
  }
  return [scales, levels];
}

/** `n`, `targets`, and `write(index, inputs)`, which puts an example into a row of zeros. `width` is the model's input. */
export function shardFrom(header, payload, width) {
  let at = 0;
  const [x, targets] = header.arrays.map(([type, shape]) => {
    const bytes = shape.reduce((count, size) => count * size, TYPES[type].BYTES_PER_ELEMENT);
    return new TYPES[type](payload.slice(at, (at += bytes)));
  });
  const size = x.length / header.n;
  function write(index, inputs) {
    const example = x.subarray(index * size, (index + 1) * size);
    if (header.vocab) example.forEach((token, place) => (inputs[place * header.vocab + token] = 1));
    else if (header.encoding === "pixels") writePixels(example, header, inputs);
    else inputs.set(example);
  }
  if (size * (header.vocab || 1) !== width) throw new Error("The shard does not fit the model.");
  return { n: header.n, targets, write };
}

export function writePixels(pixels, { mean, std }, inputs) {
  const plane = pixels.length / mean.length;
  mean.forEach((centre, channel) => {
    const scale = 1 / (255 * std[channel]), shift = centre / std[channel];
    for (let i = channel * plane; i < (channel + 1) * plane; i++) inputs[i] = pixels[i] * scale - shift;
  });
}
