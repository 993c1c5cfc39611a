// Runs an exported TFLite file in LiteRT.js. Nothing here depends on the page.

import { loadAndCompile, Tensor } from "@litertjs/core";

const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

export class Model {
  /** From the file's bytes, an ArrayBuffer. Call LiteRT.js's `loadLiteRt` first. */
  static async load(buffer) {
    return new Model(await loadAndCompile(adapted(buffer), { accelerator: "wasm" }));
  }

  constructor(compiled) {
    this.compiled = compiled;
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

// Field numbers and type codes of TFLite's FlatBuffers schema.
const SUBGRAPHS = 2, TENSORS = 0, INPUTS = 1, OUTPUTS = 2, TYPE = 1, SHAPE_SIGNATURE = 7;
const UINT8 = 3, BOOL = 6;

/**
 * LiteRT.js refuses an open batch axis and a boolean output. This copy of the file declares a
 * batch of 1, and calls the bytes of `prediction_set` uint8. Its ops and weights are untouched.
 */
function adapted(buffer) {
  const bytes = new Uint8Array(buffer.slice(0));
  if (new TextDecoder().decode(bytes.subarray(4, 8)) !== "TFL3") {
    throw new Error("This is not a TFLite file. Choose one from tfsvi.export.tflite.");
  }
  const view = new DataView(bytes.buffer);
  const integer = (at) => view.getInt32(at, true);
  const follow = (at) => at + integer(at);
  const field = (table, number) => {
    const layout = table - integer(table), entry = 4 + 2 * number;
    const offset = entry < view.getUint16(layout, true) ? view.getUint16(layout + entry, true) : 0;
    return offset && table + offset;
  };
  const items = (table, number) => {
    const at = field(table, number);
    if (!at) return [];
    return Array.from({ length: integer(follow(at)) }, (_, i) => follow(at) + 4 * (i + 1));
  };

  const graph = follow(items(follow(0), SUBGRAPHS)[0]);
  const tensors = items(graph, TENSORS).map(follow);
  const [inputs, outputs] = [INPUTS, OUTPUTS].map((number) => {
    return items(graph, number).map((at) => tensors[integer(at)]);
  });
  for (const tensor of [...inputs, ...outputs]) {
    const [batch, ...others] = items(tensor, SHAPE_SIGNATURE);
    if (others.some((at) => integer(at) < 0)) {
      throw new Error("LiteRT.js needs fixed shapes. Give keras.Input a size for every axis.");
    }
    if (batch && integer(batch) < 0) view.setInt32(batch, 1, true);
  }
  for (const type of outputs.map((tensor) => field(tensor, TYPE))) {
    if (type && bytes[type] === BOOL) bytes[type] = UINT8;
  }
  return bytes;
}
