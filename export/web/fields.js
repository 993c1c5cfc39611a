// A field for each value of a row, from the file's description and any inputs.json.

const MOST_FIELDS = 256;
const DAY = 86_400_000; // milliseconds
const SETTINGS = { label: "string", min: "number", max: "number", value: "number" };

export function fieldsFor({ inputs, description }, settings = {}) {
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
      return new Kind({ ...own, name, whole: dtype !== "float32" }, given);
    });
  });
  return fields.sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name));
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

/** `value` is what the model takes. `parse` gives it from what was typed, or throws. */
class Quantity {
  constructor(own, given) {
    const hasRange = own.min < own.max, middle = own.min ?? (own.whole ? 0.5 : 0);
    const reach = own.whole && own.min === undefined ? 0.5 : 3;
    Object.assign(this, own, hasRange ? {} : { min: middle - reach, max: middle + reach }, given);
    const { label, min, max, typical = (min + max) / 2 } = this;
    if (!(min < max)) {
      throw new Error(`"${label}" needs min < max. Received: ${JSON.stringify(given)}. Correct the JSON file.`);
    }
    this.known = own.min === undefined ? undefined : [own.min, own.max];
    this.value ??= Math.min(Math.max(typical, min), max);
    if (this.whole) this.value = Math.round(this.value);
  }

  parse(text) {
    if (!text.trim() && this.takes_missing) return NaN;
    const value = text.trim() ? this.read(text.trim()) : NaN;
    if (!Number.isFinite(Math.fround(value)) || (this.whole && (value | 0) !== value)) {
      throw new Error(`${this.label} needs ${this.wanted}.`);
    }
    return value;
  }

  get wanted() {
    return this.whole ? "a whole number" : "a number, such as 1.5";
  }

  read(text) {
    return { true: 1, false: 0 }[text.toLowerCase()] ?? Number(text);
  }

  format(value, digits = 7) {
    return String(Number(value.toPrecision(digits)));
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

  read(text) {
    const [, day, time = "00:00"] = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?))?$/.exec(text) ?? [];
    const moment = new Date(`${day}T${time}Z`);
    return moment.toJSON()?.startsWith(day) ? (moment - Date.parse(this.days_since)) / DAY : NaN;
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
    Object.assign(this, { name, label: given.label ?? label, value: this.choices[0][1] });
  }
}
