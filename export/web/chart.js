// Draws curves and bands into an <svg>.

const MARGIN = { left: 56, right: 14, top: 12, bottom: 46 };

/**
 * `bands` are `{low, high, color, opacity}` and `lines` are `{values, color}`, with one value for
 * each of `xs`. `marker` is `{x, points}`, and a point is `{value, color}`.
 */
export function draw(svg, { xs, bands, lines, marker, xLabel, range }) {
  const { width, height } = svg.getBoundingClientRect();
  const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
  const all = [...bands.flatMap((b) => [...b.low, ...b.high]), ...lines.flatMap((l) => l.values)];
  const [low, high] = range ?? padded(Math.min(...all), Math.max(...all));
  const x = (value) => MARGIN.left + ((right - MARGIN.left) * (value - xs[0])) / (xs.at(-1) - xs[0]);
  const y = (value) => bottom - ((bottom - MARGIN.top) * (value - low)) / (high - low);
  const points = (values) => values.map((value, i) => `${x(xs[i])},${y(value)}`);
  const add = (tag, attributes, text = "") => {
    const element = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    svg.append(element);
  };

  svg.replaceChildren();
  for (const tick of ticks(low, high, 6)) {
    add("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) });
    add("text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  for (const tick of ticks(xs[0], xs.at(-1), width / 90)) {
    add("text", { x: x(tick), y: bottom + 18, "text-anchor": "middle" }, tick);
  }
  const middle = (MARGIN.left + right) / 2;
  add("text", { class: "label", x: middle, y: height - 6, "text-anchor": "middle" }, xLabel);
  for (const { low, high, color, opacity } of bands) {
    const outline = [...points(low), ...points(high).reverse()];
    add("polygon", { points: outline.join(" "), fill: color, opacity });
  }
  for (const { values, color } of lines) {
    add("polyline", { points: points(values).join(" "), stroke: color });
  }
  add("line", { class: "marker", x1: x(marker.x), x2: x(marker.x), y1: MARGIN.top, y2: bottom });
  for (const { value, color } of marker.points) {
    add("circle", { cx: x(marker.x), cy: y(value), r: 5, fill: color });
  }
}

function padded(low, high) {
  const margin = 0.06 * (high - low) || Math.abs(high) || 1;
  return [low - margin, high + margin];
}

/** About `count` round numbers from `low` to `high`. */
function ticks(low, high, count) {
  const least = (high - low) / count, power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(low / step), length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}
