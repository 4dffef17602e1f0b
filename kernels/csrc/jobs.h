// What each kernel is given, and the function that launches it. A pointer is null where a tensor is optional.
// cfe_kernels/cuda allocates the tensors, and cfe_kernels/portable documents the primitives.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace cfe {

enum class Type { float32, bfloat16, float16, int64, int32, uint8 };

// A vector or a matrix of one of the three floating-point types, with adjacent columns.
struct Array {
  void* data;
  Type type;
  int64_t stride;  // between rows
};

// [rows, heads, head_dim] of float32, with every vector on a 16-byte boundary.
struct Heads {
  float* data;
  int row_stride, head_stride;
};

struct Dropout {
  const int64_t* seed;  // in device memory, so that a replayed graph draws anew
  int threshold;        // an element is dropped when its 16 random bits are below this
  float scale;          // of the others
};

struct TargetLogits {
  Array hidden, weight, bias;
  const int64_t* target;
  float* out;
  int rows, vocabulary, width;
};

struct SoftmaxRows {
  Array logits, bias, out;
  const int64_t* target;
  const float *target_logit, *scale;
  float* loss;
  int rows, vocabulary;
  float smoothing;
};

constexpr int kWidestNorm = 4096;

struct NormForward {
  Array x, residual, x_bias, constant, weight, bias, out, operand, total;
  float *mean, *rstd;
  uint8_t* keep;
  Dropout dropout;
  int rows, x_rows, operand_rows, width;
  float eps;
};

struct NormBackward {
  Array d_out, d_operand, d_total, total, weight, d_x, d_residual;
  const float *mean, *rstd;
  const uint8_t* keep;
  float* partial_sums;  // [blocks, 4, width]
  int blocks, rows, x_rows, operand_rows, width;
  float keep_scale;
};

enum class Activation { identity, relu, gelu, silu };

struct Activate {
  Array x, d_out, out;  // with d_out, it is the backward pass
  float* partial_sums;  // [blocks, width]
  Dropout dropout;
  Activation kind;
  int blocks, rows, width;
};

struct AttentionLayout {
  const int64_t *offsets_q, *offsets_k;
  int32_t* edges;
  float* fill;
  int64_t longest_q, longest_k;
  int count, rows_q, rows_k;
};

constexpr int kWidestHead = 256;

struct Attention {
  Heads q, k, v, out;
  float* stats;  // [2, heads, rows]
  const int32_t* edges;
  const float* fill;
  Dropout dropout;
  int segments, rows, heads, key_heads, head_dim, longest_q;
  float scale;
  bool causal;
  bool mend;  // a library has done the call, and only the segments that it may get wrong are left
};

struct AttentionBackward : Attention {
  Heads d_out, d_q, d_k, d_v;
};

// Each one throws if the launch fails.
void launch(const TargetLogits& job, cudaStream_t stream);
void launch(const SoftmaxRows& job, cudaStream_t stream);
void launch(const NormForward& job, cudaStream_t stream);
void launch(const NormBackward& job, cudaStream_t stream);
void launch(const Activate& job, cudaStream_t stream);
void launch(const AttentionLayout& job, cudaStream_t stream);
void launch(const Attention& job, cudaStream_t stream);
void launch(const AttentionBackward& job, cudaStream_t stream);

// The oldest architecture that the kernels were compiled for, as in 61.
int oldest_architecture();

}  // namespace cfe
