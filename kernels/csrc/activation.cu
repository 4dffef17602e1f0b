// An activation and dropout in one pass and, on the way back, the gradient of the bias before them.
//
//     out = dropout(f(x)),   d_x = dropout(f′(x)·d_out),   d_bias = Σ d_x over the rows
//
// x, out: [rows, width]. A block takes 256 columns of every so many rows.
#include "dropout.cuh"
#include "launch.cuh"
#include "reduce.cuh"

namespace cfe {
namespace {

constexpr int kRuns = 2, kColumns = 4 * kRuns * kWarp, kRows = 8, kThreads = kRows * kWarp;

struct Point {
  float value, slope;
};

__device__ Point evaluate(Activation kind, float x) {
  if (kind == Activation::relu) return x <= 0 ? Point{0, 0} : Point{x, 1};  // NaN stays NaN
  if (kind == Activation::gelu) {
    const float below = 0.5f + 0.5f * erff(x * 0.70710678f);
    return {x * below, below + x * expf(-0.5f * x * x) * 0.39894228f};
  }
  if (kind == Activation::silu) {
    const float gate = 1 / (1 + expf(-x));
    return {x * gate, gate * (1 + x * (1 - gate))};
  }
  return {x, 1};
}

template <bool Packed>
__global__ void __launch_bounds__(kThreads, 4) activate(Activate job) {
  const int first = blockIdx.x * kColumns + 4 * threadIdx.x;
  auto column_of = [&](int run) { return first + run * 4 * kWarp; };
  Four sums[kRuns] = {};
  for (int64_t row = blockIdx.y * kRows + threadIdx.y; row < job.rows; row += gridDim.y * kRows) {
    const int64_t start = row * job.width;
    Four x[kRuns], d_out[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      x[run] = load<Packed>(job.x, start, column_of(run), job.width);
      d_out[run] = load<Packed>(job.d_out, start, column_of(run), job.width);
    }
    const unsigned mask = draw_mask(job.dropout, row, first);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Four out;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Point f = evaluate(job.kind, x[run][i]);
        out[i] =
            dropped(job.d_out.data ? f.slope * d_out[run][i] : f.value, mask, 4 * run + i, job.dropout.scale);
      }
      store<Packed>(job.out, start, column_of(run), job.width, out);
      sums[run] += out;
    }
  }
  if (!job.partial_sums) return;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    store_column_sums<Packed>(job.partial_sums, blockIdx.y, column_of(run), job.width, sums[run]);
  }
}

}  // namespace

void launch(const Activate& job, cudaStream_t stream) {
  const bool packed = job.width % 4 == 0 && are_packed(job.x, job.d_out, job.out);
  run(packed ? activate<true> : activate<false>, dim3(ceil_div(job.width, kColumns), job.blocks),
      dim3(kWarp, kRows), stream, job);
}

}  // namespace cfe
