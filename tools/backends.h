// Every way to run a Call on this machine without TensorFlow.
#pragma once

#include <string>

#include "cc/cpu/run.h"

namespace tf_gelu {

struct Backend {
  std::string name;
  std::function<void(Call)> run;  // provides call.sums itself
};

// The CUDA threads' code, one thread after another. Defined in cuda_on_host.cc, if that is linked.
__attribute__((weak)) void RunCudaOnHost(Call call);

inline std::vector<Backend> Backends() {
  std::vector<Backend> backends;
  for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
    backends.push_back({set.name, [set](Call call) {
                          std::vector<double> sums(cpu::SumCount(call), -1e300);
                          call.sums = sums.data();
                          cpu::Run(call, set.loop, [](int64_t tasks, const auto& task) {
                            while (tasks-- > 0) task(tasks);
                          });
                        }});
  }
  if (RunCudaOnHost) backends.push_back({"cuda-on-host", RunCudaOnHost});
  return backends;
}

}  // namespace tf_gelu
