// Whether code from one CUDA toolkit runs on a given driver and card.
#pragma once

#include <string>
#include <vector>

namespace tf_gelu::cuda {

// Versions are CUDA's (12040 is 12.4), and architectures are nvcc's (860 is sm_86), ascending.
// The build holds machine code for each architecture, and PTX for the last.
inline std::string Incompatibility(int toolkit, const std::vector<int>& architectures, int driver,
                                   int card) {
  const auto version = [](int v) {
    return "CUDA " + std::to_string(v / 1000) + "." + std::to_string(v % 1000 / 10);
  };
  const std::string old_driver =
      "tf_gelu was built with " + version(toolkit) + ", but the NVIDIA driver serves only " +
      version(driver) + ". Update the driver, or reinstall tf_gelu with NVCC set to an nvcc of " +
      version(driver) + " or older.";
  if (driver / 1000 < toolkit / 1000) return old_driver;
  for (int built : architectures) {
    if (built / 100 == card / 100 && built <= card) return "";
  }
  if (card > architectures.back()) return driver < toolkit ? old_driver : "";
  const std::string name = std::to_string(card / 10);
  return "tf_gelu was built without code for sm_" + name +
         ". Reinstall it with TF_GELU_CUDA_ARCHS=" + name + " and NVCC set to an nvcc that has it.";
}

}  // namespace tf_gelu::cuda
