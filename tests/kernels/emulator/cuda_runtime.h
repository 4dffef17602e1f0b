// Stands in for <cuda_runtime.h>, so that a host compiler runs the kernels unchanged. See scheduler.cpp.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

#define CFE_EMULATOR
#define CUDART_VERSION 0
#define __CUDA_ARCH_LIST__ 610
#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;  // null is success
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

cudaError_t emulate(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& thread);

template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return emulate(grid, block, stream, [&] { kernel(*static_cast<Job*>(arguments[0])); });
}

void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned lanes, float value, int flipped);

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(double{x}); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __fmul_rn(float a, float b) {
  volatile float rounded = a * b;
  return rounded;
}
