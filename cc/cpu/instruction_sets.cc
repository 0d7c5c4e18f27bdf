// Asks the processor which copies of the loop it can run.
#include "cc/cpu/run.h"

namespace tf_gelu::cpu {

std::vector<InstructionSet> InstructionSets() {
#ifdef __x86_64__
  std::vector<InstructionSet> sets;
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", Loop_avx512});
    }
    sets.push_back({"avx2", Loop_avx2});
  }
  sets.push_back({"sse2", Loop_sse2});
  return sets;
#else
  return {{"neon", Loop_neon}};
#endif
}

}  // namespace tf_gelu::cpu
