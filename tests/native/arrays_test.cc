// Runs every op, type and backend over all lengths and alignments, in place too, in arrays with no
// byte to spare. Meant for AddressSanitizer and UBSan.
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <memory>
#include <random>

#include "cc/cpu/look_up.h"
#include "verify/backends.h"
#include "verify/reference.h"

namespace tf_gelu {
namespace {

// An array that starts `offset` elements into a cache line.
class Array {
 public:
  Array(Type type, int64_t count, int offset) : type_(type), bytes_(kTypeBytes[int(type)]) {
    const size_t gap = offset * bytes_, size = gap + count * bytes_;
    start_ = static_cast<char*>(operator new(size, std::align_val_t{64}));
    memset(start_, 0xff, size);  // NaN
    data = start_ + gap;
    ASAN_POISON_MEMORY_REGION(start_, gap);
  }
  ~Array() { operator delete(start_, std::align_val_t{64}); }

  double Get(int64_t i) const { return reference::Decode(type_, data + i * bytes_); }
  void Set(int64_t i, double x) { cpu::StoreRounded(x, type_, data + i * bytes_); }

  char* data;

 private:
  Type type_;
  int bytes_;
  char* start_;
};

std::array<double, 2> Expected(Op which, Form form, const double* in) {
  const auto f = [&](int order, double x) {
    return reference::Derivatives(form, std::abs(x))[x >= 0][order].value;
  };
  const std::string_view op = kSignatures[int(which)].name;
  if (op == "Gelu") return {f(0, in[0])};
  if (op == "GeluGrad") return {in[0] * f(1, in[1])};
  if (op == "GeluGradGrad") return {in[0] * f(1, in[2]), in[0] * in[1] * f(2, in[2])};
  if (op == "Geglu") return {f(0, in[0]) * in[1]};
  if (op == "GegluGrad") return {in[0] * in[2] * f(1, in[1]), in[0] * f(0, in[1])};
  if (op == "BiasGelu") return {f(0, in[0] + in[1])};
  if (op == "BiasGeluGrad") return {in[0] * f(1, in[1] + in[2])};
  printf("FAILED: no expected value for %s\n", op.data());
  std::abort();
}

// Array k starts at offsets[k]. The sweep judges accuracy; this finds values in the wrong place.
bool Check(const Backend& backend, Call call, std::array<int, 5> offsets, bool in_place) {
  static std::minstd_rand random;
  const Signature& op = call.signature();
  const int operands = op.inputs + op.bias;
  const int x_index = op.inputs - 1 - (std::string_view(op.name).substr(0, 5) == "Geglu");
  std::vector<std::unique_ptr<Array>> in, out;
  for (int k = 0; k < operands; ++k) {
    const int64_t count = k < op.inputs ? call.count : call.columns;
    in.push_back(std::make_unique<Array>(call.type, count, offsets[k]));
    for (int64_t i = 0; i < count; ++i) {
      const bool in_tail = k == x_index && random() % 16 == 0;  // which some methods treat apart
      in[k]->Set(i, in_tail ? -12 : int(random() % 4001) / 1000.0 - 2);
    }
    call.in[k] = in[k]->data;
  }
  std::vector<std::array<double, 2>> expected;
  std::vector<double> sums(call.columns);
  for (int64_t i = 0; i < call.count; ++i) {
    double x[kMaxInputs] = {};
    for (int k = 0; k < operands; ++k) x[k] = in[k]->Get(k < op.inputs ? i : i % call.columns);
    expected.push_back(Expected(call.op, call.form, x));
    if (op.bias) sums[i % call.columns] += expected[i][0];
  }
  for (int k = 0; k < op.outputs + op.bias_gradient; ++k) {
    const int64_t count = k < op.outputs ? call.count : call.columns;
    out.push_back(in_place && k < op.outputs
                      ? std::move(in[k])
                      : std::make_unique<Array>(call.type, count, offsets[3 + k]));
    call.out[k] = out[k]->data;
  }
  const bool frozen_bias = op.bias_gradient && offsets[0] == 1;
  if (frozen_bias) call.out[1] = nullptr;

  backend.run(call);

  const double tolerance =
      ldexp(call.element_bytes() == 2 ? 1 : 64, -reference::kFormats[int(call.type)].fraction_bits);
  const auto close = [&](double got, double want, double size) {
    return std::abs(got - want) <= tolerance * (std::abs(want) + size);
  };
  bool right = true;
  for (int k = 0; k < op.outputs; ++k) {
    for (int64_t i = 0; i < call.count; ++i) right &= close(out[k]->Get(i), expected[i][k], 0.25);
  }
  for (int64_t i = 0; op.bias_gradient && !frozen_bias && i < call.columns; ++i) {
    right &= close(out[1]->Get(i), sums[i], std::sqrt(call.count / call.columns));
  }
  if (!right) {
    printf("FAILED: %s %s %s, count %ld, columns %ld, offset %d, in place %d\n",
           backend.name.c_str(), op.name, reference::kFormats[int(call.type)].name, call.count,
           call.columns, offsets[0], in_place);
  }
  return right;
}

}  // namespace
}  // namespace tf_gelu

int main() {
  using namespace tf_gelu;
  int failures = 0;
  for (const Backend& backend : Backends()) {
    int checks = 0;
    for (int op = 0; op < int(std::size(kSignatures)); ++op) {
      for (int type = 0; type < int(std::size(kTypeBytes)); ++type) {
        const auto check = [&](int64_t rows, int64_t columns, std::array<int, 5> offsets) {
          const Call call = {Op(op), Form(checks % 3), Type(type), rows * columns, columns, {}, {}};
          failures += !Check(backend, call, offsets, checks++ / 3 % 2);
        };
        for (int columns = 0; columns <= 130; ++columns) {  // two of the widest blocks, and more
          for (int i = columns % 3; i < 64 / kTypeBytes[type]; i += 3) {  // a third of the offsets
            check(1, columns, {i, i, i, i, i});
          }
          for (int rows : {0, 1, 2, 3, 5}) check(rows, columns, {});
          for (int k = 0; k < 5; ++k) check(2, columns, {k == 0, k == 1, k == 2, k == 3, k == 4});
        }
        if (type % 2 == 0) {  // several tasks, bands, segments, strides and rounds of summing
          check(100'001, 3, {});
          check(9, 33'000, {});
        }
      }
    }
    printf("%s: %d checks\n", backend.name.c_str(), checks);
  }
  return failures != 0;
}
