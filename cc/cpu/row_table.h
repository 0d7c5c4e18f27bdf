// Builds the tables that cc/cpu/rows.h reads.
#pragma once

#include "cc/math/call.h"

namespace tf_gelu::cpu {

// A row holds the coefficients of one polynomial, lowest power first.
template <class Real>
constexpr int kRowTerms = sizeof(Real) == 4 ? 4 : 8;

// Every 16-bit byte offset of a row lies within a table, so even the offset of a NaN is safe.
constexpr int kRowTableBytes = 1 << 16;

// The table of a F(-a) for order 0, or of the slope at -a for order 1, times 2^kScaleExponent. Row
// i is a polynomial in a - i / kRowsPerUnit. The first call for a table fills it.
template <class Real>
const char* RowTable(Form form, int order);

}  // namespace tf_gelu::cpu
