// Moves vectors between memory and the type that formulas compute in.
#pragma once

#include "cc/cpu/lanes.h"
#include "cc/math/call.h"

namespace tf_gelu::cpu {
namespace {

using Words = Register<uint32_t>;
using Halves = Register<uint16_t, kRegisterBytes / 2>;

#if defined(__AVX512F__)
inline Words Extend(Halves h) { return Words(_mm512_cvtepu16_epi32(__m256i(h))); }
inline Halves Truncate(Words w) { return Halves(_mm512_cvtepi32_epi16(__m512i(w))); }
inline Floats FromFloat16(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
inline Halves ToFloat16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
inline Words Extend(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
inline Halves Truncate(Words w) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(w)),
                                 _mm256_extracti128_si256(__m256i(w), 1)));
}
inline Floats FromFloat16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves ToFloat16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
inline Words Extend(Halves h) { return __builtin_convertvector(h, Words); }
inline Halves Truncate(Words w) { return __builtin_convertvector(w, Halves); }
#if defined(__aarch64__)
inline Floats FromFloat16(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
inline Halves ToFloat16(Floats x) { return Halves(vcvt_f16_f32(x)); }
#else
// Floats next to 0.5 are 2^-24 apart, like float16 subnormals: adding 0.5 converts and rounds them.
constexpr uint32_t kOneHalf = 0x3f000000, kRebias = (127 - 15) << 23;

inline Floats FromFloat16(Halves h) {
  const Words size = Extend(h) & 0x7fff, normal = (size << 13) + kRebias;
  const Words subnormal = Words(Floats(size | kOneHalf) - 0.5f);
  const Words bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
  return Floats(bits | (Extend(h) & 0x8000) << 16);
}

inline Halves ToFloat16(Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  const Floats a = Floats(size);
  const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = Words(a + 0.5f) - kOneHalf,
              not_finite = a == a ? 0x7c00u - Words{} : 0x7e00u;
  const Words bits = a < 0x1p-14f ? subnormal : a < 0x1p16f ? normal : not_finite;
  return Truncate(bits | (Words(x) >> 16 & 0x8000));
}
#endif
#endif

template <Type kType>
auto Load(const char* source) {
  std::conditional_t<kType == Type::kFloat64, Doubles,
                     std::conditional_t<kType == Type::kFloat32, Floats, Halves>>
      stored;
  memcpy(&stored, source, sizeof stored);
  if constexpr (kType == Type::kFloat16) {
    return FromFloat16(stored);
  } else if constexpr (kType == Type::kBfloat16) {
    return Floats(Extend(stored) << 16);
  } else {
    return stored;
  }
}

// Leaves x, rounded to the nearest bfloat16 with ties to even, in the upper half of each word. A
// NaN that bfloat16 operands gave has no low bits set, so rounding leaves it a NaN.
inline Words RoundToBfloat16(Floats x) { return Words(x) + 0x7fff + (Words(x) >> 16 & 1); }

// Rounds to the nearest, ties to even.
template <Type kType, class R>
void Store(R x, char* target) {
  const auto write = [target](auto stored) { memcpy(target, &stored, sizeof stored); };
  if constexpr (kType == Type::kFloat16) {
    write(ToFloat16(x));
  } else if constexpr (kType == Type::kBfloat16) {
    write(Truncate(RoundToBfloat16(x) >> 16));
  } else {
    write(x);
  }
}

// If kAnyOrder, the even bfloat16 elements go to one register and the odd ones to the next, which
// takes no shuffle. StoreBlock puts them back.
template <Type kType, bool kAnyOrder, class V>
V LoadBlock(const char* source) {
  constexpr int kStride = V::kPerRegister * kTypeBytes[int(kType)];
  V x;
#pragma GCC unroll 4
  for (int k = 0; k < V::kRegisters; ++k) {
    if constexpr (kType == Type::kBfloat16 && kAnyOrder) {
      const Words pairs = Words(Load<Type::kFloat32>(source + k / 2 * 2 * kStride));
      x.r[k] = Floats(k % 2 ? pairs & 0xffff0000 : pairs << 16);
    } else {
      x.r[k] = Load<kType>(source + k * kStride);
    }
  }
  return x;
}

template <Type kType, bool kAnyOrder, class V>
void StoreBlock(V x, char* target) {
  constexpr int kStride = V::kPerRegister * kTypeBytes[int(kType)];
#pragma GCC unroll 4
  for (int k = 0; k < V::kRegisters; ++k) {
    if constexpr (kType != Type::kBfloat16 || !kAnyOrder) {
      Store<kType>(x.r[k], target + k * kStride);
    } else if (k % 2 == 0) {
      const Words pairs =
          RoundToBfloat16(x.r[k]) >> 16 | (RoundToBfloat16(x.r[k + 1]) & 0xffff0000);
      Store<Type::kFloat32>(Floats(pairs), target + k * kStride);
    }
  }
}

// The elements of a register, in float64.
inline std::array<Doubles, 1> Widen(Doubles x) { return {x}; }
inline std::array<Doubles, 2> Widen(Floats x) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(x)),
          _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#else
  return {Doubles{x[0], x[1]}, Doubles{x[2], x[3]}};
#endif
}

}  // namespace
}  // namespace tf_gelu::cpu
