// The machine that the dashboard runs on, over the last hour.

import { COLOURS, chart } from "./chart.js";
import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { api } from "./server.js";
import { swatch } from "./widgets.js";
import { loading } from "./labels.js";

const charts = new Map(); // by title
let report = null, samples = [];

function panelsOf({ gpus, cores, ram_total: ram }) {
  const ofGpus = (title, field, unit, top) => ({
    title, unit, top, lines: gpus.map((name, number) => [`GPU ${number}`, (sample) => sample.gpus[number]?.[field] ?? null]),
  });
  const memory = Math.max(0, ...samples.flatMap((sample) => sample.gpus.map((gpu) => gpu.mem_total)));
  return [
    ...(gpus.length ? [ofGpus("GPU use", "util", "%", 100), ofGpus("GPU memory", "mem", " GiB", memory),
      ofGpus("GPU temperature", "temp", " °C"), ofGpus("GPU power", "power", " W")] : []),
    { title: `CPU, ${cores} cores`, unit: "%", top: 100, lines: [["CPU", (sample) => sample.cpu]] },
    { title: `RAM, of ${number(ram, 3)} GiB`, unit: " GiB", top: ram, lines: [["RAM", (sample) => sample.ram]] },
  ];
}

const colour = (place) => COLOURS[place % COLOURS.length];

export async function load() {
  report = await api(`api/system?since=${samples.at(-1)?.t ?? 0}`);
  samples = [...samples, ...report.samples];
  samples = samples.filter((sample) => sample.t > samples.at(-1).t - 3600);
}

export function show() {
  if (!report) return render($("machine"), loading());
  const gpus = report.gpus.map((name, place) => el("span", swatch(colour(place)), `GPU ${place}: ${name}`));
  render($("machine"), el("p.wide.row.muted", gpus, report.problem), panelsOf(report).map(card));
}

function card({ title, unit, top, lines }) {
  if (!charts.has(title)) charts.set(title, chart(title));
  const node = charts.get(title), newest = samples.at(-1);
  if (newest && node.drawnUntil !== newest.t) {
    const x = samples.map((sample) => sample.t);
    const drawn = lines.map(([name, read], at) => ({ name, x, y: samples.map(read), colour: colour(at) }));
    node.draw(drawn, { xKind: "clock", unit, yRange: top ? [0, top] : null });
    node.drawnUntil = newest.t;
  }
  const latest = newest && lines.map(([, read]) => (read(newest) == null ? "N/A" : number(read(newest), 3) + unit)).join(" · ");
  return el("div.card", { key: title }, el("h2.spread", el("span", title), el("span.muted", latest)), node);
}
