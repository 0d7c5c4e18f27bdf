// The loop over arrays. The build names each copy with -DTF_GELU_LOOP=Loop_<instruction set>.
#include "cc/cpu/loops.h"

#include "cc/cpu/convert.h"
#include "cc/cpu/piecewise.h"
#include "cc/math/element.h"

namespace tf_gelu::cpu {
namespace {

constexpr int kPrefetchBytes = 4096;

template <class E>
struct Arrays {
  using Formula = Fastest<typename E::Formula>;
  using V = typename Formula::V;
  static constexpr int kBytes = kTypeBytes[int(E::kType)];
  static constexpr int kOperands = E::kInputs + E::kBias;

  // Computes the whole blocks of V::kCount elements.
  __attribute__((flatten, noinline)) static void Blocks(const Call call) {
    for (int64_t block = 0; block + V::kCount <= call.count; block += V::kCount) {
      V in[kOperands];
      ForEachRegister(block, [&](int index, int64_t i) {
#pragma GCC unroll 3
        for (int k = 0; k < kOperands; ++k) {
          in[k].r[index] = Load<E::kType>(call.in[k] + i * kBytes);
        }
      });
      Prefetch(call, block);
      const auto out = E::template Compute<Formula>(in);
      ForEachRegister(block, [&](int index, int64_t i) {
#pragma GCC unroll 2
        for (int k = 0; k < E::kOutputs; ++k) {
          Store<E::kType>(out.at[k].r[index], call.out[k] + i * kBytes);
        }
        if constexpr (E::kBiasGradient) AddTo(call.sums + i, out.at[0].r[index]);
      });
    }
  }

  // The rest goes through the same code in padded copies, so it gets the same bits.
  static void Rest(const Call& call) {
    const int64_t rest = call.count % V::kCount, done = call.count - rest;
    if (rest == 0) return;
    alignas(64) char copies[kOperands][V::kCount * kBytes] = {};
    double sums[V::kCount] = {};
    Call padded = call;
    padded.count = V::kCount;
    for (int k = 0; k < kOperands; ++k) {
      memcpy(copies[k], call.in[k] + done * kBytes, rest * kBytes);
      padded.in[k] = copies[k];
    }
    for (int k = 0; k < E::kOutputs; ++k) padded.out[k] = copies[k];
    padded.sums = sums;
    Blocks(padded);
    for (int k = 0; k < E::kOutputs; ++k) {
      memcpy(call.out[k] + done * kBytes, copies[k], rest * kBytes);
    }
    if constexpr (E::kBiasGradient) {
      for (int i = 0; i < rest; ++i) call.sums[done + i] += sums[i];
    }
  }

  // The processor cannot see past a block's arithmetic to the loads and stores that come next.
  static void Prefetch(const Call& call, int64_t block) {
#pragma GCC unroll 4
    for (int line = 0; line < V::kCount * kBytes; line += 64) {
      const auto ahead = [&](const char* array) {  // as an integer: it may lie past the end
        return reinterpret_cast<char*>(uintptr_t(array) + block * kBytes + line + kPrefetchBytes);
      };
#pragma GCC unroll 3
      for (int k = 0; k < E::kInputs; ++k) __builtin_prefetch(ahead(call.in[k]));
#pragma GCC unroll 2
      for (int k = 0; k < E::kOutputs; ++k) __builtin_prefetch(ahead(call.out[k]), 1);
    }
  }

  template <class Function>
  static void ForEachRegister(int64_t block, Function f) {
#pragma GCC unroll 8
    for (int index = 0; index < V::kRegisters; ++index) f(index, block + index * V::kPerRegister);
  }

  static void AddTo(double* sums, typename V::R x) {
    using Wide = Register<double, V::kPerRegister * sizeof(double)>;
    const Wide wide = __builtin_convertvector(x, Wide);
    for (size_t offset = 0; offset < sizeof wide; offset += sizeof(Doubles)) {
      char* target = reinterpret_cast<char*>(sums) + offset;
      const Doubles part = Load<Type::kFloat64>(reinterpret_cast<const char*>(&wide) + offset);
      Store<Type::kFloat64>(Load<Type::kFloat64>(target) + part, target);
    }
  }
};

}  // namespace

void TF_GELU_LOOP(const Call& call) {
  WithElement(call, [&](auto element) {
    Arrays<decltype(element)>::Blocks(call);
    Arrays<decltype(element)>::Rest(call);
  });
}

}  // namespace tf_gelu::cpu
