// Runs the device code's own formulas and index arithmetic on the host.
#include <optional>

#include "cc/cpu/flush.h"
#include "cc/cuda/threads.h"
#include "tools/backends.h"

namespace tf_gelu {

void RunCudaOnHost(Call call) {
  std::vector<double> sums(cuda::PartialSums(call), -1e300);
  call.sums = sums.data();
  std::optional<cpu::ScopedFlush> flush;  // nvcc's -ftz leaves float64 alone
  if (call.type != Type::kFloat64) flush.emplace();
  cuda::ForEachGrid(call, [](auto work) {
    if (work.threads <= 0) std::abort();  // as a launch would fail
    for (int64_t thread = work.threads; thread-- > 0;) work(thread);
  });
}

}  // namespace tf_gelu
