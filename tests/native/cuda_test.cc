// The host side of the CUDA code: counts beyond 32 bits, and which builds suit which drivers.
#undef NDEBUG
#include <sys/mman.h>

#include <cassert>
#include <cstdio>

#include "cc/cuda/compatibility.h"
#include "cc/cuda/threads.h"

using namespace tf_gelu;

// Runs only the first and last threads of each grid, so that little memory is ever touched.
void CheckHugeArray(int64_t count, int offset) {
  void* memory = mmap(nullptr, 2 * (count + offset), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  assert(memory != MAP_FAILED);
  __half* x = static_cast<__half*>(memory) + offset;
  const int64_t places[] = {0, count - 9, count - 2, count - 1};
  for (int64_t i : places) x[i] = __half(1.0f);
  char* bytes = reinterpret_cast<char*>(x);
  cuda::ForEachGrid({OpNamed("Gelu"), Form::kExact, Type::kFloat16, count, 0, {bytes}, {bytes}},
                    [](auto work) {
                      assert(work.threads > 0 && work.threads / 256 < INT32_MAX);
                      for (int64_t i = 0; i < work.threads;
                           i = i == 15 ? std::max(i + 1, work.threads - 16) : i + 1)
                        work(i);
                    });
  for (int64_t i : places) assert(float(x[i]) == float(__half(0.8413447461f)));
}

// The toolkit and driver are CUDA versions, and the rest are architectures, as in compatibility.h.
void CheckCompatibility() {
  using cuda::Incompatibility;
  const auto has = [](const std::string& message, const char* text) {
    return message.find(text) != std::string::npos;
  };
  const std::vector<int> desktop = {600, 700, 750, 800, 900};

  // Machine code runs on an older driver of the same major version, but PTX does not.
  assert(Incompatibility(12040, desktop, 12000, 860).empty());
  assert(Incompatibility(12040, desktop, 13000, 1200).empty());
  assert(has(Incompatibility(12090, desktop, 12080, 1200), "Update the driver"));
  assert(has(Incompatibility(13000, desktop, 12080, 900),
             "built with CUDA 13.0, but the NVIDIA driver serves only CUDA 12.8"));
  assert(has(Incompatibility(13000, desktop, 12080, 0), "Update the driver"));
  assert(has(Incompatibility(13000, {750, 900}, 13000, 700), "TF_GELU_CUDA_ARCHS=70"));

  // A Jetson runs its own machine code or PTX, and no desktop card runs a Jetson's machine code.
  assert(has(Incompatibility(12040, desktop, 12040, 620), "TF_GELU_CUDA_ARCHS=62"));
  assert(has(Incompatibility(12040, desktop, 12040, 720), "TF_GELU_CUDA_ARCHS=72"));
  assert(has(Incompatibility(12040, desktop, 12040, 870), "TF_GELU_CUDA_ARCHS=87"));
  assert(has(Incompatibility(12080, {1000, 1200}, 12080, 1010), "TF_GELU_CUDA_ARCHS=101"));
  assert(has(Incompatibility(12040, {870, 900}, 12040, 890), "TF_GELU_CUDA_ARCHS=89"));
  assert(Incompatibility(12040, {870, 900}, 12000, 870).empty());
  assert(Incompatibility(12040, {800}, 12040, 870).empty());
}

int main() {
  for (int offset : {0, 1}) {
    CheckHugeArray((int64_t{1} << 31) + 1, offset);
    CheckHugeArray((int64_t{1} << 33) + 5, offset);
  }
  CheckCompatibility();
  puts("passed");
}
