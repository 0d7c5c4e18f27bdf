// Finds the worst error of every backend, type, form and derivative, and prints it as CSV.
//
//   sweep STRIDE SAMPLES [INPUT...]
//
// Tries every 16-bit input, every STRIDE-th float32, SAMPLES float64 values, and each INPUT.
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "verify/backends.h"
#include "verify/reference.h"

namespace tf_gelu {
namespace {

constexpr int64_t kBatch = 1 << 14;  // magnitudes; each is tried with both signs
constexpr uint64_t kOne[] = {0x3c00, 0x3f80, 0x3f800000, 0x3ff0000000000000};

struct Worst {
  double ulps = -1, input = 0;
  void Update(Worst other) {
    if (!(other.ulps <= ulps) || (other.ulps == ulps && other.input < input)) *this = other;
  }
};

std::mutex mutex;
std::map<std::array<int, 4>, Worst> table;  // by backend, type, form and order

template <class R>
void Measure(Type type, const std::vector<uint64_t>& magnitudes) {
  static const std::vector<Backend> backends = Backends();
  const int bytes = kTypeBytes[int(type)];
  const int64_t count = 2 * magnitudes.size();
  std::vector<char> x(count * bytes), ones(x), y(x), unused(x);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = magnitudes[i / 2] | uint64_t{i % 2 == 0} << (8 * bytes - 1);
    memcpy(&x[i * bytes], &bits, bytes);
    memcpy(&ones[i * bytes], &kOne[int(type)], bytes);
  }
  for (int f = 0; f < int(std::size(kFormNames)); ++f) {
    std::vector<decltype(reference::Derivatives<R>({}, 0))> truths(count / 2);
    for (int64_t i = 1; i < count; i += 2) {
      truths[i / 2] = reference::Derivatives<R>(Form(f), reference::Decode(type, &x[i * bytes]));
    }
    const Call calls[] = {
        {OpNamed("Gelu"), Form(f), type, count, 0, {x.data()}, {y.data()}},
        {OpNamed("GeluGrad"), Form(f), type, count, 0, {ones.data(), x.data()}, {y.data()}},
        {OpNamed("GeluGradGrad"),
         Form(f),
         type,
         count,
         0,
         {ones.data(), ones.data(), x.data()},
         {unused.data(), y.data()}}};
    for (int b = 0; b < int(backends.size()); ++b) {
      for (int order = 0; order < 3; ++order) {
        backends[b].run(calls[order]);
        Worst worst;
        for (int64_t i = 0; i < count; ++i) {
          const double got = reference::Decode(type, &y[i * bytes]);
          const double ulps = reference::Ulps(type, got, truths[i / 2][i % 2][order]);
          if (!(ulps <= worst.ulps)) {
            worst = {ulps == ulps ? ulps : INFINITY, reference::Decode(type, &x[i * bytes])};
          }
        }
        const std::lock_guard lock(mutex);
        table[{b, int(type), f, order}].Update(worst);
      }
    }
  }
}

// Measures magnitude(0) ... magnitude(count - 1), given as bit patterns, on all cores.
template <class R, class Function>
void Sweep(Type type, int64_t count, Function magnitude) {
  std::atomic<int64_t> next = 0;
  std::vector<std::thread> threads(std::thread::hardware_concurrency());
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int64_t begin; (begin = next.fetch_add(kBatch)) < count;) {
        std::vector<uint64_t> batch;
        for (int64_t i = begin; i < std::min(count, begin + kBatch); ++i)
          batch.push_back(magnitude(i));
        Measure<R>(type, batch);
        if (begin % (kBatch << 8) == 0) {
          fprintf(stderr, "\r%-8s %3.0f%%\r", reference::kFormats[int(type)].name,
                  100.0 * begin / count);
        }
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

template <class Real>
uint64_t MagnitudeBits(Real x) {
  uint64_t bits = 0;
  x = std::abs(x);
  memcpy(&bits, &x, sizeof x);
  return bits;
}

// The i-th float64 sample: everywhere, and densely where formulas change or results leave the
// range.
double Sample(int64_t i) {
  constexpr double kEdges[] = {0x1p-1021, 0.7518, 1.4142, 21.15, 22, 37.6, 39, 419.8, 445};
  std::mt19937_64 random(i);
  const double u = std::generate_canonical<double, 53>(random);
  switch (i % 8) {
    case 0:
      return ldexp(1 + u, int(random() % 2098) - 1075);
    case 1:
      return ldexp(1 + u, int(random() % 16) - 12);
    case 2:
      return kEdges[random() % std::size(kEdges)] * (1 + ldexp(u - 0.5, -int(random() % 40)));
    case 3:
      return 450 * u;
    case 4:
      return 40 * u;
    case 5:
      return 12 * u;
    default:
      return 4 * u;
  }
}

}  // namespace
}  // namespace tf_gelu

int main(int argc, char** argv) {
  using namespace tf_gelu;
  const int64_t stride = argc > 2 ? atoll(argv[1]) : 0;
  if (stride < 1) return fprintf(stderr, "usage: sweep STRIDE SAMPLES [INPUT...]\n"), 2;
  std::vector<double> inputs = {0, INFINITY, NAN};
  for (int i = 3; i < argc; ++i) inputs.push_back(atof(argv[i]));

  for (Type type : {Type::kFloat16, Type::kBfloat16})
    Sweep<double>(type, 1 << 15, [](int64_t i) { return i; });
  Sweep<double>(Type::kFloat32, (int64_t{1} << 31) / stride, [&](int64_t i) { return i * stride; });
  Sweep<double>(Type::kFloat32, inputs.size(),
                [&](int64_t i) { return MagnitudeBits(float(inputs[i])); });
  Sweep<reference::Quad>(Type::kFloat64, atoll(argv[2]) / 2,
                         [](int64_t i) { return MagnitudeBits(Sample(i)); });
  Sweep<reference::Quad>(Type::kFloat64, inputs.size(),
                         [&](int64_t i) { return MagnitudeBits(inputs[i]); });

  puts("backend,type,form,order,ulps,input");
  for (const auto& [key, worst] : table) {
    printf("%s,%s,%s,%d,%.6f,%.17g\n", Backends()[key[0]].name.c_str(),
           reference::kFormats[key[1]].name, kFormNames[key[2]], key[3], worst.ulps, worst.input);
  }
}
