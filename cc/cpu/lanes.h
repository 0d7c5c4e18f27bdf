// The primitives of cc/math/scalar.h for vectors, as wide as the compiler's flags allow.
//
// Everything here has internal linkage: this header is compiled once per instruction set, and the
// linker must never hand the AVX-512 copy of a function to another one.
#pragma once

#include "cc/math/scalar.h"

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands in its own intrinsics (bug 105593).
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "tf_gelu supports x86-64 and aarch64"
#endif

namespace tf_gelu::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#define TF_GELU_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#define TF_GELU_X86(name) _mm256_##name
#elif defined(__x86_64__)
constexpr int kRegisterBytes = 16;
#define TF_GELU_X86(name) _mm_##name
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kRegisterBytes>
using Register = typename VectorOf<T, kBytes>::type;
using Floats = Register<float>;
using Doubles = Register<double>;

// Min and Max return b if it is NaN.
#ifdef __x86_64__
inline Floats Min(Floats a, Floats b) { return TF_GELU_X86(min_ps)(a, b); }
inline Doubles Min(Doubles a, Doubles b) { return TF_GELU_X86(min_pd)(a, b); }
inline Floats Max(Floats a, Floats b) { return TF_GELU_X86(max_ps)(a, b); }
inline Doubles Max(Doubles a, Doubles b) { return TF_GELU_X86(max_pd)(a, b); }
#else
template <class R>
R Min(R a, R b) {
  return a < b ? a : b;
}
template <class R>
R Max(R a, R b) {
  return a > b ? a : b;
}
#endif

#if defined(__FMA__)
constexpr bool kHasFma = true;
inline Floats FusedMultiplyAdd(Floats a, Floats b, Floats c) {
  return TF_GELU_X86(fmadd_ps)(a, b, c);
}
inline Doubles FusedMultiplyAdd(Doubles a, Doubles b, Doubles c) {
  return TF_GELU_X86(fmadd_pd)(a, b, c);
}
#elif defined(__aarch64__)
constexpr bool kHasFma = true;
inline Floats FusedMultiplyAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles FusedMultiplyAdd(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
constexpr bool kHasFma = false;
// Dekker's product and Knuth's sum recover what the two roundings lose.
template <class R>
R FusedMultiplyAdd(R a, R b, R c) {
  constexpr int kSplitter = (1 << (sizeof a[0] == 4 ? 12 : 27)) + 1;
  const R a_high = a * kSplitter - (a * kSplitter - a), a_low = a - a_high;
  const R b_high = b * kSplitter - (b * kSplitter - b), b_low = b - b_high;
  const R product = a * b, sum = product + c, c_part = sum - product;
  const R product_error =
      a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
  const R sum_error = (product - (sum - c_part)) + (c - c_part);
  return sum + (sum_error + product_error);
}
#endif

// Several vector registers that act as one wide vector. A formula is one long chain of dependent
// operations, and running several chains side by side hides the latency of each.
template <class Real, int kRegisterCount>
struct Lanes {
  using R = Register<Real>;
  using Words = Register<Bits<Real>>;
  static constexpr int kRegisters = kRegisterCount;
  static constexpr int kPerRegister = sizeof(R) / sizeof(Real);
  static constexpr int kCount = kRegisters * kPerRegister;

  R r[kRegisters];

  Lanes() = default;
  Lanes(Real x) : Lanes(x - R{}) {}
  Lanes(R x) : Lanes(Map([x] { return x; })) {}

  template <class Function, class... Arguments>
  static TF_GELU_INLINE Lanes Map(Function f, const Arguments&... x) {
    Lanes y;
#pragma GCC unroll 16
    for (int i = 0; i < kRegisters; ++i) y.r[i] = f(x.r[i]...);
    return y;
  }

  // clang-format off
  friend Lanes operator-(Lanes a) { return Map([](R a) { return -a; }, a); }
  friend Lanes operator+(Lanes a, Lanes b) { return Map([](R a, R b) { return a + b; }, a, b); }
  friend Lanes operator-(Lanes a, Lanes b) { return Map([](R a, R b) { return a - b; }, a, b); }
  friend Lanes operator*(Lanes a, Lanes b) { return Map([](R a, R b) { return a * b; }, a, b); }
  friend Lanes Quotient(Lanes a, Lanes b) { return Map([](R a, R b) { return a / b; }, a, b); }
  // clang-format on

  friend Lanes ApproximateQuotient(Lanes a, Lanes b) { return Quotient(a, b); }

  friend Lanes Fma(Lanes a, Lanes b, Lanes c) {
    return Map([](R a, R b, R c) { return FusedMultiplyAdd(a, b, c); }, a, b, c);
  }

  friend Lanes MulAdd(Lanes a, Lanes b, Lanes c) { return kHasFma ? Fma(a, b, c) : a * b + c; }

  friend Lanes ClampedAbs(Lanes x, Real limit) {
    return Map([limit](R x) { return Min(limit - R{}, R(Words(x) & ~Words(-R{}))); }, x);
  }

  friend Lanes ReluPlus(Lanes x, Lanes a, Lanes b) {
    // Without FMA a subnormal product, -x/2, is flushed to zero, and the sum would come out as x.
    constexpr Real kTiny = 2 * std::numeric_limits<Real>::min();
    return MulAdd(a, b, Map([](R x) { return kHasFma ? Max(R{}, x) : x < kTiny ? R{} : x; }, x));
  }

  friend Lanes IfNegative(Lanes x, Lanes then, Lanes otherwise) {
    // Testing the sign bit is free from AVX2 on. SSE2 cannot compare 64-bit integers.
    using Signed = std::conditional_t<kHasFma, Register<std::make_signed_t<Bits<Real>>>, R>;
    return Map([](R x, R a, R b) { return Signed(x) < 0 ? a : b; }, x, then, otherwise);
  }

  friend Lanes LowBitsAsExponent(Lanes x) {
    return Map([](R x) { return R(Words(x) << kFractionBits<Real>); }, x);
  }
};

}  // namespace
}  // namespace tf_gelu::cpu
