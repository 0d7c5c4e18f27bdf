#include <cuda_runtime.h>

#include "cc/cuda/compatibility.h"
#include "cc/cuda/launch.h"
#include "cc/cuda/threads.h"

namespace tf_gelu::cuda {
namespace {

constexpr int kBlockSize = 256;

template <class Work>
__global__ void __launch_bounds__(kBlockSize) Kernel(const Work work) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  if (thread < work.threads) work(thread);
}

}  // namespace

int64_t SumCount(const Call& call) { return PartialSums(call); }

const char* Launch(const Call& call, void* stream) {
  cudaError_t error = cudaSuccess;
  ForEachGrid(call, [&](auto work) {
    if (error != cudaSuccess) return;
    void* arguments[] = {&work};
    void (*kernel)(decltype(work)) = Kernel<decltype(work)>;
    error = cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                             dim3(CeilDivide(work.threads, kBlockSize)), dim3(kBlockSize),
                             arguments, 0, static_cast<cudaStream_t>(stream));
  });
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Only reads attributes, so it creates no context on any card.
std::string WhyUnusable(int ordinal) {
  int driver = 0, major = 0, minor = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "There is no NVIDIA driver.";
  cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
  if (error != cudaSuccess && error != cudaErrorInsufficientDriver)
    return cudaGetErrorString(error);
  return Incompatibility(CUDART_VERSION, {__CUDA_ARCH_LIST__}, driver, major * 100 + minor * 10);
}

}  // namespace tf_gelu::cuda
