// How a Call reaches the CPU's thread pool or the GPU's stream.
#pragma once

#include <cstdlib>
#include <string>

#include "cc/cpu/run.h"
#include "cc/cuda/launch.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/util/work_sharder.h"
#ifdef TF_GELU_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace tf_gelu {

struct Cpu {
  // The fastest instruction set, or the one that TF_GELU_ISA names.
  static const absl::StatusOr<cpu::InstructionSet>& InstructionSet() {
    static const auto chosen = []() -> absl::StatusOr<cpu::InstructionSet> {
      const char* wanted = std::getenv("TF_GELU_ISA");
      std::string names;
      for (const cpu::InstructionSet& set : cpu::InstructionSets()) {
        if (!wanted || !*wanted || std::string(wanted) == set.name) return set;
        absl::StrAppend(&names, names.empty() ? "" : ", ", set.name);
      }
      return absl::InvalidArgumentError(absl::StrCat("TF_GELU_ISA is '", wanted,
                                                     "', but this processor has: ", names,
                                                     ". Use one, or unset it."));
    }();
    return chosen;
  }

  static absl::Status Usable(const tensorflow::DeviceBase&) { return InstructionSet().status(); }

  static int64_t SumCount(const Call& call) { return cpu::SumCount(call); }

  static absl::Status Run(tensorflow::OpKernelContext* context, const Call& call) {
    cpu::Run(call, InstructionSet()->loop, [context](int64_t tasks, const auto& task) {
      constexpr int64_t kCyclesPerTask = 100'000;  // enough for Shard to use every thread it may
      const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
      tensorflow::Shard(pool.num_threads, pool.workers, tasks, kCyclesPerTask,
                        [&](int64_t begin, int64_t end) {
                          for (int64_t i = begin; i < end; ++i) task(i);
                        });
    });
    return absl::OkStatus();
  }
};

#ifdef TF_GELU_CUDA
struct Gpu {
  static absl::Status Usable(const tensorflow::DeviceBase& device) {
    const auto* info = device.tensorflow_accelerator_device_info();
    const std::string why = info ? cuda::WhyUnusable(info->gpu_id) : "This is not a CUDA device.";
    return why.empty() ? absl::OkStatus() : absl::FailedPreconditionError(why);
  }

  static int64_t SumCount(const Call& call) { return cuda::SumCount(call); }

  static absl::Status Run(tensorflow::OpKernelContext* context, const Call& call) {
    void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    const char* error = cuda::Launch(call, stream);
    if (!error) return absl::OkStatus();
    return absl::InternalError(absl::StrCat(call.signature().name, " failed to launch: ", error));
  }
};
#endif

}  // namespace tf_gelu
