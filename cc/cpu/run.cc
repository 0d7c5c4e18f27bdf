// Cuts a call into tasks.
#include "cc/cpu/run.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cc/cpu/flush.h"
#include "cc/cpu/look_up.h"

namespace tf_gelu::cpu {
namespace {

constexpr int64_t kTaskSize = 1 << 15;
constexpr int64_t kSmallCall = 1 << 17;  // less work than it takes to wake another thread
constexpr int64_t kMinWidth = 2048;
// With wider rows, the arrays that stream by push a row's float64 sums out of the first-level
// cache.
constexpr int64_t kMinWidthWithSums = 768;
constexpr int64_t kLargestBlock = 64;  // of any method
constexpr int64_t kMinRowsPerBand = 32;
constexpr int64_t kMaxBands = 256;

// Treats the elements as rows that are as long as the bias, or as one long row if there is none. A
// short bias is repeated so that rows fill the vectors. A task takes one segment of the rows of one
// band, and each band has its own partial sums. All of this depends on the shape alone.
struct Grid {
  int64_t width, rows_per_band, bands, segments;

  explicit Grid(const Call& call) {
    width = call.count;
    if (call.signature().bias) {
      // A row of whole blocks is faster, since it leaves no remainder to pad.
      const int64_t whole_blocks = std::lcm(call.columns, kLargestBlock);
      const int64_t unit = whole_blocks <= kMinWidth ? whole_blocks : call.columns;
      const int64_t least = call.signature().bias_gradient ? kMinWidthWithSums : kMinWidth;
      width = std::min(width, unit * CeilDivide(least, unit));
    }
    const int64_t rows = CeilDivide(call.count, width);
    rows_per_band = std::max(kMinRowsPerBand, CeilDivide(rows, kMaxBands));
    bands = CeilDivide(rows, rows_per_band);
    segments = CeilDivide(width, kTaskSize);
  }
};

// Adds the second and later rows of `size` sums, which lie `stride` apart, to the first row.
void AddUpRows(double* sums, int64_t rows, int64_t stride, int64_t size) {
  typedef double Pack __attribute__((vector_size(64), aligned(8), may_alias));
  constexpr int64_t kCount = sizeof(Pack) / sizeof(double);
  for (const double* row = sums + stride; row < sums + rows * stride; row += stride) {
    int64_t i = 0;
    for (; i + kCount <= size; i += kCount) {
      *reinterpret_cast<Pack*>(sums + i) += *reinterpret_cast<const Pack*>(row + i);
    }
    for (; i < size; ++i) sums[i] += row[i];
  }
}

void RunTask(const Call& call, const Grid& grid, Loop* loop, int64_t task) {
  const ScopedFlush flush;
  const Signature& op = call.signature();
  const int64_t band = task / grid.segments, offset = task % grid.segments * kTaskSize;
  const int64_t size = std::min(kTaskSize, grid.width - offset);
  const int64_t band_size = grid.rows_per_band * grid.width;
  const int64_t end = std::min(call.count, (band + 1) * band_size);

  Call segment = call;
  if (op.bias) segment.in[op.inputs] += offset * call.element_bytes();
  if (call.sums_bias()) {
    segment.sums += band * grid.width + offset;
    std::fill_n(segment.sums, size, 0.0);
  }
  for (int64_t begin = band * band_size + offset; begin < end; begin += grid.width) {
    loop(segment.Slice(begin, std::min(size, end - begin)));
  }
  // The repeats of a short bias are added up here, on many threads and from the cache.
  if (call.sums_bias()) AddUpRows(segment.sums, size / call.columns, call.columns, call.columns);
}

void FinishSums(const Call& call, const Grid& grid) {
  const ScopedFlush flush;
  AddUpRows(call.sums, grid.bands, grid.width, call.columns);
  for (int64_t i = 0; i < call.columns; ++i) {
    StoreRounded(call.sums[i], call.type, call.out[1] + i * call.element_bytes());
  }
}

}  // namespace

int64_t SumCount(const Call& call) {
  if (!call.sums_bias() || call.count == 0) return 0;
  const Grid grid(call);
  return grid.bands * grid.width;
}

void Run(const Call& given, Loop* loop, const ParallelFor& parallel_for) {
  Call call = given;
  const Signature& op = call.signature();
  const int64_t bias_bytes = call.columns * call.element_bytes();
  if (call.count == 0) {
    if (call.sums_bias()) std::fill_n(call.out[1], bias_bytes, 0);
    return;
  }

  const Grid grid(call);
  alignas(64) char repeated[2 * kMinWidth * sizeof(double)];
  if (op.bias && grid.width > call.columns) {
    for (int64_t i = 0; i < grid.width / call.columns; ++i) {
      memcpy(repeated + i * bias_bytes, call.in[op.inputs], bias_bytes);
    }
    call.in[op.inputs] = repeated;
  }

  const auto task = [&](int64_t i) { RunTask(call, grid, loop, i); };
  if (call.count <= kSmallCall) {
    for (int64_t i = 0; i < grid.bands * grid.segments; ++i) task(i);
  } else {
    parallel_for(grid.bands * grid.segments, task);
  }
  if (call.sums_bias()) FinishSums(call, grid);
}

}  // namespace tf_gelu::cpu
