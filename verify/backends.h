// Every way to run a Call on this machine without TensorFlow.
#pragma once

#include <string>

#include "cc/cpu/run.h"
#include "cc/cuda/launch.h"
#ifdef TF_GELU_CUDA_ON_CARD
#include "verify/card.h"
#endif

namespace tf_gelu {

struct Backend {
  std::string name;
  std::function<void(Call)> run;  // provides call.sums itself
};

#ifdef TF_GELU_CUDA_ON_CARD
inline std::vector<Backend> Backends() { return {{CardArchitecture(), RunOnCard}}; }
#else
inline std::vector<Backend> Backends() {
  static constexpr double kGarbage = -1e300;  // a kernel must not rely on zeroed scratch space
  std::vector<Backend> backends;
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
    backends.push_back({set.name, [set](Call call) {
                          std::vector<double> sums(cpu::SumCount(call), kGarbage);
                          call.sums = sums.data();
                          cpu::Run(call, set.loop, [](int64_t tasks, const auto& task) {
                            while (tasks-- > 0) task(tasks);
                          });
                        }});
  }
#ifdef TF_GELU_CUDA_ON_HOST
  backends.push_back({"cuda-on-host", [](Call call) {
                        std::vector<double> sums(cuda::SumCount(call), kGarbage);
                        call.sums = sums.data();
                        cuda::Launch(call, nullptr);
                      }});
#endif
  return backends;
}
#endif

}  // namespace tf_gelu
