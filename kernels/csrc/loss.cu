// The loss's row kernel.
// With z = logits + bias, t = z[target], m = max(z), s = Σ exp(z − m) without the target:
//
//     loss = (m − t) + log1p(s + expm1(t − m)) + ε·mean(t − z)
//     out  = scale·(softmax(z) − (1 − ε)·onehot(target) − ε/V)
//
// logits, out: [rows, V]; target, scale, loss: [rows]; bias: [V].
//
// A block takes a row. The rows in flight on a 1080 Ti outgrow its L2 cache, so the block keeps up to 32,768
// logits in registers: each is read once, written once and has one exponential. Any others are read twice.
#include <algorithm>

#include "launch.cuh"
#include "reduce.cuh"

namespace cfe {
namespace {

constexpr int kHeld = 16;  // runs of four logits that a thread keeps
constexpr int kDotsPerBlock = 4, kDotThreads = kDotsPerBlock * kWarp;

// out = hidden·weight[target] + bias[target], a warp to each row.
template <bool Packed>
__global__ void __launch_bounds__(kDotThreads) target_logits(TargetLogits job) {
  const int row = blockIdx.x * kDotsPerBlock + threadIdx.y;
  if (row >= job.rows) return;
  const int64_t target = job.target[row];
  const int token = target >= 0 && target < job.vocabulary ? target : 0;
  Four products{};
  for (int column = 4 * threadIdx.x; column < job.width; column += 4 * kWarp) {
    products += load<Packed>(job.hidden, row * job.hidden.stride, column, job.width) *
                load<Packed>(job.weight, token * job.weight.stride, column, job.width);
  }
  const float t =
      across_lanes<kWarp>(sum(products), Sum{}) + (job.bias.data ? load_one(job.bias, 0, token) : 0.f);
  if (threadIdx.x == 0) job.out[row] = target < job.vocabulary ? t : NAN;
}

__device__ Four exp_less(Four z, float m) {
  return {expf(z[0] - m), expf(z[1] - m), expf(z[2] - m), expf(z[3] - m)};
}

// A row, seen from one thread's first column. The thread's others then lie at constant offsets, which cost
// no registers.
template <bool Packed>
struct Columns {
  const SoftmaxRows& job;
  int first, end, target;

  __device__ Four logits(int offset = 0) const {
    return load<Packed>(job.logits, blockIdx.x * job.logits.stride + first, offset, end - first);
  }
  __device__ Four bias(int offset = 0) const { return load<Packed>(job.bias, first, offset, end - first); }
  __device__ void write(Four values, int offset = 0) const {
    store<Packed>(job.out, blockIdx.x * job.out.stride + first, offset, end - first, values);
  }

  // z, with −∞ at the target and from `end` on. Adds t − z of the others to `gaps`.
  __device__ Four rivals(Four z, float t, float& gaps, int offset = 0) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_rival = offset + (Packed ? 0 : i) < end - first && offset + i != target - first;
      gaps += is_rival ? t - z[i] : 0.f;
      z[i] = is_rival ? z[i] : -INFINITY;
    }
    return z;
  }
};

// The other build would spill if it kept as many: an element at a time takes more registers.
template <bool Packed, int Held = Packed ? kHeld : 1>
__global__ void __launch_bounds__(kMostThreads, 1) softmax_rows(SoftmaxRows job) {
  constexpr int kHeldStep = 4 * kWarp;
  const int64_t row = blockIdx.x;
  const int vocabulary = job.vocabulary, whole = vocabulary / 4 * 4;
  const int target = job.target[row] < vocabulary ? job.target[row] : vocabulary;
  const int first = 4 * threadIdx.x, step = 4 * blockDim.x;
  const Columns<Packed> strided{job, first, whole, target};
  const Columns<Packed> own{job, first / kHeldStep * kHeldStep * Held + first % kHeldStep, whole, target};
  // The last V mod 4 columns are no packed access. They fall to thread 0.
  const Columns<false> ragged{job, whole + first, vocabulary, target};

  if (target < 0) {
    if (threadIdx.x == 0) job.loss[row] = 0;
    for (int offset = 0; offset < whole; offset += step) strided.write({}, offset);
    ragged.write({});
    return;
  }
  float t = NAN;
  if (job.target_logit) {
    t = job.target_logit[row];
  } else if (target < vocabulary) {
    t = load_one(job.logits, row * job.logits.stride, target);
    if (job.bias.data) t += load_one(job.bias, 0, target);
  }

  float gaps = 0, s = 0, rest_max = fmaxf(t, -3e38f);  // finite, or −∞ logits would give NaN
#pragma unroll 4
  for (int offset = Held * step; offset < whole; offset += step) {
    const Four z = strided.rivals(strided.logits(offset) + strided.bias(offset), t, gaps, offset);
    const float higher = fmaxf(rest_max, highest(z));
    s = s * expf(rest_max - higher) + sum(exp_less(z, higher));
    rest_max = higher;
  }
  Four held[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) held[i] = own.logits(i * kHeldStep);
  if (job.bias.data) {
#pragma unroll
    for (int i = 0; i < Held; ++i) held[i] += own.bias(i * kHeldStep);
  }
  Four last = ragged.rivals(ragged.logits() + ragged.bias(), t, gaps);
  float m = fmaxf(rest_max, highest(last));
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    held[i] = own.rivals(held[i], t, gaps, i * kHeldStep);
    m = fmaxf(m, highest(held[i]));
  }

  // Summed even without smoothing: in a branch, the compiler would keep z beside its exponentials.
  gaps = across_row(gaps, Sum{});
  m = across_row(m, Max{});
  last = exp_less(last, m);
  s = s * expf(rest_max - m) + sum(last);
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    held[i] = exp_less(held[i], m);
    s += sum(held[i]);
  }
  s = across_row(s, Sum{});
  const float total = s + expf(t - m);
  const float smoothed = job.smoothing ? job.smoothing * gaps / vocabulary : 0.f;
  if (threadIdx.x == 0) job.loss[row] = (m == t ? log1pf(s) : (m - t) + logf(total)) + smoothed;
  if (!job.out.data) return;

  const float scale = job.scale[row], unit = scale / total, floor = scale * job.smoothing / vocabulary;
  auto gradient = [&](Four exponentials) { return exponentials * unit - four(floor); };
#pragma unroll
  for (int i = 0; i < Held; ++i) own.write(gradient(held[i]), i * kHeldStep);
  ragged.write(gradient(last));
#pragma unroll 4
  for (int offset = Held * step; offset < whole; offset += step) {
    strided.write(gradient(exp_less(strided.logits(offset) + strided.bias(offset), m)), offset);
  }
  __syncthreads();  // another thread may have written the target's column
  if (threadIdx.x == 0 && target < vocabulary) {
    store_one(job.out, row * job.out.stride, target, scale * (job.smoothing - s / total) - floor);
  }
}

}  // namespace

void launch(const TargetLogits& job, cudaStream_t stream) {
  const bool packed = job.width % 4 == 0 && are_packed(job.hidden, job.weight);
  run(packed ? target_logits<true> : target_logits<false>, ceil_div(job.rows, kDotsPerBlock),
      dim3(kWarp, kDotsPerBlock), stream, job);
}

void launch(const SoftmaxRows& job, cudaStream_t stream) {
  const int threads = std::min(ceil_div(job.vocabulary, 4 * kHeld * kWarp) * kWarp, kMostThreads);
  run(are_packed(job.logits, job.bias, job.out) ? softmax_rows<true> : softmax_rows<false>, job.rows, threads,
      stream, job);
}

}  // namespace cfe
