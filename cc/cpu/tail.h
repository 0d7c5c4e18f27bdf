// Joins a fast method that ends at some x < 0 with a slower one for the rare elements beyond.
//
// The method is chosen per element, so that an element's bits do not depend on its neighbours.
#pragma once

#include "cc/cpu/lanes.h"

namespace tf_gelu::cpu {
namespace {

// Enqueue writes the elements of x that lie below `end` to `queue`, and returns how much room they
// take. Dequeue puts what stands there in the same places of y. Without AVX-512's compress and
// expand instructions, the other elements of the register come along.
#ifdef __AVX512F__
inline __mmask16 Below(Floats x, float end) { return _mm512_cmplt_ps_mask(x, end - Floats{}); }
inline __mmask8 Below(Doubles x, double end) { return _mm512_cmplt_pd_mask(x, end - Doubles{}); }

template <class R, class Real>
int Room(R x, Real end) {
  return __builtin_popcount(Below(x, end));
}
inline Floats Compress(Floats x, float end) { return _mm512_maskz_compress_ps(Below(x, end), x); }
inline Doubles Compress(Doubles x, double end) {
  return _mm512_maskz_compress_pd(Below(x, end), x);
}
inline Floats Expand(Floats x, float end, Floats tail, Floats y) {
  return _mm512_mask_expand_ps(y, Below(x, end), tail);
}
inline Doubles Expand(Doubles x, double end, Doubles tail, Doubles y) {
  return _mm512_mask_expand_pd(y, Below(x, end), tail);
}
#else
inline int Room(Doubles x, double end) {
#ifdef __x86_64__
  const bool any = TF_GELU_X86(movemask_pd)(Doubles(x < end));
#else
  const bool any = vmaxvq_u32(uint32x4_t(x < end));
#endif
  return any * sizeof x / sizeof end;
}
inline Doubles Compress(Doubles x, double) { return x; }
inline Doubles Expand(Doubles x, double end, Doubles tail, Doubles y) { return x < end ? tail : y; }
#endif

// Core serves x >= -Core::kEnd. Tail serves the rest, on vectors of the type TailVector.
template <class Core, class Tail, class TailVector>
struct WithTail : Tail {
  using Real = typename Tail::Real;

  template <class V>
  static V Value(V x) {
    return Join(x, Core::Value(x), [](TailVector far) { return Tail::Value(far); });
  }

  template <class V>
  static V Slope(V x) {
    return Join(x, Core::Slope(x), [](TailVector far) { return Tail::Slope(far); });
  }

 private:
  static constexpr Real kEnd = -Core::kEnd;

  template <class V, class Function>
  static V Join(V x, V y, Function tail) {
    using R = typename V::R;
    R lowest = {};
#pragma GCC unroll 16
    for (R part : x.r) lowest = Min(part, lowest);  // which passes over NaN
    if (__builtin_expect(Room(lowest, kEnd) == 0, true)) return y;

    alignas(64) Real queue[V::kCount + TailVector::kCount];
    int size = 0, start[V::kRegisters];
#pragma GCC unroll 16
    for (int k = 0; k < V::kRegisters; ++k) {
      const R part = Compress(x.r[k], kEnd);
      memcpy(queue + (start[k] = size), &part, sizeof part);
      size += Room(x.r[k], kEnd);
    }
    Apply(tail, queue, size);
#pragma GCC unroll 16
    for (int k = 0; k < V::kRegisters; ++k) {
      R part;
      memcpy(&part, queue + start[k], sizeof part);
      y.r[k] = Expand(x.r[k], kEnd, part, y.r[k]);
    }
    return y;
  }

  template <class Function>
  static void Apply(Function tail, Real* queue, int size) {
    memset(queue + size, 0, sizeof(TailVector));
    for (Real* next = queue; next < queue + size; next += TailVector::kCount) {
      TailVector far;
      memcpy(static_cast<void*>(&far), next, sizeof far);
      far = tail(far);
      memcpy(next, &far, sizeof far);
    }
  }
};

}  // namespace
}  // namespace tf_gelu::cpu
