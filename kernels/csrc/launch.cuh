// The one place where a kernel is launched.
#pragma once

#include <stdexcept>
#include <string>

#include "jobs.h"

namespace cfe {

__host__ __device__ constexpr int ceil_div(int a, int b) { return a / b + (a % b > 0); }

template <class Job>
void run(void (*kernel)(Job), dim3 grid, dim3 block, cudaStream_t stream, Job job) {
  if (grid.x == 0 || grid.y == 0) return;
  void* arguments[] = {&job};
  if (cudaError_t error = cudaLaunchKernel(kernel, grid, block, arguments, 0, stream)) {
    throw std::runtime_error(std::string("a CUDA kernel failed to launch: ") + cudaGetErrorString(error));
  }
}

}  // namespace cfe
