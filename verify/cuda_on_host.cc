// cc/cuda/launch.h without a GPU: runs the device code's own formulas and index arithmetic on the
// host, one thread after another.
#include <cstdlib>
#include <optional>

#include "cc/cpu/flush.h"
#include "cc/cuda/launch.h"
#include "cc/cuda/threads.h"

namespace tf_gelu::cuda {

int64_t SumCount(const Call& call) { return PartialSums(call); }

const char* Launch(const Call& call, void*) {
  std::optional<cpu::ScopedFlush> flush;  // nvcc's -ftz leaves float64 alone
  if (call.type != Type::kFloat64) flush.emplace();
  ForEachGrid(call, [](auto work) {
    if (work.threads <= 0) std::abort();  // as a launch would fail
    for (int64_t thread = work.threads; thread-- > 0;) work(thread);
  });
  return nullptr;
}

std::string WhyUnusable(int) { return ""; }

}  // namespace tf_gelu::cuda
