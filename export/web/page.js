// A slider for each input value. Names from the model reach the page only as text.

import { loadLiteRt } from "@litertjs/core";
import { draw } from "./chart.js";
import { Model } from "./model.js";
import { classification, regression } from "./views.js";

const POINTS = 97;
const MOST_SLIDERS = 256;

const byId = (id) => document.getElementById(id);
const runtime = loadLiteRt("node_modules/@litertjs/core/wasm/");
let model, sliders, swept;
let queue = Promise.resolve();

/** Runs one task at a time, so that a model is never swapped in mid-run, and shows what fails. */
function schedule(task) {
  queue = queue.then(task).catch((error) => {
    byId("message").textContent = error.message ?? String(error);
  });
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function open(name, buffer, settings) {
  document.querySelector("main").hidden = true;
  model?.delete();
  model = undefined;
  byId("name").textContent = "The model";
  await runtime;
  const opened = await Model.load(buffer);
  try {
    if (!opened.outputs.includes("variance") && !opened.outputs.includes("mutual_information")) {
      throw new Error(`${name} has no uncertainty outputs. Choose a file from tfsvi.export.tflite.`);
    }
    sliders = slidersFor(opened, settings);
  } catch (error) {
    opened.delete();
    throw error;
  }
  [model, swept] = [opened, sliders[0]];
  byId("name").textContent = name;
  byId("sliders").replaceChildren(...sliders.map(control));
  byId("column").replaceChildren();
  document.querySelector("main").hidden = false;
  await update();
}

function slidersFor({ inputs }, settings) {
  const count = inputs.reduce((sum, { width }) => sum + width, 0);
  if (count > MOST_SLIDERS) {
    throw new Error(`A row has ${count} values, and this page shows at most ${MOST_SLIDERS}.`);
  }
  return inputs.flatMap(({ name, dtype, width }) => {
    const whole = dtype !== "float32";
    return Array.from({ length: width }, (_, index) => {
      const given = settings[name]?.[index] ?? {};
      const label = given.label ?? (width > 1 ? `${name}[${index}]` : name);
      const { min = whole ? 0 : -3, max = whole ? 1 : 3, value = (min + max) / 2 } = given;
      if (![min, max, value].every(Number.isFinite) || min >= max || value < min || value > max) {
        throw new Error(
          `"${label}" needs numbers with min < max and the value between them. ` +
            `Received: ${JSON.stringify(given)}. Correct the JSON file.`,
        );
      }
      return { name, label, whole, min, max, value: whole ? Math.round(value) : value };
    });
  });
}

function control(slider) {
  const { label, min, max, value, whole } = slider;
  const range = element("input", { type: "range", min, max, step: whole ? 1 : "any", value });
  const shown = element("output");
  const show = () => (shown.value = Number(slider.value.toPrecision(4)));
  const choose = () => {
    [swept, slider.value] = [slider, range.valueAsNumber];
    show();
    refresh();
  };
  range.addEventListener("input", choose);
  range.addEventListener("focus", choose);
  show();
  slider.element = element("label", {}, element("span", {}, label), shown, range);
  range.ariaLabel = label;
  return slider.element;
}

let waiting = false;

/** However fast a slider moves, at most one redraw waits. */
function refresh() {
  if (waiting) return;
  waiting = true;
  schedule(async () => {
    waiting = false;
    if (model) await update();
  });
}

async function update() {
  const axis = swept, { min, max, value: now, whole } = axis;
  const steps = Array.from({ length: POINTS }, (_, i) => min + ((max - min) * i) / (POINTS - 1));
  const xs = whole ? [...new Set(steps.map(Math.round))] : steps;
  const inputs = model.inputs.map(({ name }) => {
    const own = sliders.filter((slider) => slider.name === name);
    return [name, [now, ...xs].map((x) => own.map((each) => (each === axis ? x : each.value)))];
  });
  const outputs = await model.predict(Object.fromEntries(inputs));
  if (!Object.values(outputs).flat(2).every(Number.isFinite)) {
    throw new Error("The model's outputs are not finite here. Narrow the inputs' ranges.");
  }

  const select = byId("column"), columns = (outputs.mean ?? outputs.entropy)[0].length;
  while (select.length < columns) select.add(new Option(`Output ${select.length}`));
  select.hidden = columns === 1;
  const view = (outputs.mean ? regression : classification)(outputs, select.selectedIndex);

  const figure = ([title, text]) => {
    return element("div", {}, element("dt", {}, title), element("dd", {}, text));
  };
  const key = ({ label, color, opacity = 1 }) => {
    const swatch = element("i");
    Object.assign(swatch.style, { background: color, opacity });
    return element("li", {}, swatch, label);
  };
  byId("figures").replaceChildren(...view.figures.map(figure));
  byId("legend").replaceChildren(...[...view.lines, ...view.bands].map(key));
  for (const slider of sliders) slider.element.classList.toggle("swept", slider === axis);
  const points = view.lines.map(({ now, color }) => ({ value: now, color }));
  draw(byId("chart"), { ...view, xs, marker: { x: now, points }, xLabel: axis.label });
  byId("message").textContent = "";
}

/** `source` is a File or a Response. */
async function settingsFrom(source) {
  try {
    return source ? (JSON.parse(await source.text()) ?? {}) : {};
  } catch (error) {
    throw new Error(`The file of labels and ranges is not JSON: ${error.message}`);
  }
}

byId("files").addEventListener("change", ({ target }) => {
  const files = [...target.files];
  target.value = ""; // so that choosing the same file again reloads it
  schedule(async () => {
    const json = files.find(({ name }) => name.endsWith(".json"));
    const file = files.find((each) => each !== json);
    if (!file) throw new Error("Choose the TFLite file, with or without a JSON file.");
    await open(file.name, await file.arrayBuffer(), await settingsFrom(json));
  });
});
byId("column").addEventListener("change", refresh);
addEventListener("resize", refresh);

schedule(async () => {
  const fetched = (url) => fetch(url, { cache: "no-cache" });
  const [file, json] = await Promise.all(["model.tflite", "inputs.json"].map(fetched));
  if (!file.ok) throw new Error("Open a TFLite file, or put one beside this page as model.tflite.");
  await open("model.tflite", await file.arrayBuffer(), await settingsFrom(json.ok && json));
});
