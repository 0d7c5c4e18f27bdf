// Whether code from one CUDA toolkit runs on a given driver and card.
// Versions are CUDA's (12040 is 12.4), and architectures are nvcc's (860 is sm_86).
#pragma once

#include <string>
#include <vector>

namespace tf_gelu::cuda {

// The GPUs of Jetson Nano, TX2, Xavier, Orin and Thor (sm_101 in CUDA 12, sm_110 in CUDA 13).
inline bool IsTegra(int architecture) {
  for (int tegra : {530, 620, 720, 870, 1010, 1100}) {
    if (architecture == tegra) return true;
  }
  return false;
}

// From "Binary Compatibility" in the CUDA C++ Programming Guide: machine code also runs on later
// cards of the same major version, but only if it is desktop code and they are desktop cards.
inline bool MachineCodeRuns(int built, int card) {
  if (IsTegra(built) || IsTegra(card)) return built == card;
  return built / 100 == card / 100 && built <= card;
}

// Returns the cause and its remedy, or an empty string if the code runs. The build holds machine
// code for each of `architectures`, which ascend, and PTX for the last.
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
    if (MachineCodeRuns(built, card)) return "";
  }
  // The driver compiles PTX for any later card, unless the PTX comes from a newer toolkit.
  if (card > architectures.back()) return driver < toolkit ? old_driver : "";
  const std::string name = std::to_string(card / 10);
  return "tf_gelu was built without code for sm_" + name +
         ". Reinstall it with TF_GELU_CUDA_ARCHS=" + name + " and NVCC set to an nvcc that has it.";
}

}  // namespace tf_gelu::cuda
