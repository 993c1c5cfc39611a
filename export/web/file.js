// Reads a TFLite file's description, and adapts a copy of the file to LiteRT.js.

// Field numbers and type codes of TFLite's FlatBuffers schema.
const SUBGRAPHS = 2, BUFFERS = 4, METADATA = 6, NAME = 0, BUFFER = 1, DATA = 0;
const TENSORS = 0, INPUTS = 1, OUTPUTS = 2, TYPE = 1, SHAPE_SIGNATURE = 7;
const UINT8 = 3, BOOL = 6;

export const DAMAGED = "The file seems cut short or damaged. Copy or export it again.";

export class TfliteFile {
  constructor(buffer) {
    this.bytes = new Uint8Array(buffer.slice(0));
    this.view = new DataView(this.bytes.buffer);
    if (new TextDecoder().decode(this.bytes.subarray(4, 8)) !== "TFL3") {
      throw new Error("This is not a TFLite file. Choose one from tfsvi.export.tflite.");
    }
    try {
      this.description = this.#description();
      this.#adapt();
    } catch (error) {
      throw error instanceof RangeError || error instanceof SyntaxError ? new Error(DAMAGED) : error;
    }
  }

  #description() {
    const model = this.#follow(0);
    const entry = this.#tables(model, METADATA).find((each) => this.#text(each, NAME) === "tfsvi");
    if (!entry) return {};
    const buffer = this.#tables(model, BUFFERS)[this.#integer(this.#field(entry, BUFFER))];
    return JSON.parse(this.#text(buffer, DATA));
  }

  /**
   * LiteRT.js refuses an open batch axis and a boolean output. The copy declares a batch of 1,
   * and calls the bytes of `prediction_set` uint8. Its ops and weights are untouched.
   */
  #adapt() {
    const [graph] = this.#tables(this.#follow(0), SUBGRAPHS), tensors = this.#tables(graph, TENSORS);
    const [inputs, outputs] = [INPUTS, OUTPUTS].map((number) => {
      return this.#items(graph, number).map((at) => tensors[this.#integer(at)]);
    });
    for (const tensor of [...inputs, ...outputs]) {
      const [batch, ...others] = this.#items(tensor, SHAPE_SIGNATURE);
      if (inputs.includes(tensor) && others.some((at) => this.#integer(at) < 0)) {
        throw new Error("LiteRT.js needs fixed shapes. Give keras.Input a size for every axis.");
      }
      if (batch && this.#integer(batch) < 0) this.view.setInt32(batch, 1, true);
    }
    for (const type of outputs.map((tensor) => this.#field(tensor, TYPE))) {
      if (type && this.bytes[type] === BOOL) this.bytes[type] = UINT8;
    }
  }

  #integer(at) {
    return this.view.getInt32(at, true);
  }

  #follow(at) {
    return at + this.#integer(at);
  }

  /** Where a table's field is, or 0 if it has none. */
  #field(table, number) {
    const layout = table - this.#integer(table), entry = 4 + 2 * number;
    const short = (at) => this.view.getUint16(layout + at, true);
    return entry < short(0) && short(entry) ? table + short(entry) : 0;
  }

  /** Where a vector's items start, and how many there are. */
  #vector(table, number) {
    const at = this.#field(table, number);
    const length = at && this.#integer(this.#follow(at));
    if (length > this.bytes.length) throw new RangeError();
    return [at && this.#follow(at) + 4, length];
  }

  #items(table, number) {
    const [start, length] = this.#vector(table, number);
    return Array.from({ length }, (_, i) => start + 4 * i);
  }

  #tables(table, number) {
    return this.#items(table, number).map((at) => this.#follow(at));
  }

  #text(table, number) {
    return new TextDecoder().decode(new Uint8Array(this.bytes.buffer, ...this.#vector(table, number)));
  }
}
