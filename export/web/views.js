// What to show of a predictor's outputs. Row 0 is the sliders' own; the rest sweep one of them.

const COLORS = ["#3572d8", "#e07b27", "#2a9d6f", "#c94277", "#8460c9", "#8f8a2e"];

const number = (value) => String(Number(value.toPrecision(4)));
const percent = (value) => `${(100 * value).toFixed(1)}%`;

export function regression(outputs, column) {
  const of = (name) => outputs[name].map((row) => row[column]);
  const mean = of("mean"), color = COLORS[0], calibrated = "lower" in outputs;
  const twoStddevs = (name, sign) => of(name).map((v, i) => mean[i] + 2 * sign * Math.sqrt(v));
  const low = calibrated ? of("lower") : twoStddevs("variance", -1);
  const high = calibrated ? of("upper") : twoStddevs("variance", 1);
  const inner = [-1, 1].map((sign) => twoStddevs("epistemic_variance", sign).slice(1));
  const band = calibrated ? "Calibrated interval" : "Mean ± 2 sd";
  return {
    figures: [
      ["Mean", number(mean[0])],
      [band, `${number(low[0])} to ${number(high[0])}`],
      ["Sd from the weights", number(Math.sqrt(of("epistemic_variance")[0]))],
      ["Sd of the noise", number(Math.sqrt(of("aleatoric_variance")[0]))],
    ],
    bands: [
      { label: band, low: low.slice(1), high: high.slice(1), color, opacity: 0.16 },
      { label: "± 2 sd from the weights", low: inner[0], high: inner[1], color, opacity: 0.32 },
    ],
    lines: [{ label: "Mean", now: mean[0], values: mean.slice(1), color }],
  };
}

/** `column` picks one of several yes-or-no targets, which lie side by side in a row. */
export function classification(outputs, column) {
  const classes = outputs.probabilities[0].length / outputs.entropy[0].length;
  const part = (row) => row.slice(column * classes, (column + 1) * classes);
  const [now, ...swept] = outputs.probabilities.map(part);
  const best = now.indexOf(Math.max(...now));
  const figures = [
    ["Most probable", `Class ${best}, ${percent(now[best])}`],
    ["Entropy", number(outputs.entropy[0][column])],
    ["Mutual information", number(outputs.mutual_information[0][column])],
  ];
  if (outputs.prediction_set) {
    const members = part(outputs.prediction_set[0]).flatMap((inside, i) => (inside ? [i] : []));
    figures.push(["Prediction set", `{${members.join(", ")}}`]);
  }
  const lines = now.map((value, i) => {
    const color = COLORS[i % COLORS.length];
    return { label: `Class ${i}`, now: value, values: swept.map((row) => row[i]), color };
  });
  return { figures, bands: [], lines, range: [0, 1] };
}
