// cc/cuda behind a C function, for kernels.py.
#include "cc/cuda/launch.h"

#define TF_GELU_EXPORT extern "C" __attribute__((visibility("default")))

TF_GELU_EXPORT int op_count() { return tf_gelu::kSignatures.size(); }

TF_GELU_EXPORT const tf_gelu::Signature* signatures() { return tf_gelu::kSignatures.data(); }

TF_GELU_EXPORT int64_t sum_count(const tf_gelu::Call* call) {
  return tf_gelu::cuda::SumCount(*call);
}

TF_GELU_EXPORT const char* launch(const tf_gelu::Call* call, void* stream) {
  return tf_gelu::cuda::Launch(*call, stream);
}

TF_GELU_EXPORT const char* why_unusable() {
  static const std::string why = tf_gelu::cuda::WhyUnusable(0);
  return why.c_str();
}
