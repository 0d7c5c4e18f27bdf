// Runs a Call on the CPU.
#pragma once

#include <functional>
#include <vector>

#include "cc/cpu/loops.h"

namespace tf_gelu::cpu {

struct InstructionSet {
  const char* name;
  Loop* loop;
};

// Those that this processor has, fastest first.
std::vector<InstructionSet> InstructionSets();

// Calls task(i) for every i below the first argument, on any threads, and waits for them.
using ParallelFor = std::function<void(int64_t, const std::function<void(int64_t)>& task)>;

// How many doubles call.sums must have room for.
int64_t SumCount(const Call& call);

// The result does not depend on how parallel_for shares out the tasks. Small calls do not use it.
void Run(const Call& call, Loop* loop, const ParallelFor& parallel_for);

}  // namespace tf_gelu::cpu
