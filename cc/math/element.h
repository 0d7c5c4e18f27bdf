// What each op computes per element, and the way from a Call to that code.
#pragma once

#include <iterator>
#include <tuple>
#include <utility>

#include "cc/math/call.h"
#include "cc/math/coefficients.h"
#include "cc/math/exact.h"
#include "cc/math/logistic.h"

namespace tf_gelu {

// In the order of Form and Type.
template <class P>
using Forms = std::tuple<Exact<P>, Tanh<P>, Quick<P>>;
using Precisions = std::tuple<Short, Short, Single, Double>;

template <Op kOp, Form kForm, Type kElementType>
struct Element {
  using Precision = std::tuple_element_t<size_t(kElementType), Precisions>;
  using Formula = std::tuple_element_t<size_t(kForm), Forms<Precision>>;
  using Real = typename Precision::Real;

  static constexpr Type kType = kElementType;
  static constexpr int kInputs = kSignatures[int(kOp)].inputs;
  static constexpr int kOutputs = kSignatures[int(kOp)].outputs;
  static constexpr bool kBias = kSignatures[int(kOp)].bias;
  static constexpr bool kBiasGradient = kSignatures[int(kOp)].bias_gradient;

  // Operands and results come in the order of the op's schema.
  template <class F = Formula, class V>
  static TF_GELU_INLINE void Compute(const V* in, V* out) {
    if constexpr (kOp == Op::kGelu) {
      out[0] = F::Value(in[0]);
    } else if constexpr (kOp == Op::kGeluGrad) {
      out[0] = in[0] * F::Slope(in[1]);
    } else if constexpr (kOp == Op::kGeluGradGrad) {
      out[0] = in[0] * F::Slope(in[2]);
      out[1] = in[0] * (in[1] * F::Curvature(in[2]));
    } else if constexpr (kOp == Op::kGeglu) {
      out[0] = F::Value(in[0]) * in[1];
    } else if constexpr (kOp == Op::kGegluGrad) {
      out[0] = in[0] * (in[2] * F::Slope(in[1]));
      out[1] = in[0] * F::Value(in[1]);
    } else if constexpr (kOp == Op::kBiasGelu) {
      out[0] = F::Value(in[0] + in[1]);
    } else {
      out[0] = in[0] * F::Slope(in[1] + in[2]);
    }
  }
};

// Calls visit with `value` as a compile-time constant.
template <class Enum, class Visitor, size_t... kIndex>
void Switch(Enum value, std::index_sequence<kIndex...>, Visitor visit) {
  ((value == Enum(kIndex) ? visit(std::integral_constant<Enum, Enum(kIndex)>{}) : void()), ...);
}

// Calls visit with the Element that `call` asks for.
template <class Visitor>
void WithElement(const Call& call, Visitor visit) {
  Switch(call.op, std::make_index_sequence<std::size(kSignatures)>{}, [&](auto op) {
    Switch(call.form, std::make_index_sequence<std::size(kFormNames)>{}, [&](auto form) {
      Switch(call.type, std::make_index_sequence<std::size(kTypeBytes)>{}, [&](auto type) {
        visit(Element<decltype(op)::value, decltype(form)::value, decltype(type)::value>{});
      });
    });
  });
}

}  // namespace tf_gelu
