// The value and slope of the exact form on AVX-512, from polynomials that fit into registers.
//
// This is the method of cc/cpu/rows.h with 32 rows of degree 7. One permutation then picks a
// coefficient for 16 elements, and nothing is loaded per element. It reaches down to -kEnd.
#pragma once

#include "cc/cpu/lanes.h"
#include "cc/math/coefficients.h"
#include "cc/math/exp.h"

#ifdef __AVX512F__
namespace tf_gelu::cpu {
namespace {

struct Pieces {
  using C = SinglePrecision::Pieces;
  static constexpr float kEnd = C::kEnd;

  template <class V>
  static V Value(V x) {
    // A NaN is lost in `a`, and kept in max(0, x).
    constexpr int kLesserMagnitude = 0b1010;
    const V a =
        V::Map([](Floats x) { return _mm512_range_ps(x, kEnd - Floats{}, kLesserMagnitude); }, x);
    return ReluPlus(x, Evaluate<C::kValue>(a), -kUnscale<float>);
  }

  template <class V>
  static V Slope(V x) {
    const V d = Evaluate<C::kSlope>(ClampedAbs(x, kEnd));
    return IfNegative(x, d, 1 - d);
  }

 private:
  // With a = i/4 + t, evaluates polynomial i at t. The table holds 32 numbers for each power of t.
  template <const auto& kTable, class V>
  static V Evaluate(V a) {
    const V index = a + 0x1p21f;  // leaves i in the lowest bits
    const V t = V::Map([](Floats a) { return _mm512_reduce_ps(a, 2 << 4); }, a);
    const auto coefficient = [&](int power) {
      const Floats low = _mm512_load_ps(kTable + 32 * power);
      const Floats high = _mm512_load_ps(kTable + 32 * power + 16);
      return V::Map([&](Floats i) { return _mm512_permutex2var_ps(low, __m512i(i), high); }, index);
    };
    constexpr int kDegree = std::size(kTable) / 32 - 1;
    V sum = coefficient(kDegree);
#pragma GCC unroll 8
    for (int power = kDegree - 1; power >= 0; --power) sum = MulAdd(sum, t, coefficient(power));
    return sum;
  }
};

}  // namespace
}  // namespace tf_gelu::cpu
#endif
