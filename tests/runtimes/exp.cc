// Stands in for the EXP of XMOS's build of Micro, which crashes as it is prepared.

#include <cmath>

#include "tensorflow/lite/micro/kernels/kernel_util.h"
#include "tensorflow/lite/micro/micro_utils.h"

namespace tflite {

static TfLiteStatus Exp(TfLiteContext* context, TfLiteNode* node) {
  const float* input = micro::GetEvalInput(context, node, 0)->data.f;
  TfLiteEvalTensor* output = micro::GetEvalOutput(context, node, 0);
  for (int at = 0; at < ElementCount(*output->dims); ++at) output->data.f[at] = std::exp(input[at]);
  return kTfLiteOk;
}

TFLMRegistration Register_EXP() { return micro::RegisterOp(nullptr, nullptr, Exp); }

}  // namespace tflite
