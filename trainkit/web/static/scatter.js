// A chart of points. The one nearest to the pointer is named under it.

import { axis } from "./axis.js";
import { create, el, render } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [56, 16, 10, 40]; // pixels around the plot
const extent = (values) => [Math.min(...values), Math.max(...values)];

/** A node whose `draw(points, options)` fills it.
 *
 * A point is {x, y, kind, text}, where `kind` is a class. The options are `xName`, `xKind` (see axis.js), `xNames` if x is
 * an index into them, and `hasDiagonal`.
 */
export function scatter(title) {
  const [plot, tip] = [el("div"), el("div.tip.small.text", { hidden: true })].map(create);
  const node = create(el("div.chart.scatter", { role: "img", "aria-label": `Chart of ${title}` }, plot, tip));
  let placed = [];

  function redraw() {
    const { points, options: { xName, xKind = "linear", xNames, hasDiagonal } = {}, clientWidth: width, clientHeight: height } = node;
    if (!points?.length || !width) return;
    const [right, bottom] = [width - RIGHT, height - BOTTOM], both = points.flatMap(({ x, y }) => [x, y]);
    const x = axis(xKind, xNames ? [-0.5, xNames.length - 0.5] : extent(hasDiagonal ? both : points.map((point) => point.x)), [LEFT, right], xNames ? 0 : 0.05);
    const y = axis("linear", extent(hasDiagonal ? both : points.map((point) => point.y)), [bottom, TOP], 0.07);
    const room = Math.floor((right - LEFT) / (xNames?.length ?? 1) / 6.5); // characters
    const xTicks = xNames?.map((name, index) => [index, name.length > room ? `${name.slice(0, room - 1)}…` : name]) ?? x.ticks(80);
    const [low, high] = extent(both);
    placed = points.map((point) => ({ ...point, left: x.place(point.x), top: y.place(point.y) }));
    render(plot, el("svg", { width, height },
      xTicks.map(([value, text]) => [el("path", { class: "rule", d: `M${x.place(value)},${TOP}V${bottom}` }),
        el("text", { x: Math.min(x.place(value), width - 3.2 * text.length), y: bottom + 16, "text-anchor": "middle" }, text)]),
      y.ticks(42).map(([value, text]) => [el("path", { class: "rule", d: `M${LEFT},${y.place(value)}H${right}` }),
        el("text", { x: Math.max(LEFT - 6, 6 * text.length), y: y.place(value) + 4, "text-anchor": "end" }, text)]),
      el("text", { x: (LEFT + right) / 2, y: height - 6, "text-anchor": "middle" }, xName),
      hasDiagonal && el("path", { class: "diagonal", d: `M${x.place(low)},${y.place(low)}L${x.place(high)},${y.place(high)}` }),
      placed.map(({ left, top, kind = "" }) => el("circle", { class: kind, cx: left.toFixed(1), cy: top.toFixed(1), r: points.length > 100 ? 2.5 : 4.5 }))));
  }

  node.onpointermove = node.onpointerdown = ({ clientX, clientY }) => {
    const box = node.getBoundingClientRect(), away = ({ left, top }) => Math.hypot(box.left + left - clientX, box.top + top - clientY);
    const nearest = placed.reduce((best, point) => (away(point) < away(best) ? point : best), placed[0]);
    tip.hidden = !nearest || away(nearest) > 30;
    if (tip.hidden) return;
    render(tip, nearest.text);
    Object.assign(tip.style, { top: `${nearest.top + 12}px`, left: `${Math.max(0, Math.min(nearest.left, box.width - tip.offsetWidth))}px` });
  };
  node.onpointerleave = ({ pointerType }) => pointerType === "touch" || (tip.hidden = true);
  node.draw = (points, options = {}) => (Object.assign(node, { points, options }), redraw(), node);
  new ResizeObserver(redraw).observe(node);
  return node;
}
