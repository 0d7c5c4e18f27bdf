// What a kernel is asked to do, in terms that know nothing of tensors, threads or devices.
#pragma once

#include <cstdint>

namespace tf_gelu {

enum class Op { kGelu, kGeluGrad, kGeluGradGrad, kGeglu, kGegluGrad, kBiasGelu, kBiasGeluGrad };
enum class Form { kExact, kTanh, kQuick };
enum class Type { kFloat16, kBfloat16, kFloat32, kFloat64 };

struct Signature {
  const char* name;
  int inputs;   // arrays of `count` elements; a bias comes after them
  int outputs;  // likewise; a bias gradient comes after them
  bool bias = false;
  bool bias_gradient = false;
};

// In the order of the enums.
inline constexpr Signature kSignatures[] = {
    {"Gelu", 1, 1},
    {"GeluGrad", 2, 1},
    {"GeluGradGrad", 3, 2},
    {"Geglu", 2, 1},
    {"GegluGrad", 3, 2},
    {"BiasGelu", 1, 1, true},
    {"BiasGeluGrad", 2, 1, true, true},
};
inline constexpr const char* kFormNames[] = {"none", "tanh", "quick"};
inline constexpr int kTypeBytes[] = {2, 2, 4, 8};

inline constexpr int kMaxInputs = 3;
inline constexpr int kMaxOutputs = 2;

// An output may be the same array as an input. Pointers need only the alignment of an element.
struct Call {
  Op op;
  Form form;
  Type type;
  int64_t count;
  int64_t columns;  // the length of the bias, which divides count
  const char* in[kMaxInputs];
  char* out[kMaxOutputs];
  double* sums = nullptr;  // room for the partial sums of a bias gradient; the device says how much

  const Signature& signature() const { return kSignatures[static_cast<int>(op)]; }
  int element_bytes() const { return kTypeBytes[static_cast<int>(type)]; }

  // The same call on `size` elements from `begin`. A bias and its gradient stay where they are.
  Call Slice(int64_t begin, int64_t size) const {
    Call slice = *this;
    slice.count = size;
    for (int k = 0; k < signature().inputs; ++k) slice.in[k] += begin * element_bytes();
    for (int k = 0; k < signature().outputs; ++k) slice.out[k] += begin * element_bytes();
    return slice;
  }
};

constexpr int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace tf_gelu
