// What to show of a predictor's outputs. Row 0 is the visitor's own; the rest sweep one field.

const COLORS = ["#3572d8", "#e07b27", "#2a9d6f", "#c94277", "#8460c9", "#8f8a2e"];
const NOVEL = 0.95, MOST_NAMED = 3, MOST_DRAWS = 12;

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const share = (value) => `${Number((100 * value).toPrecision(6))}%`;

/** Four digits, and more if those would not resolve a tenth of `spread`. */
function number(value, spread = Infinity) {
  const digits = Math.ceil(Math.log10(Math.abs(value / spread))) + 2;
  return String(Number(value.toPrecision(Math.min(Math.max(4, digits || 0), 7))));
}

export function warningFor({ novelty, clipped, drift }, fields, { online }) {
  const outside = fields.filter((each) => each.remark).map((each) => each.label);
  const names = outside.length > MOST_NAMED ? `${outside.length} values` : outside.join(", ");
  const reasons = [
    outside.length && `${names} ${outside.length > 1 ? "are" : "is"} outside the range of the data.`,
    (novelty?.[0][0] > NOVEL || clipped?.[0][0]) && "This row is unlike those that the model learned from.",
  ].filter(Boolean);
  const stranger = fields.find((each) => each.groups && !each.isAmong(each.groups));
  return [
    reasons.length && `${reasons.join(" ")} Do not rely on the answer.`,
    stranger && `The model was not calibrated for this ${stranger.label}, so the level may not hold.`,
    drift?.[0][0] > online?.alarm && "The data has drifted: recent rows or errors are unlike the earlier ones.",
  ].filter(Boolean).join(" ");
}

/** A `title` and a `make` for each target of each head. */
export function viewsOf(all, description) {
  return (description.heads ?? [{ name: "" }]).flatMap((head) => {
    const prefix = head.name && `${head.name}_`;
    const own = Object.entries(all).filter(([name]) => name.startsWith(prefix));
    const outputs = Object.fromEntries(own.map(([name, rows]) => [name.slice(prefix.length), rows]));
    const { length } = (outputs.mean ?? outputs.entropy)[0];
    return Array.from({ length }, (_, column) => {
      const target = head.targets?.length === length ? head.targets[column] : undefined;
      const title = [head.name, target ?? (length > 1 || !head.name ? `Output ${column}` : "")];
      const view = outputs.mean ? regression : classification;
      const about = { ...description, ...head, target };
      return { title: title.filter(Boolean).join(": "), make: () => view(outputs, column, about) };
    });
  });
}

/** Adds an online model's `drift`, the view of the model as `exported`, and any typed `outcome`. */
export function addOnline(view, { drift }, exported, outcome) {
  view.figures.push(["Drift", drift[0][0].toFixed(2)]);
  const [band] = exported?.bands ?? [], grey = "#8a94a3";
  const before = band ? [band.low, band.high].map((values) => ({ values, color: grey })) : (exported?.lines ?? []);
  before.forEach(({ values, color }, index) => {
    view.lines.push({ label: index ? "" : "As exported", values, color, style: "dashed" });
  });
  if (!view.classes && Number.isFinite(outcome)) {
    view.lines.push({ label: "True outcome", now: outcome, values: [], color: COLORS[1], style: "dot" });
  }
}

function regression(outputs, column, { level, quantiles = [], target }) {
  const of = (name, at = column) => outputs[name].map((row) => row[at]);
  const mean = of("mean"), color = COLORS[0], stddev = (name) => Math.sqrt(of(name)[0]);
  const around = (name) => [-2, 2].map((n) => of(name).map((v, i) => mean[i] + n * Math.sqrt(v)));
  let [band, low, high] = ["Mean ± 2 sd", ...around("variance")];
  if (outputs.lower) {
    band = level ? `Calibrated ${share(level)} interval` : "Calibrated interval";
    [low, high] = [of("lower"), of("upper")];
  } else if (quantiles.length > 1) {
    const ends = [Math.min(...quantiles), Math.max(...quantiles)];
    band = `${share(ends[1] - ends[0])} interval`;
    [low, high] = ends.map((end) => of("quantiles", column * quantiles.length + quantiles.indexOf(end)));
  }
  const inner = around("epistemic_variance").map((values) => values.slice(1));
  const place = (values) => number(values[0], stddev("variance"));
  const width = outputs.mean[0].length, count = Math.min((outputs.draws?.[0].length ?? 0) / width, MOST_DRAWS);
  const draws = Array.from({ length: count }, (_, draw) => {
    return { label: draw ? "" : "Draws", values: of("draws", draw * width + column).slice(1), color, style: "thin" };
  });
  return {
    figures: [
      [target ? `Mean of ${target}` : "Mean", place(mean)],
      [band, `${place(low)} to ${place(high)}`],
      ["Total sd", number(stddev("variance"))],
      ["Sd from the weights", number(stddev("epistemic_variance"))],
      ["Sd of the noise", number(stddev("aleatoric_variance"))],
    ],
    bands: [
      { label: band, low: low.slice(1), high: high.slice(1), color, opacity: 0.16 },
      { label: "± 2 sd from the weights", low: inner[0], high: inner[1], color, opacity: 0.32 },
    ],
    lines: [{ label: "Mean", now: mean[0], values: mean.slice(1), color }, ...draws],
  };
}

/** `column` picks one of several yes-or-no targets, which lie side by side in a row. */
function classification(outputs, column, { level, classes, actions }) {
  const count = outputs.probabilities[0].length / outputs.entropy[0].length;
  const part = (row) => row.slice(column * count, (column + 1) * count);
  const name = (i) => classes?.[i] ?? `Class ${i}`;
  const [now, ...swept] = outputs.probabilities.map(part);
  const best = now.indexOf(Math.max(...now));
  const figures = [
    ["Most probable", `${name(best)}, ${percent(now[best])}`],
    ["Entropy", number(outputs.entropy[0][column])],
    ["Mutual information", number(outputs.mutual_information[0][column])],
  ];
  if (outputs.prediction_set) {
    const members = part(outputs.prediction_set[0]).flatMap((inside, i) => (inside ? [name(i)] : []));
    const title = level ? `${share(level)} prediction set` : "Prediction set";
    figures.splice(1, 0, [title, members.join(", ") || "Empty"]);
  }
  if (outputs.action) {
    const action = outputs.action[0][column], cost = number(outputs.expected_cost[0][column]);
    figures.unshift(["Best action", actions?.[action] ?? `Action ${action}`], ["Expected cost", cost]);
  }
  const lines = now.map((value, i) => {
    const color = COLORS[i % COLORS.length];
    return { label: name(i), now: value, values: swept.map((row) => row[i]), color };
  });
  const shares = lines.map(({ label, now, color }) => ({ label, value: now, text: percent(now), color }));
  return { figures, classes: shares.sort((a, b) => b.value - a.value), bands: [], lines, range: [0, 1] };
}
