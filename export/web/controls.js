// The elements through which a visitor sets a field. Names from the model stay text.

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Calls `changed` after each edit. While what is typed cannot be read, `field.fault` says why. */
export function control(field, index, changed) {
  const id = `field-${index}`, label = element("label", { htmlFor: id }, field.label);
  const parts = field.choices ? [choice(field, id, changed)] : quantity(field, id, changed);
  field.element = element("div", { className: "field" }, label, ...parts);
  return field.element;
}

function choice(field, id, changed) {
  const select = element("select", { id });
  for (const [text] of field.choices) select.add(new Option(text));
  select.addEventListener("change", () => {
    field.value = field.choices[select.selectedIndex][1];
    changed();
  });
  return select;
}

function quantity(field, id, changed) {
  const { label, min, max, value, whole, takes_missing: takesMissing } = field;
  const placeholder = takesMissing ? "missing" : "";
  const typed = element("input", { id, value: field.format(value), placeholder, autocomplete: "off" });
  const slider = element("input", { type: "range", min, max, step: whole ? 1 : "any", value });
  const remark = element("small", { id: `${id}-remark` });
  slider.ariaLabel = `${label} slider`;
  typed.setAttribute("aria-describedby", remark.id);

  const read = () => {
    try {
      [field.value, field.fault] = [field.parse(typed.value), ""];
    } catch (error) {
      field.fault = error.message;
    }
    typed.ariaInvalid = Boolean(field.fault);
    remark.textContent = field.fault || field.remark;
    changed();
  };
  const type = () => {
    read();
    if (Number.isFinite(field.value)) slider.value = field.value;
  };
  typed.addEventListener("input", type);
  typed.addEventListener("focus", changed);
  slider.addEventListener("input", () => {
    const digits = 4 + Math.ceil(Math.log10(Math.max(1, Math.abs(min) / (max - min))));
    typed.value = field.format(slider.valueAsNumber, whole ? 10 : Math.min(digits, 10));
    read();
  });
  // A touch that turns out to be a scroll is cancelled, and must leave the value as it was.
  let before;
  slider.addEventListener("pointerdown", () => (before = typed.value));
  slider.addEventListener("pointercancel", () => {
    typed.value = before;
    type();
  });
  return [typed, slider, remark];
}
