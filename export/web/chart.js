// Draws curves and bands into an <svg>.

const MARGIN = { right: 14, top: 12, bottom: 46 };
const CHARACTER = 8; // pixels, at most, in a tick's label

/**
 * `bands` are `{low, high, color, opacity}` and `lines` are `{values, color, style}`, with one value
 * for each of `xs`. `marker` is `{x, points}`, and a point is `{value, color}`. `format` writes an
 * x, and `whole` keeps the ticks from fractions.
 */
export function draw(svg, { xs, bands, lines, marker, xLabel, format, range, whole }) {
  const { width, height } = svg.getBoundingClientRect();
  const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
  const all = [...bands.flatMap((b) => [...b.low, ...b.high]), ...lines.flatMap((l) => l.values)];
  all.push(...marker.points.map(({ value }) => value));
  const [low, high] = range ?? padded(Math.min(...all), Math.max(...all));
  const levels = ticks(low, high, 6), left = 12 + room(levels.map(String));
  const x = (value) => left + ((right - left) * (value - xs[0])) / (xs.at(-1) - xs[0]);
  const y = (value) => bottom - ((bottom - MARGIN.top) * (value - low)) / (high - low);
  const points = (values) => values.map((value, i) => `${x(xs[i])},${y(value)}`);
  const add = (tag, attributes, text = "") => {
    const element = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    svg.append(element);
  };

  svg.replaceChildren();
  for (const tick of levels) {
    add("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    add("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  const widest = room(ticks(xs[0], xs.at(-1), 8).map(format));
  const count = Math.max(2, (right - left) / Math.max(widest + 16, 64));
  for (const tick of ticks(xs[0], xs.at(-1), count).filter((each) => !whole || Number.isInteger(each))) {
    const half = room([format(tick)]) / 2, place = Math.min(Math.max(x(tick), half), width - half);
    add("text", { x: place, y: bottom + 18, "text-anchor": "middle" }, format(tick));
  }
  const most = Math.floor(width / (CHARACTER + 2));
  const title = xLabel.length > most ? `${xLabel.slice(0, most - 1)}…` : xLabel;
  add("text", { class: "label", x: width / 2, y: height - 6, "text-anchor": "middle" }, title);
  for (const { low, high, color, opacity } of bands) {
    const outline = [...points(low), ...points(high).reverse()];
    add("polygon", { points: outline.join(" "), fill: color, opacity });
  }
  for (const { values, color, style = "" } of lines) {
    add("polyline", { points: points(values).join(" "), stroke: color, class: style });
  }
  if (Number.isNaN(marker.x)) return; // a missing value has no place
  add("line", { class: "marker", x1: x(marker.x), x2: x(marker.x), y1: MARGIN.top, y2: bottom });
  for (const { value, color } of marker.points) {
    add("circle", { cx: x(marker.x), cy: y(value), r: 5, fill: color });
  }
}

function room(labels) {
  return CHARACTER * Math.max(...labels.map(({ length }) => length));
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
