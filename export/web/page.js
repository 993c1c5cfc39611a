// Opens a model, and shows its answer for the row that the visitor has entered.

import { loadLiteRt } from "@litertjs/core";
import { draw } from "./chart.js";
import { breakable, control, element } from "./controls.js";
import { fieldsFor, outcomesFor } from "./fields.js";
import { Model } from "./model.js";
import { Online } from "./online.js";
import { addOnline, viewsOf, warningFor } from "./views.js";

const byId = (id) => document.getElementById(id);
const runtime = loadLiteRt("node_modules/@litertjs/core/wasm/");
let model, fields, swept, online, outcomes;
let queue = Promise.resolve(), waiting = false;

/** A browser may refuse its storage, and then a state lasts only as long as the page. */
const storage = (() => {
  try {
    if (localStorage) return localStorage;
  } catch {}
  const items = new Map();
  return { getItem: (key) => items.get(key) ?? null, setItem: items.set.bind(items), removeItem: items.delete.bind(items) };
})();

/** Runs one task at a time, so that a model is never swapped in mid-run, and shows what fails. */
function schedule(task) {
  document.body.ariaBusy = true;
  const last = (queue = queue
    .then(task)
    .catch((error) => say(error.message ?? String(error), "error"))
    .then(() => (document.body.ariaBusy = last !== queue)));
}

function say(text, className = "") {
  Object.assign(byId("message"), { className, role: className ? "alert" : "status", textContent: text });
}

/** What `task` gives. Its error gets the name of the file that it is about. */
async function about(name, task) {
  try {
    return await task();
  } catch (error) {
    throw new Error(`${name}: ${error.message ?? error}`);
  }
}

/** The response for a file beside the page, unless there is none or the network is down. */
async function fetched(name) {
  const response = await fetch(name, { cache: "no-cache" }).catch(() => undefined);
  return response?.ok ? response : undefined;
}

/** Changes nothing unless the model, and any `settings` that were chosen with it, are sound. */
async function open(name, source, settings) {
  await runtime;
  const opened = await about(name, async () => Model.load(await source.arrayBuffer()));
  try {
    const own = await about(name, () => {
      if (opened.outputs.some((each) => /(variance|mutual_information)$/.test(each))) return fieldsFor(opened);
      throw new Error("It has no uncertainty outputs. Choose a file from tfsvi.export.tflite.");
    });
    const [made, notice] = settings ? [await fieldsBy(opened, settings), ""] : await beside(opened, own);
    const learner = opened.description.online && new Online(opened, storage);
    model?.delete();
    [model, online] = [opened, learner];
    outcomes = online ? outcomesFor(model, online.targets) : [];
    byId("outcomes").replaceChildren(...outcomes.map((each, at) => control(each, `outcome-${at}`, refresh)));
    byId("learn").hidden = !online;
    byId("name").replaceChildren(...breakable(name));
    byId("column").replaceChildren();
    await show(made, notice);
  } finally {
    if (model !== opened) opened.delete();
  }
}

/** The fields by an inputs.json beside the page, or else `own`. If it is for another model, it says so. */
async function beside(opened, own) {
  const response = await fetched("inputs.json");
  try {
    return [response ? fieldsFor(opened, await json(response)) : own, ""];
  } catch (error) {
    return [own, `inputs.json beside the page was not used. ${error.message}`];
  }
}

function fieldsBy(opened, file) {
  return about(file.name, async () => fieldsFor(opened, await json(file)));
}

/** `source` is a File or a Response. */
async function json(source) {
  try {
    return JSON.parse(await source.text());
  } catch (error) {
    throw new Error(`The file of labels and ranges is not JSON: ${error.message}`);
  }
}

/** Other labels and ranges for the row as the visitor has entered it. */
async function relabel(settings) {
  const made = await fieldsBy(model, settings);
  made.forEach((field, index) => (field.entered = fields[index].entered));
  await show(made, "", made[fields.indexOf(swept)]);
}

async function show(made, notice, axis = made.find(({ choices }) => !choices)) {
  [fields, swept] = [made, axis];
  const controls = fields.map((field, index) => {
    return control(field, `field-${index}`, () => {
      swept = field.choices ? swept : field;
      refresh();
    });
  });
  byId("fields").replaceChildren(...controls);
  say(notice);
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

/** An earlier row's answer must not stand beside a row that has none. */
function withhold(reason) {
  byId("warning").textContent = reason;
  for (const id of ["figures", "classes", "chart", "legend", "caption"]) byId(id).replaceChildren();
}

/** Each input's values in the row as entered, with `x` for that of the field `axis`. */
function rowWith(axis, x) {
  const row = new Map(fields.map(({ name }) => [name, []]));
  for (const each of fields) row.get(each.name).push(each === axis ? x : each.value);
  return Object.fromEntries(row);
}

async function update() {
  const fault = fields.find((each) => each.fault)?.fault;
  if (fault) return withhold(fault);
  const axis = swept, now = axis?.value, { places: xs = [], caption } = axis?.sweep() ?? {};
  const rows = [now, ...xs].map((x) => rowWith(axis, x));
  const inputs = Object.fromEntries(fields.map(({ name }) => [name, rows.map((row) => row[name])]));
  let state;
  try {
    state = online?.state;
  } catch (error) {
    byId("memory").textContent = "";
    return withhold(error.message);
  }
  const place = storage instanceof Storage ? "This browser keeps what it learns." : "A reload resets it.";
  byId("memory").textContent = `The model ${state ? "has learned from your rows" : "is as exported"}. ${place}`;
  const outputs = await (online ? online.peek(inputs, state) : model.predict(inputs));
  if (!Object.values(outputs).every((rows) => rows.every((row) => row.every(Number.isFinite)))) {
    return withhold("The model has no answer here. Enter values nearer to those of its data.");
  }

  const select = byId("column"), views = viewsOf(outputs, model.description);
  if (!select.length) select.append(...views.map(({ title }) => new Option(title)));
  select.hidden = views.length === 1;
  const view = views[select.selectedIndex].make();
  if (online) {
    const exported = state && viewsOf(await online.peek(inputs), model.description)[select.selectedIndex].make();
    const { fault, value } = outcomes[select.selectedIndex];
    addOnline(view, outputs, exported, fault ? NaN : value);
  }

  const figure = ([title, text]) => {
    return element("div", {}, element("dt", {}, ...breakable(title)), element("dd", {}, text));
  };
  const share = ({ label, value, text, color }) => {
    const bar = element("i");
    Object.assign(bar.style, { background: color, width: `${100 * value}%` });
    return element("li", {}, element("span", {}, ...breakable(label)), element("b", {}, text), bar);
  };
  const key = ({ label, color, opacity = 1, style = "" }) => {
    const swatch = element("i", { className: style });
    Object.assign(swatch.style, { background: color, opacity });
    return element("li", {}, swatch, element("span", {}, ...breakable(label)));
  };
  byId("figures").replaceChildren(...view.figures.map(figure));
  byId("classes").replaceChildren(...(view.classes ?? []).map(share));
  byId("warning").textContent = warningFor(outputs, fields, model.description);
  // So that the keyboard never leaves a field under the answer, which stays in view.
  document.documentElement.style.setProperty("--answer", `${byId("answer").offsetHeight}px`);
  if (!axis) return;
  byId("legend").replaceChildren(...[...view.lines, ...view.bands].filter(({ label }) => label).map(key));
  byId("caption").textContent = caption;
  for (const field of fields) field.element.classList.toggle("swept", field === axis);
  const points = view.lines.flatMap(({ now, color }) => (now === undefined ? [] : { value: now, color }));
  const format = (value) => axis.format(value, 12);
  draw(byId("chart"), { ...view, xs, marker: { x: now, points }, xLabel: axis.label, format, whole: axis.whole });
}

byId("files").addEventListener("change", ({ target }) => {
  const files = [...target.files];
  target.value = ""; // so that choosing the same file again reloads it
  schedule(async () => {
    const settings = files.find(({ name }) => name.toLowerCase().endsWith(".json"));
    const file = files.find((each) => each !== settings);
    if (file) return open(file.name, file, settings);
    if (!model) throw new Error("Choose the TFLite file, with or without a JSON file.");
    if (settings) await relabel(settings);
  });
});
document.querySelector("main").addEventListener("input", () => say(""), { capture: true }); // moving on
byId("teach").addEventListener("submit", (event) => {
  event.preventDefault();
  // As they are now, since the visitor may type on before the task runs.
  const fault = [...fields, ...outcomes].find((each) => each.fault)?.fault;
  const learner = online, row = rowWith(), target = outcomes.map(({ value }) => value);
  schedule(async () => {
    if (fault) throw new Error(`Nothing was learned. ${fault}`);
    await learner.step(row, target);
    await update();
  });
});
byId("reset").addEventListener("click", () => {
  if (!confirm("Forget all that this model has learned in this browser?")) return;
  schedule(async () => {
    online.reset();
    say("");
    await update();
  });
});
addEventListener("storage", refresh); // another tab has learned
byId("column").addEventListener("change", refresh);
addEventListener("resize", refresh);

schedule(async () => {
  const file = await fetched("model.tflite");
  if (file) return open("model.tflite", file);
  await runtime;
  say("Open a TFLite file, or put one beside this page as model.tflite.");
});
