// Sums and maxima across threads, in a fixed order: no atomics, and the same bits on every run.
// A row of the block is the threads with one threadIdx.y, and is whole warps.
#pragma once

#include "memory.cuh"

namespace cfe {
namespace {

constexpr int kWarp = 32, kMostThreads = 512;

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Within each run of `Lanes` lanes. The whole warp calls it, and every lane gets its run's result.
template <int Lanes, class Op>
__device__ float across_lanes(float value, Op op) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// The whole block calls it, and every thread gets its row's result.
template <class Op>
__device__ float across_row(float value, Op op) {
  __shared__ float of_warp[kMostThreads / kWarp];
  const int warps = blockDim.x / kWarp, first = threadIdx.y * warps;
  value = across_lanes<kWarp>(value, op);
  if (threadIdx.x % kWarp == 0) of_warp[first + threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[first];
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) value = op(value, of_warp[first + warp]);
  __syncthreads();
  return value;
}

// Sums four columns over the block's rows, into one row of `out` [rows, width]. The whole block calls it.
template <bool Packed>
__device__ void store_column_sums(float* out, int64_t row, int column, int width, Four values) {
  __shared__ Four of_thread[kMostThreads];
  of_thread[threadIdx.y * blockDim.x + threadIdx.x] = values;
  __syncthreads();
  if (threadIdx.y == 0) {
#pragma unroll 1
    for (unsigned y = 1; y < blockDim.y; ++y) values += of_thread[y * blockDim.x + threadIdx.x];
    store<Packed>({out, Type::float32, width}, row * width, column, width, values);
  }
  __syncthreads();
}

}  // namespace
}  // namespace cfe
