// Checks the offsets, and writes the layout that cfe_kernels/checked_layout.py describes.
//
// offsets_q, offsets_k: [count]; edges: [2, count + 1]; fill: [1]. One block does it all.
#include <algorithm>

#include "launch.cuh"
#include "reduce.cuh"

namespace cfe {
namespace {

constexpr int kThreads = 256;

__device__ bool is_bad(const int64_t* offsets, int index, int rows, int64_t longest) {
  const int64_t edge = offsets[index];
  if (index == 0) return edge != 0;
  return edge < 0 || edge > rows || edge < offsets[index - 1] || edge - longest > offsets[index - 1];
}

__global__ void __launch_bounds__(kThreads) attention_layout(AttentionLayout job) {
  bool bad = false;
  for (int i = threadIdx.x; i < job.count; i += kThreads) {
    bad |= is_bad(job.offsets_q, i, job.rows_q, job.longest_q) ||
           is_bad(job.offsets_k, i, job.rows_k, job.longest_k);
  }
  bad = across_row(bad, Max{});

  int32_t *edges_q = job.edges, *edges_k = job.edges + job.count + 1;
  for (int i = threadIdx.x; i < job.count; i += kThreads) {
    edges_q[i] = bad ? 0 : job.offsets_q[i];
    edges_k[i] = bad ? 0 : job.offsets_k[i];
  }
  if (threadIdx.x == 0) {
    edges_q[job.count] = job.rows_q;
    edges_k[job.count] = job.rows_k;
    *job.fill = bad ? NAN : 0.f;
  }
}

}  // namespace

void launch(const AttentionLayout& job, cudaStream_t stream) {
  run(attention_layout, 1, kThreads, stream, job);
}

int oldest_architecture() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

}  // namespace cfe
