// The exact form, x Φ(x).
//
// With a = |x| and s = a / (map_rate a + 1/2), which maps every a to a short interval:
//   value      max(x, 0) - a Φ(-a)   a Φ(-a) = s/4            exp(-(a² + s V(s)) / 2)
//   slope      D or 1 - D            D       = (1 - a/root)/2 exp(-(a² + s S(s)) / 2)
//   curvature  (2 - a²) φ(a)
// The polynomials V and S stand in the exponent, where their rounding errors do little harm.
//
// Worst errors in ULPs on any instruction set (float64: of samples), from `python -m verify.sweep`:
//                  value                   slope                   curvature
//   float32        2.51 at -0.33701533     3.05 at -4.5420904      2.91 at -7.2025375
//   float64        3.04 at -8.54426674     2.70 at -34.0799124     2.92 at -10.1589866
#pragma once

#include "cc/math/exp.h"

namespace tf_gelu {

template <class P>
struct Exact {
  using Real = typename P::Real;
  using C = typename P::Exact;

  template <class V>
  static TF_GELU_INLINE V Value(V x) {
    const V a = ClampedAbs(x, C::kLimit), s = MapToInterval(a);
    const V tail = Gaussian(s, a, s, Polynomial<C::kValue>(s - C::kCenter));
    return ReluPlus(x, tail, -kUnscale<Real> / 4);
  }

  template <class V>
  static TF_GELU_INLINE V Slope(V x) {
    const V a = ClampedAbs(x, C::kLimit), s = MapToInterval(a);
    const V factor = MulAdd(a, -C::kInverseRoot, 1);
    const V d =
        Gaussian(factor, a, s, Polynomial<C::kSlope>(s - C::kCenter)) * (kUnscale<Real> / 2);
    return Reflect(x, d);
  }

  template <class V>
  static TF_GELU_INLINE V Curvature(V x) {
    const V a = ClampedAbs(x, C::kLimit);
    return Gaussian(Fma(-a, a, 2), a, V(0), V(0)) * (C::kInverseSqrt2Pi * kUnscale<Real>);
  }

  // For the tables of cc/cpu/rows.h: Φ(-a) and its density, from the C library.
  template <class Wide>
  static std::array<Wide, 2> Definition(Wide a) {
    return {std::erfc(a * std::sqrt(Wide{0.5})) / 2,
            std::exp(-a * a / 2) / std::sqrt(2 * std::acos(Wide{-1}))};
  }
  static constexpr int kRowsPerUnit = sizeof(Real) == 4 ? 128 : 64;
  static constexpr Real kRowsEnd = sizeof(Real) == 4 ? C::kLimit : 9;

 private:
  template <class V>
  static TF_GELU_INLINE V MapToInterval(V a) {
    return Divide<P>(a, MulAdd(a, C::kMapRate, Real{0.5}));
  }

  // factor * exp(-(a² + s * correction) / 2), scaled.
  template <class V>
  static TF_GELU_INLINE V Gaussian(V factor, V a, V s, V correction) {
    const auto e = Exp<P, C>(a, a, s, correction);
    return MulAdd(factor, e.expm1, factor) * e.power;
  }
};

}  // namespace tf_gelu
