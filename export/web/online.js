// Keeps an online model's state between visits. Nothing here depends on the page.

export class Online {
  /** `storage` is like `localStorage`. Each model has its own entry there. */
  constructor(model, storage) {
    const { online, inputs } = model.description;
    const width = (name) => inputs.find((each) => each.name === name).shape.at(-1);
    Object.assign(this, { model, storage, about: online, key: `tfsvi-state-${online.mark}` });
    [this.size, this.targets] = [width(online.state), width(online.target)];
  }

  /** Undefined until the first step. Read each time, since another tab may have changed it. */
  get state() {
    const text = this.storage.getItem(this.key);
    if (text === null) return undefined;
    // The model itself would take a wrong state, and silently start afresh.
    const state = text.split(",").map(parseFloat);
    const isOwn = state[0] === this.about.mark || state.every((value) => value === 0);
    if (isOwn && state.length === this.size && state.every(Number.isFinite)) return state;
    throw new Error("The saved state is damaged or another model's. Reset it to start afresh.");
  }

  /** Answers each row from `state`, where undefined is the model as exported. Keeps nothing. */
  peek(inputs, state, target = Array(this.targets).fill(NaN)) {
    const [rows] = Object.values(inputs), first = state ?? Array(this.size).fill(0);
    const added = { [this.about.state]: rows.map(() => first), [this.about.target]: rows.map(() => target) };
    return this.model.predict({ ...inputs, ...added });
  }

  /** Answers one row, and then learns from it. `target` has NaN for an outcome that is unknown. */
  async step(row, target) {
    const inputs = Object.fromEntries(Object.entries(row).map(([name, values]) => [name, [values]]));
    const outputs = await this.peek(inputs, this.state, target);
    this.storage.setItem(this.key, outputs.next_state[0].join());
    return outputs;
  }

  reset() {
    this.storage.removeItem(this.key);
  }
}
