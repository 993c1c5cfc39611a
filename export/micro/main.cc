// Runs model.h, from tfsvi.export.c_array, in TFLite Micro with a resolver of just its ops.
// Reads numbers from the standard input, one row after another, and prints each row's outputs.

#include <cstdint>
#include <cstdio>

#include "model.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

// Micro's classes are in one or the other, by its age.
namespace tflite::micro {}
using namespace tflite;
using namespace tflite::micro;

namespace {

alignas(16) uint8_t arena[MODEL_ARENA_BYTES];

size_t Count(const TfLiteTensor* tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->dims->size; ++axis) count *= tensor->dims->data[axis];
  return count;
}

// Put your sensor's readings here. Returns how many values it has stored.
size_t Read(TfLiteTensor* input) {
  size_t at = 0;
  for (double value; at < Count(input) && std::scanf("%lf", &value) == 1; ++at) {
    if (input->type == kTfLiteFloat32) input->data.f[at] = static_cast<float>(value);
    if (input->type == kTfLiteInt32) input->data.i32[at] = static_cast<int32_t>(value);
    if (input->type == kTfLiteInt8) input->data.int8[at] = static_cast<int8_t>(value);
  }
  return at;
}

void Print(const char* name, const TfLiteTensor* output) {
  std::printf("%s", name);
  for (size_t at = 0; at < Count(output); ++at) {
    std::printf(" %.7g", output->type == kTfLiteBool ? output->data.b[at] : output->data.f[at]);
  }
  std::printf("\n");
}

int Fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  return 1;
}

}  // namespace

int main() {
  static MicroMutableOpResolver<MODEL_OP_COUNT> resolver;
#define ADD(method) resolver.method();
  MODEL_OPS(ADD)
  static MicroInterpreter interpreter(GetModel(model_data), resolver, arena, sizeof(arena));
  if (interpreter.AllocateTensors() != kTfLiteOk) {
    return Fail("Micro refused the model. If it asked for memory, raise MODEL_ARENA_BYTES.");
  }

  for (;;) {
    size_t wanted = 0, read = 0;
    for (size_t at = 0; at < interpreter.inputs_size(); ++at) {
      wanted += Count(interpreter.input(at));
      read += Read(interpreter.input(at));
    }
    if (read == 0 && std::feof(stdin)) return 0;
    if (read < wanted) return Fail("A row is cut short, or holds something that is no number.");
    if (interpreter.Invoke() != kTfLiteOk) return Fail("Micro could not run the model.");
    for (size_t at = 0; at < interpreter.outputs_size(); ++at) {
      Print(model_output_names[at], interpreter.output(at));
    }
    bool is_familiar = true;
#ifdef MODEL_OUTPUT_NOVELTY
    // Written so that NaN, for a row that has no answer, is declined too.
    is_familiar &= interpreter.output(MODEL_OUTPUT_NOVELTY)->data.f[0] <= 0.95f;
#endif
#ifdef MODEL_OUTPUT_CLIPPED
    is_familiar &= interpreter.output(MODEL_OUTPUT_CLIPPED)->data.f[0] == 0;
#endif
    if (!is_familiar) std::printf("I don't know\n");
    std::printf("\n");
  }
}
