// Runs a Call on a GPU. This header needs no CUDA toolkit.
#pragma once

#include <string>

#include "cc/math/call.h"

namespace tf_gelu::cuda {

// How many doubles of device memory call.sums must have room for.
int64_t SumCount(const Call& call);

// Queues the call on a cudaStream_t of the current device, without waiting or allocating.
// Returns null, or the text of a launch error.
const char* Launch(const Call& call, void* stream);

// Why this build cannot run on the given card and the remedy; empty if it can.
std::string WhyUnusable(int ordinal);

}  // namespace tf_gelu::cuda
