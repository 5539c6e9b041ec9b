// A line chart in SVG, with marks, a read-out under the pointer, and zooming by a drag.

import { axis } from "./axis.js";
import { create, el, render } from "./dom.js";
import { number } from "./format.js";
import { swatch } from "./widgets.js";

export const COLOURS = ["#3b7ddd", "#e8833a", "#2da06b", "#b760d4", "#d9546e", "#1fa5b8", "#b09a1e", "#8a7fe8", "#9c7356", "#7d8796"];
const [LEFT, RIGHT, TOP, BOTTOM] = [50, 12, 10, 22]; // pixels around the plot
const SHAPES = { saved: "l-4 7h8z", used: "l-6 10h12z", rewind: "l-4-7h8z", gap: "m-3.5-3.5l7 7m0-7l-7 7" };

/** A node whose `draw(lines, options)` fills it.
 *
 * A line is {name, colour, x, y}, with x rising and null for no value; a `faint` one is thin, and a `quiet` one is left
 * out of the read-out. The options are `xKind`, `yKind` (see axis.js), `xRange`, `yRange`, and `marks`: each is
 * {x, shape, text, colour}. With `onzoom`, a drag calls it with the range of x, and a double click with null.
 */
export function chart(title, onzoom) {
  const [plot, cursor, tip] = [el("div"), el("div.cursor", { hidden: true }), el("div.tip.small", { hidden: true })].map(create);
  const node = create(el("div.chart", { role: "img", "aria-label": `Chart of ${title}` }, plot, cursor, tip));
  let scale = null, pointer = null, dragFrom = null;

  function redraw() {
    if (node.lines && node.clientWidth) scale = paint(plot, node.clientWidth, node.clientHeight, node.lines, node.options);
    point();
  }

  function point() {
    const isDrag = dragFrom !== null && Math.abs(pointer - dragFrom) > 6;
    const reading = scale && pointer !== null && !isDrag && read(node.lines, node.options, scale, pointer);
    [cursor.hidden, tip.hidden] = [!reading && !isDrag, !reading];
    const [left, width] = isDrag ? [Math.min(pointer, dragFrom), Math.abs(pointer - dragFrom)] : [reading?.at, 1];
    Object.assign(cursor.style, { left: `${left}px`, width: `${width}px`, top: `${TOP}px`, bottom: `${BOTTOM}px` });
    if (!reading) return;
    render(tip, reading.rows);
    tip.style.left = `${Math.max(0, left + 12 + tip.offsetWidth > node.clientWidth ? left - 12 - tip.offsetWidth : left + 12)}px`;
  }

  const follow = ({ clientX }) => (pointer = Math.max(LEFT, Math.min(node.clientWidth - RIGHT, clientX - node.getBoundingClientRect().left)));
  node.onpointermove = (event) => (follow(event), point());
  node.onpointerleave = ({ pointerType }) => pointerType === "touch" || ((pointer = null), point());
  node.onpointercancel = () => ((pointer = dragFrom = null), point());
  node.onpointerdown = (event) => {
    follow(event);
    if (onzoom && !event.button) (dragFrom = pointer), node.setPointerCapture(event.pointerId);
    point();
  };
  node.onpointerup = () => {
    if (scale && dragFrom !== null && Math.abs(pointer - dragFrom) > 6) onzoom([dragFrom, pointer].sort((a, b) => a - b).map(scale.valueAt));
    dragFrom = null;
    point();
  };
  node.ondblclick = () => onzoom?.(null);
  node.draw = (lines, options = {}) => (Object.assign(node, { lines, options }), redraw());
  new ResizeObserver(redraw).observe(node);
  return node;
}

function extent(values) {
  return values.length ? values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]) : [1, 1];
}

/** Draws the chart, and returns the x axis. */
function paint(plot, width, height, lines, { xKind = "whole", yKind = "linear", xRange, yRange, marks = [] }) {
  const [right, bottom] = [width - RIGHT, height - BOTTOM], fits = (value) => value !== null && (yKind !== "log" || value > 0);
  const gaps = marks.filter((mark) => mark.shape === "gap").map((mark) => mark.x);
  const x = axis(xKind, xRange ?? extent([...lines.flatMap((line) => line.x), ...gaps]), [LEFT, right], xRange ? 0 : 0.012);
  const y = axis(yKind, yRange ?? extent(lines.flatMap((line) => line.y.filter(fits))), [bottom, TOP], yRange ? 0 : 0.06);
  const curves = lines.map((line) => {
    const points = line.x.map((at, n) => fits(line.y[n]) && `${x.place(at).toFixed(1)},${y.place(line.y[n]).toFixed(1)}`);
    const path = points.map((point, n) => (point ? `${points[n - 1] ? "L" : "M"}${point}` : "")).join("");
    const dots = points.length < 40 && points.map((point) => (point ? `M${point}h0` : "")).join("");
    return [el("path", { class: line.faint ? "line faint" : "line", stroke: line.colour, d: path }), dots && el("path", { class: "dots", stroke: line.colour, d: dots })];
  });
  const flags = marks.filter((mark) => x.place(mark.x) >= LEFT && x.place(mark.x) <= right).map(({ x: at, shape, colour }) => {
    const top = { saved: bottom - 7, used: bottom - 10, rewind: TOP, gap: TOP + 4 }[shape];
    const flag = el("path", { class: shape, style: { fill: colour }, d: `M${x.place(at)},${top}${SHAPES[shape]}` });
    return [flag, ["rewind", "used"].includes(shape) && el("path", { class: `${shape}-line`, d: `M${x.place(at)},${TOP}V${bottom}` })];
  });
  render(plot, el("svg", { width, height },
    x.ticks(90).map(([value, text]) => [el("path", { class: "rule", d: `M${x.place(value)},${TOP}V${bottom}` }),
      el("text", { x: Math.min(x.place(value), width - 3.2 * text.length), y: height - 6, "text-anchor": "middle" }, text)]),
    y.ticks(42).map(([value, text]) => [el("path", { class: "rule", d: `M${LEFT},${y.place(value)}H${right}` }),
      el("text", { x: Math.max(LEFT - 6, 6 * text.length), y: y.place(value) + 4, "text-anchor": "end" }, text)]),
    el("svg", { x: LEFT, width: right - LEFT, height, viewBox: `${LEFT} 0 ${right - LEFT} ${height}` }, curves), flags));
  return x;
}

/** What lies under a pixel. Within two pixels the point that stands out most is taken, so that a spike is easy to hit. */
function read(lines, { marks = [], xKind = "whole", unit = "", xName = "step" }, x, pixel) {
  const away = (value) => Math.abs(x.place(value) - pixel);
  const found = lines.filter((line) => !line.quiet && line.x.length).map((line) => {
    const nearest = line.x.reduce((best, value, n) => (away(value) < away(line.x[best]) ? n : best), 0);
    const close = [...line.x.keys()].filter((n) => away(line.x[n]) <= 2);
    const usual = close.map((n) => line.y[n]).sort((a, b) => a - b)[close.length >> 1], odd = (n) => Math.abs(line.y[n] - usual);
    const n = close.length > 2 ? close.reduce((best, other) => (odd(other) > odd(best) ? other : best)) : nearest;
    return { line, at: line.x[n], value: line.y[n] };
  }).sort((one, other) => away(one.at) - away(other.at));
  if (!found.length) return null;
  const [{ at }] = found, running = found.filter(({ line }) => line.x[0] <= at && at <= line.x.at(-1));
  const place = (value) => (xKind === "whole" ? `${xName} ${x.describe(value)}` : x.describe(value));
  const row = ({ line, at: own, value }) => el("div.reading", swatch(line.colour), el("span.cut.grow", line.name),
    own !== at && el("span.muted", place(own)), el(own === at ? "b" : "span.muted", value === null ? "N/A" : number(value, 5) + unit));
  // Only values of one step are ranked. The others follow in the order of their lines.
  const others = running.filter((own) => own.at !== at).sort((one, other) => lines.indexOf(one.line) - lines.indexOf(other.line));
  const rows = [running.filter((own) => own.at === at).sort((one, other) => other.value - one.value).map(row),
    others.length > 0 && el("div.muted", "Nearest to it:"), others.map(row)];
  return { at: x.place(at), rows: [el("div.muted", place(at)), rows, marks.filter((mark) => away(mark.x) < 6).slice(0, 4).map((mark) => el("div", mark.text))] };
}
