// Decides whether one of our kernels may run where a node has been placed.
#pragma once

#include <cstdlib>
#include <string>

#include "absl/strings/str_split.h"
#include "cc/ops/devices.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/util/xla_config_registry.h"

namespace tf_gelu::graph {

using PassOptions = tensorflow::GraphOptimizationPassOptions;

// The device of a node, or null if it is in another process. That process may not have tf_gelu.
// If it has, it runs the pass itself on each function that it is asked to run.
inline const tensorflow::Device* LocalDevice(const tensorflow::Node& node,
                                             const PassOptions& options) {
  const auto* device = options.device_set->FindDeviceByName(node.assigned_device_name());
  return device && device->IsLocal() ? device : nullptr;
}

inline bool HasKernels(const tensorflow::Device& device) {
  if (device.device_type() != tensorflow::DEVICE_GPU) {
    return device.device_type() == tensorflow::DEVICE_CPU;
  }
#ifdef TF_GELU_CUDA
  const std::string why(Gpu::Usable(device).message());
#else
  const std::string why = "This build has no CUDA kernels. Reinstall it with TF_GELU_CUDA=1.";
#endif
  if (!why.empty()) LOG_FIRST_N(WARNING, 1) << "tf_gelu runs stock ops on the GPU. " << why;
  return why.empty();
}

// Whether Grappler's layout optimizer works on this device. On a CPU it does so only on request.
inline bool ChangesLayout(const tensorflow::Device& device, const PassOptions& options) {
  if (device.device_type() == tensorflow::DEVICE_GPU) return true;
  return options.session_options &&
         options.session_options->config.graph_options().rewrite_options().cpu_layout_conversion();
}

// Whether TF_XLA_FLAGS extends auto-clustering to the CPU. TensorFlow's own parser is in a library
// that plugins do not link with.
inline bool CpuGlobalJitFlag() {
  const char* flags = std::getenv("TF_XLA_FLAGS");
  bool on = false;
  for (std::string_view flag : absl::StrSplit(flags ? flags : "", absl::ByAnyChar(" \t\r\n"))) {
    if (absl::ConsumePrefix(&flag, "--tf_xla_cpu_global_jit")) {
      on = flag.empty() || flag == "=true" || flag == "=1";
    }
  }
  return on;
}

// Whether XLA will compile what it can on this device. One of our ops would split its clusters.
inline bool AutoClusters(const tensorflow::Device& device, const PassOptions& options) {
  if (!options.session_options) return false;
  const auto& optimizer = options.session_options->config.graph_options().optimizer_options();
  const auto level =
      tensorflow::xla_config_registry::GetGlobalJitLevel(optimizer.global_jit_level());
  const bool on = std::max(level.general, level.single_gpu) > tensorflow::OptimizerOptions::DEFAULT;
  return on && (device.device_type() != tensorflow::DEVICE_CPU || optimizer.cpu_global_jit() ||
                CpuGlobalJitFlag());
}

}  // namespace tf_gelu::graph
