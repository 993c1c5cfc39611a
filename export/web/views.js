// What to show of a predictor's outputs. Row 0 is the visitor's own; the rest sweep one field.

const COLORS = ["#3572d8", "#e07b27", "#2a9d6f", "#c94277", "#8460c9", "#8f8a2e"];
const NOVEL = 0.95, MOST_NAMED = 3;

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const share = (value) => `${Number((100 * value).toPrecision(6))}%`;

/** Four digits, and more if those would not resolve a tenth of `spread`. */
function number(value, spread = Infinity) {
  const digits = Math.ceil(Math.log10(Math.abs(value / spread))) + 2;
  return String(Number(value.toPrecision(Math.min(Math.max(4, digits || 0), 7))));
}

export function warningFor({ novelty, clipped }, fields) {
  const outside = fields.filter((each) => each.remark).map((each) => each.label);
  const names = outside.length > MOST_NAMED ? `${outside.length} values` : outside.join(", ");
  const reasons = [
    outside.length && `${names} ${outside.length > 1 ? "are" : "is"} outside the range of the data.`,
    (novelty?.[0][0] > NOVEL || clipped?.[0][0]) && "This row is unlike those that the model learned from.",
  ].filter(Boolean);
  return reasons.length ? `${reasons.join(" ")} Do not rely on the answer.` : "";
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
    lines: [{ label: "Mean", now: mean[0], values: mean.slice(1), color }],
  };
}

/** `column` picks one of several yes-or-no targets, which lie side by side in a row. */
function classification(outputs, column, { level, classes }) {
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
  const lines = now.map((value, i) => {
    const color = COLORS[i % COLORS.length];
    return { label: name(i), now: value, values: swept.map((row) => row[i]), color };
  });
  const shares = lines.map(({ label, now, color }) => ({ label, value: now, text: percent(now), color }));
  return { figures, classes: shares.sort((a, b) => b.value - a.value), bands: [], lines, range: [0, 1] };
}
