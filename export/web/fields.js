// A field for each value of a row, from the file's description and any inputs.json.

const MOST_FIELDS = 256;
const DAY = 86_400_000; // milliseconds
const POINTS = 97, MOST_DATES = 400; // along a chart
const MISSING = ["", "na", "n/a", "nan", "nat", "null", "none", "<na>"];
const DATE = /^(\d{4})-?(\d\d)-?(\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?)(Z|[+-]\d\d:?\d\d)?)?$/;
const SETTINGS = { label: "string", min: "number", max: "number", value: "number" };

export function fieldsFor({ inputs: all, description }, settings = {}) {
  const inputs = all.filter(({ name }) => ![description.online?.state, description.online?.target].includes(name));
  const count = inputs.reduce((sum, { width }) => sum + width, 0);
  if (count > MOST_FIELDS) {
    throw new Error(`A row has ${count} values, and this page shows at most ${MOST_FIELDS}.`);
  }
  checkSettings(inputs, settings);
  const order = description.input_order ?? [];
  const fields = inputs.flatMap(({ name, dtype, width }) => {
    const { values, ...about } = description.inputs?.find((each) => each.name === name) ?? {};
    return Array.from({ length: width }, (_, index) => {
      const own = { label: width > 1 ? `${name}[${index}]` : name, ...about, ...values?.[index] };
      const given = Object.hasOwn(settings, name) ? settings[name][index] : {};
      const Kind = own.levels ? Category : own.days_since ? Day : Quantity;
      const integer = dtype !== "float32";
      const groups = index === groupIndex(description, name) ? description.groups : undefined;
      return Object.assign(new Kind({ ...own, name, integer, whole: integer || own.whole }, given), { groups });
    });
  });
  return fields.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
}

/** Which value of this input, if any, has the groups of `calibrate(by=)`. */
function groupIndex({ by_place: where, inputs }, name) {
  const [input, ...place] = where ?? [];
  if (input !== name) return undefined;
  const { shape } = inputs.find((each) => each.name === name);
  return place.reduce((index, at, axis) => index * shape[axis + 1] + at, 0);
}

/** A field for each of the `count` values of an online model's target. They start unknown. */
export function outcomesFor({ description: { heads: [head], outputs } }, count) {
  const classes = outputs.find(({ name }) => /(^|_)probabilities$/.test(name))?.shape.at(-1);
  const names = head.classes ?? Array.from({ length: classes ?? 0 }, (_, i) => `Class ${i}`);
  return Array.from({ length: count }, (_, index) => {
    const label = `True ${head.targets?.[index] ?? (count > 1 ? `output ${index}` : classes ? "class" : "outcome")}`;
    if (classes) return { label, choices: [["(unknown)", NaN], ...names.map((name, code) => [name, code])] };
    return Object.assign(new Quantity({ label, takes_missing: true }), { value: NaN, entered: "", bare: true });
  });
}

function checkSettings(inputs, settings) {
  const isObject = (value) => value?.constructor === Object;
  const refuse = (problem) => {
    throw new Error(`The JSON file of labels and ranges ${problem}.`);
  };
  if (!isObject(settings)) refuse("must be an object with the inputs' names as its keys");
  for (const [name, entries] of Object.entries(settings)) {
    const width = inputs.find((each) => each.name === name)?.width;
    if (!width) refuse(`has "${name}", but the inputs are ${inputs.map((each) => each.name).join(", ")}`);
    if (!Array.isArray(entries) || entries.length !== width) {
      refuse(`needs a list of ${width} entries for "${name}", one for each value`);
    }
    for (const entry of entries) {
      if (!isObject(entry) || Object.entries(entry).some(([k, v]) => typeof v !== SETTINGS[k])) {
        refuse(`has ${JSON.stringify(entry)}, but an entry takes a label, and numbers as min, max and value`);
      }
    }
  }
}

/**
 * `value` is what the model takes. `parse` gives it from what was typed, or throws.
 * A `whole` one had no fractions in the data, and an `integer` one takes none.
 */
class Quantity {
  constructor(own, given) {
    const hasRange = own.min < own.max, middle = own.min ?? (own.integer ? 0.5 : 0);
    const reach = own.integer && own.min === undefined ? 0.5 : 3;
    Object.assign(this, own, hasRange ? {} : { min: middle - reach, max: middle + reach }, given);
    const { label, min, max, typical = (min + max) / 2 } = this;
    if (!(min < max)) {
      throw new Error(`"${label}" needs min < max. Received: ${JSON.stringify(given)}. Correct the JSON file.`);
    }
    this.known = own.min === undefined ? undefined : [own.min, own.max];
    const start = Math.min(Math.max(typical, min), max);
    this.value ??= this.whole ? Math.round(start) : start;
    if (this.integer) this.value = Math.round(this.value);
    if (own.unit) this.label += ` (${own.unit})`;
  }

  parse(text) {
    if (MISSING.includes(text.trim().toLowerCase()) && this.takes_missing) return NaN;
    const value = text.trim() ? this.read(text.trim()) : NaN;
    if (!Number.isFinite(Math.fround(value)) || (this.integer && (value | 0) !== value)) {
      throw new Error(`${this.label} needs ${this.wanted}.`);
    }
    return value;
  }

  get wanted() {
    return this.integer ? "a whole number" : "a number, such as 1.5";
  }

  get inputMode() {
    return this.integer ? "numeric" : "decimal";
  }

  /** A phone's keypad may offer only a comma. "1,234" could mean two numbers. */
  read(text) {
    if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(text)) return NaN;
    return { true: 1, false: 0 }[text.toLowerCase()] ?? Number(text.replace(",", "."));
  }

  /** The chart's ends, which reach out to a typed value. */
  get ends() {
    const { min, max, value } = this;
    return [value < min ? value : min, value > max ? value : max];
  }

  /** The `places` at which the chart asks the model, and any `caption` that they need. */
  sweep() {
    const [low, high] = this.ends;
    const places = Array.from({ length: POINTS }, (_, i) => low + ((high - low) * i) / (POINTS - 1));
    return { places: this.whole ? [...new Set(places.map(Math.round))] : places, caption: "" };
  }

  format(value, digits = 7) {
    return String(Number(value.toPrecision(digits)));
  }

  isAmong(values) {
    return values.some((each) => Object.is(Math.fround(each ?? NaN) + 0, Math.fround(this.value) + 0));
  }

  /** Empty within the rows that the file knows of. */
  get remark() {
    const [low, high] = this.known ?? [], slack = 1e-6 * Math.abs(this.value);
    if (!(this.value < low - slack || this.value > high + slack)) return "";
    return `The data had ${this.format(low)} to ${this.format(high)}.`;
  }
}

class Day extends Quantity {
  get wanted() {
    return "a date, such as 2024-05-31 or 2024-05-31 14:30";
  }

  get inputMode() {
    return "text";
  }

  /** A time with an offset is moved to the clocks of the file's zone. */
  read(text) {
    const [, year, month, day, time = "00:00", offset] = DATE.exec(text) ?? [];
    const date = `${year}-${month}-${day}`;
    let moment = new Date(`${date}T${time}Z`);
    if (!moment.toJSON()?.startsWith(date) || (offset && !this.time_zone)) return NaN;
    if (offset) {
      const instant = new Date(`${date}T${time}${offset.replace(/(\d\d)(\d\d)/, "$1:$2")}`);
      moment = new Date(`${instant.toLocaleString("sv", { timeZone: this.time_zone })}Z`);
    }
    return (moment - Date.parse(this.days_since)) / DAY;
  }

  /** By hours, or by whole days or weeks from this row's, so that no cycle shows as a slower one. */
  sweep() {
    const [low, high] = this.ends, least = (high - low) / MOST_DATES;
    if (high - low < POINTS / 24) return super.sweep();
    const step = least > 1 ? 7 * Math.ceil(least / 7) : least > 1 / 24 || this.whole ? 1 : 1 / 24;
    const anchor = Number.isNaN(this.value) ? Math.ceil(low) : this.value;
    const [first, last] = [Math.floor((low - anchor) / step), Math.ceil((high - anchor) / step)];
    const places = Array.from({ length: last - first + 1 }, (_, i) => anchor + (first + i) * step);
    if (step > 1) return { places, caption: "The chart keeps to one day of the week." };
    return { places, caption: step === 1 && !this.whole ? "The chart keeps to one time of day." : "" };
  }

  format(value) {
    const minutes = Math.round((Date.parse(this.days_since) + value * DAY) / 60_000);
    const text = new Date(60_000 * minutes).toJSON() ?? "";
    return text.slice(0, 16).replace("T", " ").replace(" 00:00", "");
  }
}

/** `choices` are pairs of what is shown and what the model takes. */
class Category {
  constructor({ name, label, levels }, given) {
    const isText = typeof levels[0] === "string";
    this.choices = levels.map((level, code) => {
      return [level === "" || level === null ? "(missing)" : String(level), isText ? code : (level ?? NaN)];
    });
    const other = isText ? -1 : 2 * levels.reduce((most, each) => Math.max(most, each), 0) + 1;
    this.choices.push(["(another)", other]);
    Object.assign(this, { name, levels, label: given.label ?? label, value: this.choices[0][1] });
  }

  isAmong(values) {
    const level = this.levels[this.entered ?? 0];
    return values.includes(level === "" ? null : level);
  }
}
