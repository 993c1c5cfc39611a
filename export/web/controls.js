// The elements through which a visitor sets a field. Names from the model stay text.

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A name in pieces, between which a line may break: after punctuation, and inside camelCase. */
export function breakable(name) {
  return name.split(/(?<=[_./])|(?<=[a-z])(?=[A-Z])/).flatMap((piece) => [piece, element("wbr")]);
}

/**
 * Calls `changed` after each edit, which `field.entered` keeps. It starts from any that is there.
 * While what is typed cannot be read, `field.fault` says why.
 */
export function control(field, id, changed) {
  const label = element("label", { htmlFor: id }, ...breakable(field.label));
  const parts = field.choices ? [choice(field, id, changed)] : quantity(field, id, changed);
  field.element = element("div", { className: "field" }, label, ...parts);
  return field.element;
}

function choice(field, id, changed) {
  const select = element("select", { id });
  for (const [text] of field.choices) select.add(new Option(text));
  select.selectedIndex = field.entered ?? 0;
  field.value = field.choices[select.selectedIndex][1];
  select.addEventListener("change", () => {
    field.entered = select.selectedIndex;
    field.value = field.choices[field.entered][1];
    changed();
  });
  return select;
}

function quantity(field, id, changed) {
  const { label, min, max, value, whole, inputMode, bare, takes_missing: takesMissing } = field;
  const placeholder = bare ? "unknown" : takesMissing ? "missing" : "", text = field.entered ?? field.format(value);
  const typed = element("input", { id, value: text, placeholder, inputMode, autocomplete: "off" });
  const steps = whole ? { min: Math.floor(min), max: Math.ceil(max), step: 1 } : { min, max, step: "any" };
  const slider = element("input", { type: "range", ...steps, value, hidden: Boolean(bare) });
  const remark = element("small", { id: `${id}-remark` });
  // An iPhone's keypad for numbers has no minus.
  const sign = element("button", { type: "button", tabIndex: -1, hidden: inputMode === "text" }, "±");
  [slider.ariaLabel, sign.ariaLabel] = [`${label} slider`, "Change the sign"];
  typed.setAttribute("aria-describedby", remark.id);

  const read = () => {
    field.entered = typed.value;
    try {
      [field.value, field.fault] = [field.parse(typed.value), ""];
    } catch (error) {
      field.fault = error.message;
    }
    typed.ariaInvalid = Boolean(field.fault);
    remark.textContent = field.fault || field.remark;
    if (Number.isFinite(field.value)) slider.value = field.value;
  };
  const type = () => {
    read();
    changed();
  };
  if (field.entered !== undefined) read();
  sign.addEventListener("click", () => {
    typed.value = `-${typed.value.trim()}`.replace("--", "");
    type();
  });
  typed.addEventListener("input", type);
  typed.addEventListener("focus", changed);
  slider.addEventListener("input", () => {
    const digits = 4 + Math.ceil(Math.log10(Math.max(1, Math.abs(min) / (max - min))));
    typed.value = field.format(slider.valueAsNumber, whole ? 10 : Math.min(digits, 10));
    type();
  });
  // A touch that turns out to be a scroll is cancelled, and must leave the value as it was.
  let before;
  slider.addEventListener("pointerdown", () => (before = typed.value));
  slider.addEventListener("pointercancel", () => {
    typed.value = before;
    type();
  });
  return [element("span", { className: "entry" }, sign, typed), slider, remark];
}
