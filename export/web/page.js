// Opens a model, and shows its answer for the row that the visitor has entered.

import { loadLiteRt } from "@litertjs/core";
import { draw } from "./chart.js";
import { control, element } from "./controls.js";
import { fieldsFor } from "./fields.js";
import { Model } from "./model.js";
import { viewsOf, warningFor } from "./views.js";

const POINTS = 97;

const byId = (id) => document.getElementById(id);
const runtime = loadLiteRt("node_modules/@litertjs/core/wasm/");
let model, fields, swept;
let queue = Promise.resolve(), waiting = false;

/** Runs one task at a time, so that a model is never swapped in mid-run, and shows what fails. */
function schedule(task) {
  document.body.ariaBusy = true;
  const last = (queue = queue
    .then(task)
    .catch((error) => (byId("message").textContent = error.message ?? String(error)))
    .then(() => (document.body.ariaBusy = last !== queue)));
}

/** Changes nothing unless the model, and any `settings` that were chosen with it, are sound. */
async function open(name, buffer, settings) {
  await runtime;
  const opened = await Model.load(buffer);
  try {
    if (!opened.outputs.some((each) => /(variance|mutual_information)$/.test(each))) {
      throw new Error(`${name} has no uncertainty outputs. Choose a file from tfsvi.export.tflite.`);
    }
    const [made, notice] = settings ? [fieldsFor(opened, await json(settings)), ""] : await beside(opened);
    model?.delete();
    model = opened;
    byId("name").textContent = name;
    await show(made, notice);
  } finally {
    if (model !== opened) opened.delete();
  }
}

/** The fields by an inputs.json beside the page. If that is for another model, it says so. */
async function beside(opened) {
  const own = fieldsFor(opened), response = await fetch("inputs.json", { cache: "no-cache" });
  try {
    return [response.ok ? fieldsFor(opened, await json(response)) : own, ""];
  } catch (error) {
    return [own, `inputs.json beside the page was not used. ${error.message}`];
  }
}

/** `source` is a File or a Response. */
async function json(source) {
  try {
    return JSON.parse(await source.text());
  } catch (error) {
    throw new Error(`The file of labels and ranges is not JSON: ${error.message}`);
  }
}

async function show(made, notice) {
  [fields, swept] = [made, made.find(({ choices }) => !choices)];
  const controls = fields.map((field, index) => {
    return control(field, index, () => {
      swept = field.choices ? swept : field;
      refresh();
    });
  });
  byId("fields").replaceChildren(...controls);
  byId("column").replaceChildren();
  byId("message").textContent = notice;
  byId("plot").hidden = !swept;
  document.querySelector("main").hidden = false;
  await update();
}

/** However fast a slider moves, at most one redraw waits. */
function refresh() {
  if (waiting) return;
  waiting = true;
  schedule(async () => {
    waiting = false;
    if (model) await update();
  });
}

/** The places at which the chart asks the model. They reach out to a typed value. */
function placesAlong({ min, max, value, whole }) {
  const [low, high] = [value < min ? value : min, value > max ? value : max];
  const steps = Array.from({ length: POINTS }, (_, i) => low + ((high - low) * i) / (POINTS - 1));
  return whole ? [...new Set(steps.map(Math.round))] : steps;
}

/** An earlier row's answer must not stand beside a row that has none. */
function withhold(reason) {
  byId("warning").textContent = reason;
  for (const id of ["figures", "chart", "legend"]) byId(id).replaceChildren();
}

async function update() {
  const fault = fields.find((each) => each.fault)?.fault;
  if (fault) return withhold(fault);
  const axis = swept, now = axis?.value, xs = axis ? placesAlong(axis) : [];
  const inputs = model.inputs.map(({ name }) => {
    const own = fields.filter((field) => field.name === name);
    return [name, [now, ...xs].map((x) => own.map((each) => (each === axis ? x : each.value)))];
  });
  const outputs = await model.predict(Object.fromEntries(inputs));
  if (!Object.values(outputs).flat(2).every(Number.isFinite)) {
    return withhold("The model has no answer here. Enter values nearer to those of its data.");
  }

  const select = byId("column"), views = viewsOf(outputs, model.description);
  if (!select.length) select.append(...views.map(({ title }) => new Option(title)));
  select.hidden = views.length === 1;
  const view = views[select.selectedIndex].make();

  const figure = ([title, text]) => {
    return element("div", {}, element("dt", {}, title), element("dd", {}, text));
  };
  const key = ({ label, color, opacity = 1 }) => {
    const swatch = element("i");
    Object.assign(swatch.style, { background: color, opacity });
    return element("li", {}, swatch, label);
  };
  byId("figures").replaceChildren(...view.figures.map(figure));
  byId("warning").textContent = warningFor(outputs);
  // So that the keyboard never leaves a field under the answer, which stays in view.
  document.documentElement.style.setProperty("--answer", `${byId("answer").offsetHeight}px`);
  if (!axis) return;
  byId("legend").replaceChildren(...[...view.lines, ...view.bands].map(key));
  for (const field of fields) field.element.classList.toggle("swept", field === axis);
  const points = view.lines.map(({ now, color }) => ({ value: now, color }));
  const format = (value) => axis.format(value, 12);
  draw(byId("chart"), { ...view, xs, marker: { x: now, points }, xLabel: axis.label, format });
}

byId("files").addEventListener("change", ({ target }) => {
  const files = [...target.files];
  target.value = ""; // so that choosing the same file again reloads it
  schedule(async () => {
    const settings = files.find(({ name }) => name.toLowerCase().endsWith(".json"));
    const file = files.find((each) => each !== settings);
    if (file) return open(file.name, await file.arrayBuffer(), settings);
    if (!model) throw new Error("Choose the TFLite file, with or without a JSON file.");
    if (settings) await show(fieldsFor(model, await json(settings)), "");
  });
});
byId("column").addEventListener("change", refresh);
addEventListener("resize", refresh);

schedule(async () => {
  const file = await fetch("model.tflite", { cache: "no-cache" });
  if (!file.ok) throw new Error("Open a TFLite file, or put one beside this page as model.tflite.");
  await open("model.tflite", await file.arrayBuffer());
});
