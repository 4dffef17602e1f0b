// Bias, dropout, residual and LayerNorm, with a constant for the rows that x lacks.
//
//     total = residual + dropout([x + x_bias; constant, ...]),   x̂ = (total − mean)/σ
//     out = x̂·weight + bias
//
//     u = d_out + d_operand,   g = u·weight,   d_residual = (g − mean(g) − x̂·mean(g·x̂))/σ + d_total
//     [d_x; rows that sum to d_constant] = dropout(d_residual),   d_x_bias = Σ d_x
//     d_weight = Σ u·x̂,   d_bias = Σ u
//
// x: [x_rows, width]; residual, total, out: [rows, width]; operand, out's first rows in x's type:
// [operand_rows, width]; the vectors: [width].
//
// A row stays in registers, two runs of four columns to a thread, which is one draw of the generator.
#include <algorithm>

#include "dropout.cuh"
#include "launch.cuh"
#include "reduce.cuh"

namespace cfe {
namespace {

constexpr int kRuns = 2, kUsualThreads = 256;
static_assert(kWidestNorm == 4 * kRuns * kMostThreads);

__device__ int column_of(int run) { return 4 * (threadIdx.x + run * blockDim.x); }

// A mask has a bit for each of four columns, and memory has a byte.
template <bool Packed>
__device__ void store_mask(uint8_t* row, int column, int end, unsigned mask) {
  if constexpr (Packed) {
    const uint32_t bytes = (mask & 1) | (mask & 2) << 7 | (mask & 4) << 14 | (mask & 8) << 21;
    if (column < end) *reinterpret_cast<uint32_t*>(row + column) = bytes;
  } else {
    for (int i = 0; i < 4 && column + i < end; ++i) row[column + i] = mask >> i & 1;
  }
}

// The four bytes as they lie, so that nothing waits for them yet.
template <bool Packed>
__device__ uint32_t load_mask_bytes(const uint8_t* row, int column, int end) {
  uint32_t bytes = 0;
  if constexpr (Packed) {
    if (column < end) bytes = *reinterpret_cast<const uint32_t*>(row + column);
  } else {
    for (int i = 0; i < 4 && column + i < end; ++i) bytes |= uint32_t{row[column + i]} << 8 * i;
  }
  return bytes;
}

template <bool Packed>
__global__ void __launch_bounds__(kMostThreads, 2) norm_forward(NormForward job) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  const int64_t start = int64_t{row} * job.width;
  // Threads past the last row have no columns, but still come to the barriers.
  const int end = row < job.rows ? job.width : 0;
  const bool in_x = row < job.x_rows;

  Four update[kRuns], total[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    update[run] = load<Packed>(job.x, start, column_of(run), in_x ? end : 0);
    total[run] = load<Packed>(job.residual, start, column_of(run), end);
  }
  const unsigned mask = draw_mask(job.dropout, row, threadIdx.x);
  const Array added = in_x ? job.x_bias : job.constant;
  float mean = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    update[run] += load<Packed>(added, 0, column_of(run), end);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      total[run][i] += dropped(update[run][i], mask, 4 * run + i, job.dropout.scale);
    store<Packed>(job.total, start, column_of(run), end, total[run]);
    if (job.keep) store_mask<Packed>(job.keep + start, column_of(run), end, mask >> 4 * run);
    mean += sum(total[run]);
  }
  mean = across_row(mean, Sum{}) / job.width;

  Four centred[kRuns];
  float squares = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) centred[run][i] = column_of(run) + i < end ? total[run][i] - mean : 0.f;
    squares += sum(centred[run] * centred[run]);
  }
  const float rstd = rsqrtf(across_row(squares, Sum{}) / job.width + job.eps);
  if (threadIdx.x == 0 && end) job.mean[row] = mean, job.rstd[row] = rstd;

#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int column = column_of(run);
    const Four out = centred[run] * rstd * load<Packed>(job.weight, 0, column, end) +
                     load<Packed>(job.bias, 0, column, end);
    store<Packed>(job.out, start, column, end, out);
    store<Packed>(job.operand, start, column, row < job.operand_rows ? end : 0, out);
  }
}

// A few blocks go through all the rows, each with its own sums for the four vectors.
template <bool Packed>
__global__ void __launch_bounds__(kMostThreads, 1) norm_backward(NormBackward job) {
  enum { kXBias, kConstant, kWeight, kBias, kVectors };
  Four sums[kVectors][kRuns] = {};

  for (int first = blockIdx.x * blockDim.y; first < job.rows; first += gridDim.x * blockDim.y) {
    const int row = first + threadIdx.y;
    const int64_t start = int64_t{row} * job.width;
    const int end = row < job.rows ? job.width : 0;
    const float mean = end ? job.mean[row] : 0.f, rstd = end ? job.rstd[row] : 0.f;

    // Every load is issued before the first is needed.
    Four normed[kRuns], g[kRuns], d_operand[kRuns], d_sum[kRuns];
    uint32_t keep[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = column_of(run);
      normed[run] = load<Packed>(job.total, start, column, end);
      g[run] = load<Packed>(job.d_out, start, column, end);
      d_operand[run] = load<Packed>(job.d_operand, start, column, row < job.operand_rows ? end : 0);
      d_sum[run] = load<Packed>(job.d_total, start, column, end);
      keep[run] = job.keep ? load_mask_bytes<Packed>(job.keep + start, column, end) : ~0u;
    }
    float along_mean = 0, along_normed = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four upstream = g[run] + d_operand[run];
      normed[run] = (normed[run] - four(mean)) * rstd;
      sums[kWeight][run] += upstream * normed[run];
      sums[kBias][run] += upstream;
      g[run] = upstream * load<Packed>(job.weight, 0, column_of(run), end);
      along_mean += sum(g[run]);
      along_normed += sum(g[run] * normed[run]);
    }
    along_mean = across_row(along_mean, Sum{}) / job.width;
    along_normed = across_row(along_normed, Sum{}) / job.width;

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Four d = d_sum[run] + (g[run] - four(along_mean) - normed[run] * along_normed) * rstd;
      store<Packed>(job.d_residual, start, column_of(run), end, d);
#pragma unroll
      for (int i = 0; i < 4; ++i) d[i] = dropped(d[i], keep[run], 8 * i, job.keep_scale);
      if (row < job.x_rows) {
        store<Packed>(job.d_x, start, column_of(run), end, d);
        sums[kXBias][run] += d;
      } else {
        sums[kConstant][run] += d;
      }
    }
  }

#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      store_column_sums<Packed>(job.partial_sums, blockIdx.x * kVectors + vector, column_of(run), job.width,
                                sums[vector][run]);
    }
  }
}

dim3 block_for(int width) {
  const int threads = ceil_div(width, 4 * kRuns * kWarp) * kWarp;
  return dim3(threads, std::max(kUsualThreads / threads, 1));
}

}  // namespace

void launch(const NormForward& job, cudaStream_t stream) {
  const bool packed = job.width % 4 == 0 && are_packed(job.x, job.residual, job.x_bias, job.constant,
                                                       job.weight, job.bias, job.out, job.operand, job.total);
  const dim3 block = block_for(job.width);
  run(packed ? norm_forward<true> : norm_forward<false>, ceil_div(job.rows, block.y), block, stream, job);
}

void launch(const NormBackward& job, cudaStream_t stream) {
  const bool packed = job.width % 4 == 0 && are_packed(job.d_out, job.d_operand, job.d_total, job.total,
                                                       job.weight, job.d_x, job.d_residual);
  run(packed ? norm_backward<true> : norm_backward<false>, job.blocks, block_for(job.width), stream, job);
}

}  // namespace cfe
