// Gelu on 16-bit types by table look-up, which makes every result correctly rounded.
#pragma once

#include "cc/cpu/loops.h"

namespace tf_gelu::cpu {

// A Loop for Gelu on float16 or bfloat16. The first call for a form and type fills its table.
Loop LookUp;

// Writes x as one element of the given type, rounded once.
void StoreRounded(double x, Type type, char* target);

}  // namespace tf_gelu::cpu
