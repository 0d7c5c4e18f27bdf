// A faster value and slope of the exact form for AVX-512, which reads a table of 32 floats in one
// instruction.
//
// With a = |x| = i/2 + t, entry i holds a polynomial in t for log2 Φ(-a), or for the log2 of the
// slope at -a over its factor 1 - a/root. That replaces the division and the long polynomial of
// cc/math/exact.h. The pieces cover the whole tail, so every input takes the same time.
//
// Worst errors in ULPs, from `python -m verify.sweep`:
//                  value                   slope
//   float32        1.65 at -2.7818363      2.49 at -8.232464
#pragma once

#include "cc/cpu/lanes.h"
#include "cc/math/coefficients.h"
#include "cc/math/exact.h"

namespace tf_gelu::cpu {
namespace {

template <class Formula>
struct Fastest : Formula {
  using V = Lanes<typename Formula::Real, 4>;
};

#ifdef __AVX512F__
template <class P>
struct Piecewise : Exact<P> {
  using V = Lanes<float, P::kCompensated ? 2 : 4>;  // the fastest, as measured
  using C = typename P::Pieces;

  static V Value(V x) {
    const V a = ClampedAbs(x, P::Exact::kLimit);
    return ReluPlus(x, Times<C::kValue>(a, a), -kUnscale<float>);
  }

  static V Slope(V x) {
    const V a = ClampedAbs(x, P::Exact::kLimit);
    const V d = Times<C::kSlope>(MulAdd(a, -P::Exact::kInverseRoot, 1), a) * kUnscale<float>;
    return IfNegative(x, d, 1 - d);
  }

 private:
  // factor * 2^table(a), scaled.
  template <const auto& kTable>
  static V Times(V factor, V a) {
    const V index = a + 0x1p22f;  // leaves i in the lowest bits
    const V t = V::Map([](Floats a) { return _mm512_reduce_ps(a, 1 << 4); }, a);
    const auto row = [&](int k) {
      Floats low = _mm512_load_ps(kTable + 32 * k), high = _mm512_load_ps(kTable + 32 * k + 16);
      asm volatile("" : "+v"(low), "+v"(high));  // load the row here, once for all registers
      return V::Map([&](Floats i) { return _mm512_permutex2var_ps(low, __m512i(i), high); }, index);
    };
    const auto round = [](V y) {
      return V::Map([](Floats y) { return _mm512_roundscale_ps(y, 0); }, y);
    };

    constexpr int kDegree = P::kCompensated ? 5 : 4;
    V y = row(kDegree);
#pragma GCC unroll 5
    for (int k = kDegree - 1; k >= 0; --k) y = MulAdd(y, t, row(k));
    V n, r;
    if constexpr (P::kCompensated) {
      // The two large terms have rows of their own, and meet y only once n is taken off.
      const V constant = row(kDegree + 1), linear = row(kDegree + 2);
      n = round(MulAdd(linear, t, constant));
      r = Fma(linear, t, constant - n) + y;
    } else {
      n = round(y);
      r = y - n;
    }
    const V mantissa = MulAdd(factor, r * Polynomial<C::kExpm1>(r), factor);
    return V::Map([](Floats m, Floats n) { return _mm512_scalef_ps(m, n); }, mantissa, n);
  }
};

template <>
struct Fastest<Exact<HalfPrecision>> : Piecewise<HalfPrecision> {};
template <>
struct Fastest<Exact<SinglePrecision>> : Piecewise<SinglePrecision> {};
#endif

}  // namespace
}  // namespace tf_gelu::cpu
