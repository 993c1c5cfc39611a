// Runs an exported TFLite file in LiteRT.js. Nothing here depends on the page.

import { loadAndCompile, Tensor } from "@litertjs/core";
import { DAMAGED, TfliteFile } from "./file.js";

const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

export class Model {
  /** From the file's bytes, an ArrayBuffer. Call LiteRT.js's `loadLiteRt` first. */
  static async load(buffer) {
    const file = new TfliteFile(buffer);
    try {
      return new Model(await loadAndCompile(file.bytes, { accelerator: "wasm" }), file.description);
    } catch (error) {
      throw new Error(`${DAMAGED} If it is whole, LiteRT.js cannot run it: ${error.message ?? error}`);
    }
  }

  constructor(compiled, description) {
    this.compiled = compiled;
    /** What the file says about itself: labels, ranges, vocabularies and classes. May be empty. */
    this.description = description;
    /** `width` is the number of values in one row. */
    this.inputs = compiled.getInputDetails().map(({ name, dtype, shape }) => {
      return { name, dtype, shape, width: shape.slice(1).reduce((a, b) => a * b, 1) };
    });
    this.outputs = compiled.getOutputDetails().map(({ name }) => name);
  }

  /** From `{name: rows}` to `{name: rows}`, where a row is a flat array of numbers. */
  async predict(inputs) {
    const count = inputs[this.inputs[0].name]?.length;
    for (const { name, width } of this.inputs) {
      const rows = inputs[name];
      if (!count || rows?.length !== count || rows.some((row) => row.length !== width)) {
        throw new Error(`The input "${name}" needs rows of ${width} numbers, as many as the rest.`);
      }
    }
    const size = this.inputs[0].shape[0];
    const outputs = Object.fromEntries(this.outputs.map((name) => [name, []]));
    for (let start = 0; start < count; start += size) {
      const tensors = this.inputs.map(({ name, dtype, shape, width }) => {
        const values = new ARRAYS[dtype](size * width); // zeros fill a short batch
        inputs[name].slice(start, start + size).forEach((row, i) => values.set(row, i * width));
        return new Tensor(values, shape);
      });
      let results = [];
      try {
        results = await this.compiled.run(tensors);
        results.forEach((result, index) => {
          const values = Array.from(result.toTypedArray());
          const width = values.length / size;
          for (let i = 0; i < Math.min(size, count - start); i++) {
            outputs[this.outputs[index]].push(values.slice(i * width, (i + 1) * width));
          }
        });
      } finally {
        for (const tensor of [...tensors, ...results]) tensor.delete();
      }
    }
    return outputs;
  }

  delete() {
    this.compiled.delete();
  }
}
