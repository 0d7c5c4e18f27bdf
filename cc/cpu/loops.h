// The entry points of loops.cc, which is compiled once per instruction set.
#pragma once

#include "cc/math/call.h"

namespace tf_gelu::cpu {

// Runs a call on this thread. Here a bias is an array of `count` elements like any other, and its
// gradient is added to `count` sums.
using Loop = void(const Call&);

Loop Loop_sse2, Loop_avx2, Loop_avx512, Loop_neon;

}  // namespace tf_gelu::cpu
