// Runs model.h, from tfsvi.export.c_array, in TFLite Micro with a resolver of just its ops.
// Reads numbers from the standard input, one row after another, and prints each row's outputs.
// An online model's row ends with its target, or `nan`, and `main FILE` keeps its state in FILE.

#include <cstdint>
#include <cstdio>

#include "model.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

#ifdef MODEL_STATE_SIZE
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#endif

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
    if (output->type == kTfLiteFloat32) std::printf(" %.7g", output->data.f[at]);
    if (output->type == kTfLiteInt32) std::printf(" %ld", static_cast<long>(output->data.i32[at]));
    if (output->type == kTfLiteBool) std::printf(" %d", output->data.b[at]);
  }
  std::printf("\n");
}

int Fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  return 1;
}

#ifdef MODEL_STATE_SIZE
constexpr size_t kState = MODEL_STATE_INPUT, kTarget = MODEL_TARGET_INPUT;
constexpr size_t kNextState = MODEL_OUTPUT_NEXT_STATE;
float state[MODEL_STATE_SIZE];  // outside the arena, where a run may overwrite its own inputs

// Put your flash in Load and Save. The model itself would take a wrong state, and start afresh.
bool Load(const char* path) {
  std::FILE* file = std::fopen(path, "rb");
  if (!file) return errno == ENOENT;
  bool is_sound = std::fread(state, sizeof(state), 1, file) == 1 && std::fgetc(file) == EOF;
  std::fclose(file);
  const bool is_marked = state[0] == MODEL_STATE_MARK;
  for (float value : state) is_sound &= is_marked ? std::isfinite(value) : value == 0;
  return is_sound;
}

// Replaces the old state only once the new one is whole.
bool Save(const char* path) {
  char staged[FILENAME_MAX];
  if (std::snprintf(staged, sizeof(staged), "%s.new", path) >= FILENAME_MAX) return false;
  const int file = open(staged, O_WRONLY | O_CREAT | O_TRUNC, 0666);
  if (file < 0) return false;
  const bool is_whole = write(file, state, sizeof(state)) == sizeof(state) && fsync(file) == 0;
  return close(file) == 0 && is_whole && std::rename(staged, path) == 0;
}
#else
constexpr size_t kState = SIZE_MAX, kTarget = SIZE_MAX, kNextState = SIZE_MAX;
#endif

}  // namespace

int main([[maybe_unused]] int argc, [[maybe_unused]] char** argv) {
  static MicroMutableOpResolver<MODEL_OP_COUNT> resolver;
#define ADD(method) resolver.method();
  MODEL_OPS(ADD)
  static MicroInterpreter interpreter(GetModel(model_data), resolver, arena, sizeof(arena));
  if (interpreter.AllocateTensors() != kTfLiteOk) {
    return Fail("Micro refused the model. If it asked for memory, raise MODEL_ARENA_BYTES.");
  }
#ifdef MODEL_STATE_SIZE
  if (interpreter.input(kState)->dims->data[0] != 1) return Fail("Export with batch_size=1.");
  if (argc > 1 && !Load(argv[1])) {
    return Fail("The state is unreadable, damaged or another model's. Move it to start afresh.");
  }
#endif

  for (;;) {
    size_t wanted = 0, read = 0;
    for (size_t at = 0; at < interpreter.inputs_size(); ++at) {
      if (at == kState || at == kTarget) continue;
      wanted += Count(interpreter.input(at));
      read += Read(interpreter.input(at));
    }
#ifdef MODEL_STATE_SIZE
    wanted += Count(interpreter.input(kTarget));
    read += Read(interpreter.input(kTarget));
    std::memcpy(interpreter.input(kState)->data.f, state, sizeof(state));
#endif
    if (read == 0 && std::feof(stdin)) return 0;
    if (read < wanted) return Fail("A row is cut short, or holds something that is no number.");
    if (interpreter.Invoke() != kTfLiteOk) return Fail("Micro could not run the model.");
    for (size_t at = 0; at < interpreter.outputs_size(); ++at) {
      if (at != kNextState) Print(model_output_names[at], interpreter.output(at));
    }
#ifdef MODEL_STATE_SIZE
    std::memcpy(state, interpreter.output(kNextState)->data.f, sizeof(state));
    if (argc > 1 && !Save(argv[1])) return Fail("The state could not be saved. The old one stays.");
    const float drift = interpreter.output(MODEL_OUTPUT_DRIFT)->data.f[0];
    if (drift > MODEL_DRIFT_ALARM) std::printf("The data has drifted\n");
#endif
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
