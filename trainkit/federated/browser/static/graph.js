// Any model whose loss and gradient the coordinator has exported as an ONNX graph, run by onnxruntime-web.

const NO_TARGET = -100;
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

export class Graph {
  /** It throws if the connection drops, and may then be called again. A browser remembers a failed import, so each `attempt` has its own addresses. */
  static async fetchRuntime(attempt) {
    const address = (name) => new URL(`../runtime/${name}${attempt ? `?attempt=${attempt}` : ""}`, import.meta.url).href;
    const mjs = address("ort-wasm-simd-threaded.mjs"), [ort] = await Promise.all([import(address("ort.wasm.min.mjs")), import(mjs)]);
    const response = await fetch(address("ort-wasm-simd-threaded.wasm"));
    if (!response.ok) throw new Error(response.statusText);
    Object.assign(ort.env.wasm, { numThreads: 1, wasmPaths: { mjs }, wasmBinary: await response.arrayBuffer() });
    ort.env.logLevel = "error";
    return ort;
  }

  /** `description` is the coordinator's, of the graph in `bytes`. */
  static async open(ort, description, bytes) {
    const session = await ort.InferenceSession.create(new Uint8Array(bytes), { logSeverityLevel: 3 }).catch((error) => {
      throw new Error(`This browser cannot run the model. Try another, or the command below. (${String(error.message ?? error).slice(0, 200)})`);
    });
    return new Graph(ort, session, description);
  }

  constructor(ort, session, { inputs, targets, size, parameters, noise }) {
    const tensor = ({ type, shape }) => new ort.Tensor(type, new ARRAYS[type](shape.reduce((a, b) => a * b)), shape);
    const vector = (length) => tensor({ type: "float32", shape: [length] });
    this.feeds = { weights: vector(size), inputs: tensor(inputs), targets: tensor(targets), noise: vector(noise) };
    const gradient = new Float32Array(parameters.reduce((total, [count]) => total + count, 0));
    Object.assign(this, { session, parameters, gradient, n: inputs.shape[0], weights: this.feeds.weights.data });
  }

  /** Fill `gradient` with that of the mean loss on some rows of a shard, and return that loss. */
  async lossOn(shard, rows, _dropout, random) {
    const { inputs, targets, noise } = this.feeds;
    rows.forEach((row, n) => {
      const example = shard.example(row, random);
      writeRow(inputs, n, example.inputs, 0);
      writeRow(targets, n, example.targets, NO_TARGET);
    });
    for (let i = 0, values = noise.data; i < values.length; i++) values[i] = random();
    const { loss, gradient, buffers } = await this.session.run(this.feeds);
    this.gradient.set(gradient.data);
    this.weights.set(buffers.data.subarray(0, -1), this.gradient.length);
    return loss.data[0];
  }
}

function writeRow({ data, dims, type }, row, values, padding) {
  const width = data.length / dims[0], convert = type === "int64" ? BigInt : Number;
  if (values.length > width) throw new Error("The shard does not fit the model.");
  for (let i = 0; i < width; i++) data[row * width + i] = convert(values[i] ?? padding);
}
