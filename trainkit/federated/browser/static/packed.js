// The wire format: packed messages, weights whole or as a compressed difference, and shards.

const BLOCK = 256; // numbers that share a scale
const TYPES = { "|u1": Uint8Array, "<u2": Uint16Array, "<u4": Uint32Array, "<i4": Int32Array, "<f4": Float32Array };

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
export function weightsFrom({ form }, payload, before, trained = before?.length) {
  if (form === "float32") return new Float32Array(payload);
  const scales = new Float32Array(payload, 0, Math.ceil(trained / BLOCK));
  const buffers = new Float32Array(payload, scales.byteLength, before.length - trained);
  const rest = new Int8Array(payload, scales.byteLength + buffers.byteLength);
  const levels = form === "sparse" ? scatterLevels(rest, trained) : rest;
  return before.map((weight, i) => (i < trained ? weight + Math.fround(levels[i] * scales[Math.floor(i / BLOCK)]) : buffers[i - trained]));
}

/** Sparse levels travel as a bit for each, which is set if it is not zero, and then those that are not. */
export function gatherLevels(levels) {
  const mask = new Uint8Array(Math.ceil(levels.length / 8));
  levels.forEach((level, i) => (mask[i >> 3] |= level ? 128 >> (i & 7) : 0));
  return [mask, levels.filter(Boolean)];
}

function scatterLevels(bytes, count) {
  let next = Math.ceil(count / 8);
  return new Int8Array(count).map((_, i) => (bytes[i >> 3] & (128 >> (i & 7)) ? bytes[next++] : 0));
}

const piped = (parts, stream) => new Response(new Blob(parts).stream().pipeThrough(stream)).arrayBuffer();
export const deflate = (parts) => piped(parts, new CompressionStream("deflate"));
export const inflate = (payload) => piped([payload], new DecompressionStream("deflate"));

/** A difference as scales and int8 levels. What is rounded off stays in `difference`. */
export function quantise(difference) {
  const scales = new Float32Array(Math.ceil(difference.length / BLOCK)), levels = new Int8Array(difference.length);
  for (let block = 0; block < scales.length; block++) {
    const start = block * BLOCK, part = difference.subarray(start, start + BLOCK);
    scales[block] = part.reduce((largest, value) => Math.max(largest, Math.abs(value)), 0) / 127;
    for (let i = 0; i < part.length && scales[block] > 0; i++) {
      levels[start + i] = Math.max(-127, Math.min(127, Math.round(part[i] / scales[block])));
      part[i] -= Math.fround(levels[start + i] * scales[block]);
    }
  }
  return [scales, levels];
}

/** The scales and levels of each span's largest values, as in protocol/sparse.py. */
export function sparsify(difference, densities) {
  const scales = new Float32Array(Math.ceil(difference.length / BLOCK)), levels = new Int8Array(difference.length);
  for (const [start, end, density] of densities) {
    const sizes = difference.subarray(start, end).map(Math.abs).sort(), most = sizes.at(-1);
    if (most === 0) continue;
    const least = Math.max(sizes[Math.min(Math.floor(sizes.length * (1 - density)), sizes.length - 1)], most / 254);
    let squares = 0, along = 0;
    for (let i = start; i < end; i++) {
      levels[i] = Math.sign(difference[i]) * Math.floor(Math.abs(difference[i]) / (2 * least) + 0.5);
      squares += difference[i] ** 2;
      along += levels[i] * difference[i];
    }
    scales.fill(squares / along, start / BLOCK, Math.ceil(end / BLOCK));
  }
  return [scales, levels];
}

/** Its `example(index, random)` gives `inputs` and `targets`. A text's window starts at a random offset. */
export function shardFrom(header, payload) {
  let at = 0;
  const [x, targets] = header.arrays.map(([type, shape]) => {
    const bytes = shape.reduce((count, size) => count * size, TYPES[type].BYTES_PER_ELEMENT);
    return new TYPES[type](payload.slice(at, (at += bytes)));
  });
  const { n, vocab, encoding } = header, width = (encoding === "tokens" ? x.length - 1 : x.length) / n;
  const pixels = new Float32Array(encoding === "pixels" ? width : 0);
  function example(index, random) {
    if (encoding === "tokens") {
      const start = (index * width + Math.floor(random() * width)) % (x.length - width);
      return { inputs: x.subarray(start, start + width), targets: x.subarray(start + 1, start + width + 1) };
    }
    const inputs = x.subarray(index * width, (index + 1) * width), count = targets.length / n;
    if (encoding === "pixels") writePixels(inputs, header, pixels);
    return { inputs: encoding === "pixels" ? pixels : inputs, targets: targets.subarray(index * count, (index + 1) * count) };
  }
  return { n, vocab, width, targets, example };
}

export function writePixels(pixels, { mean, std }, inputs) {
  const plane = pixels.length / mean.length;
  mean.forEach((centre, channel) => {
    const scale = 1 / (255 * std[channel]), shift = centre / std[channel];
    for (let i = channel * plane; i < (channel + 1) * plane; i++) inputs[i] = pixels[i] * scale - shift;
  });
}
