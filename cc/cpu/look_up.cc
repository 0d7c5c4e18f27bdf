#include "cc/cpu/look_up.h"

#include <array>
#include <iterator>
#include <mutex>

#include "cc/cpu/convert.h"
#include "cc/cpu/run.h"

namespace tf_gelu::cpu {
namespace {

constexpr int kEntries = 1 << 16;

void Fill(Form form, Type type, uint16_t* table) {
  Loop* const loop = InstructionSets().back().loop;
  std::array<double, 256> values;
  char* const bytes = reinterpret_cast<char*>(values.data());
  for (int first = 0; first < kEntries; first += values.size()) {
    for (size_t i = 0; i < values.size(); ++i) {
      const Halves input = {uint16_t(first + i)};
      const char* source = reinterpret_cast<const char*>(&input);
      values[i] =
          (type == Type::kFloat16 ? Load<Type::kFloat16> : Load<Type::kBfloat16>)(source)[0];
    }
    loop({OpNamed("Gelu"), form, Type::kFloat64, values.size(), 0, {bytes}, {bytes}});
    for (double y : values) StoreRounded(y, type, reinterpret_cast<char*>(table++));
  }
}

const uint16_t* Table(Form form, Type type) {
  static struct {
    std::once_flag filled;
    uint16_t entries[kEntries];
  } tables[std::size(kFormNames)][2];
  auto& table = tables[int(form)][type == Type::kBfloat16];
  std::call_once(table.filled, Fill, form, type, table.entries);
  return table.entries;
}

}  // namespace

void LookUp(const Call& call) {
  const uint16_t* table = Table(call.form, call.type);
  const uint16_t* x = reinterpret_cast<const uint16_t*>(call.in[0]);
  uint16_t* y = reinterpret_cast<uint16_t*>(call.out[0]);
  const int64_t count = call.count;
  int64_t i = 0;
  // Plain loads, four at a time, beat the gather instructions.
  for (uint64_t four; i + 4 <= count; i += 4) {
    memcpy(&four, x + i, sizeof four);
    Register<uint16_t, sizeof four> results = {};
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) results[k] = table[uint16_t(four >> 16 * k)];
    memcpy(y + i, &results, sizeof four);
  }
  for (; i < count; ++i) y[i] = table[x[i]];
}

void StoreRounded(double x, Type type, char* target) {
  char stored[sizeof(Floats)];
  if (type == Type::kFloat64) {
    Store<Type::kFloat64>(Doubles{x}, stored);
  } else if (type == Type::kFloat32) {
    Store<Type::kFloat32>(Floats{float(x)}, stored);
  } else {
    // Rounding to float32 and then to 16 bits could err twice. Round-to-odd in the first step
    // cannot.
    Words odd = Words(Floats{float(x)});
    if (std::isfinite(x) && float(x) != x)
      odd = (odd - (std::abs(float(x)) > std::abs(x) ? 1 : 0)) | 1;
    (type == Type::kFloat16 ? Store<Type::kFloat16, Floats>
                            : Store<Type::kBfloat16, Floats>)(Floats(odd), stored);
  }
  memcpy(target, stored, kTypeBytes[int(type)]);
}

}  // namespace tf_gelu::cpu
