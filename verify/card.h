// Runs a Call whose arrays are in the host's memory on a real GPU, for the sweep.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cc/cuda/launch.h"

namespace tf_gelu {

inline void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline std::string CardArchitecture() {
  cudaDeviceProp card;
  Check(cudaGetDeviceProperties(&card, 0));
  return "sm_" + std::to_string(card.major) + std::to_string(card.minor);
}

// The op must have no bias.
inline void RunOnCard(const Call& host) {
  const Signature& op = host.signature();
  const size_t bytes = host.count * host.element_bytes();
  const cudaStream_t stream = cudaStreamPerThread;
  char* memory;
  Check(cudaMallocAsync(&memory, (op.inputs + op.outputs) * bytes, stream));
  Call call = host;
  for (int k = 0; k < op.inputs; ++k) {
    call.in[k] = memory + k * bytes;
    Check(cudaMemcpyAsync(memory + k * bytes, host.in[k], bytes, cudaMemcpyDefault, stream));
  }
  for (int k = 0; k < op.outputs; ++k) call.out[k] = memory + (op.inputs + k) * bytes;
  if (const char* error = cuda::Launch(call, stream)) throw std::runtime_error(error);
  for (int k = 0; k < op.outputs; ++k) {
    Check(cudaMemcpyAsync(host.out[k], call.out[k], bytes, cudaMemcpyDefault, stream));
  }
  Check(cudaStreamSynchronize(stream));
  Check(cudaFreeAsync(memory, stream));
}

}  // namespace tf_gelu
