// Which method computes each form in each precision, and on how many registers at a time.
#pragma once

#include "cc/cpu/pieces.h"
#include "cc/cpu/rows.h"
#include "cc/cpu/tail.h"
#include "cc/math/exact.h"

namespace tf_gelu::cpu {
namespace {

#ifndef NF
#define NF 4
#endif
#ifndef ND
#define ND 8
#endif
#ifndef NP
#define NP 4
#endif
#ifndef NT
#define NT 2
#endif
template <class Formula, Form kForm, class Real = typename Formula::Real>
struct Method : Rows<Formula, kForm> {
  using V = Lanes<float, NF>;
};

// A table for the whole tail of float64 would not fit the cache.
template <class Formula, Form kForm>
struct Method<Formula, kForm, double> : WithTail<Rows<Formula, kForm>, Formula, Lanes<double, NT>> {
  using V = Lanes<double, ND>;
};

#if defined(__AVX512F__) && !defined(NOPIECES)
template <class Formula>
struct Method<Formula, Form::kExact, float>
    : WithTail<Pieces, Rows<Formula, Form::kExact>, Lanes<float, 1>> {
  using V = Lanes<float, NP>;
};
#endif

}  // namespace
}  // namespace tf_gelu::cpu
