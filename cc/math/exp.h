// The exponential that all the formulas in this folder use.
//
// P is a precision from coefficients.h, C the constants of a form in it, and V a number or a
// vector.
#pragma once

#include "cc/math/scalar.h"

namespace tf_gelu {

// Powers of two are scaled by 2^kScaleExponent, and the last operation of a formula multiplies
// by kUnscale. So no intermediate is subnormal, and the far tail rounds to zero without a branch.
template <class Real>
constexpr int kScaleExponent = sizeof(Real) == 4 ? 64 : 256;
template <class Real>
constexpr Real kUnscale = sizeof(Real) == 4 ? 0x1p-64 : 0x1p-256;

// Horner's rule on every kStride-th coefficient. Each is a constant expression, as device code
// needs.
template <const auto& kCoefficients, size_t kFirst = 0, size_t kStride = 1, class V>
TF_GELU_INLINE V Polynomial(V x) {
  constexpr auto c = kCoefficients[kFirst];
  constexpr size_t kSize = sizeof kCoefficients / sizeof c;
  if constexpr (kFirst + kStride >= kSize) {
    return c;
  } else if constexpr (kSize > 7 && kFirst == 2 && kStride == 1) {
    // The higher terms are split into even and odd powers, which the processor runs in parallel.
    return MulAdd(Polynomial<kCoefficients, 3, 2>(x * x), x,
                  Polynomial<kCoefficients, 2, 2>(x * x));
  } else {
    return MulAdd(Polynomial<kCoefficients, kFirst + kStride, kStride>(x), x, c);
  }
}

template <class P, class V>
TF_GELU_INLINE V Divide(V a, V b) {
  if constexpr (P::kCompensated) {
    return Quotient(a, b);
  } else {
    return ApproximateQuotient(a, b);
  }
}

// Callers fold the 1 of 1 + expm1 into a later operation, which saves a rounding.
template <class V>
struct Exponential {
  V power;  // 2^(kScaleExponent - n)
  V expm1;  // exp(rate * r) - 1
};

// Range reduction: splits y = u * v + s * t into n * step + r, where one step doubles or halves
// exp(rate * y). Rounding y first would cost the tail up to 100 ULP, so neither product is rounded.
template <class P, class C, class V>
TF_GELU_INLINE Exponential<V> Exp(V u, V v, V s, V t) {
  using Real = typename P::Real;
  constexpr int kBias = sizeof(Real) == 4 ? 127 : 1023;
  constexpr Real kRounder =
      Real(Bits<Real>{1} << kFractionBits<Real>) + (kBias + kScaleExponent<Real>);
  constexpr Real kStep = C::kStep[0];

  const V product = u * v;
  const V y = MulAdd(s, t, product);
  const V rounded = MulAdd(y, -C::kInverseStep, kRounder);
  const V minus_n = rounded - kRounder;
  V r = MulAdd(minus_n, kStep, y);
  if constexpr (P::kCompensated) {
    constexpr Real kStepLow = C::kStep[1];
    r = MulAdd(s, t, MulAdd(minus_n, kStep, product)) +
        MulAdd(minus_n, kStepLow, Fma(u, v, -product));
  }
  return {LowBitsAsExponent(rounded), r * Polynomial<C::kExpm1>(r)};
}

}  // namespace tf_gelu
