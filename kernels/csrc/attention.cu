// Variable-length attention in tiles the size of a sentence.
//
//     P = softmax(scale·q·kᵀ),   out = dropout(P)·v                      within each segment
//
//     dP = dropout(d_out·vᵀ),   dS = scale·P·(dP − Σ d_out·out)
//     d_v = dropout(P)ᵀ·d_out,   d_k = dSᵀ·q,   d_q = dS·k
//
// q, out: [rows, heads, head_dim]; k, v: [key rows, key_heads, head_dim]; stats: [2, heads, rows].
// Those are each row's highest score and 1/Σ exp(score − highest).
//
// Each pass is one launch, and each result has one writer, so there are no atomics. A warp whose rows lie
// past the segment's end skips its products, and the others stop at the last key that they see.
#include <algorithm>

#include "attention_tile.cuh"
#include "dropout.cuh"
#include "launch.cuh"

namespace cfe {
namespace {

constexpr int kMostSplits = 64;  // blocks that share a segment's queries; past that, each takes several tiles

struct Segment {
  int first_blind, blind;  // the queries that see no key. They come first, and the next two leave them out
  int first_q, len_q, first_k, len_k;
  bool causal;

  __device__ Segment(const Attention& job, int index) : causal(job.causal) {
    const int32_t *edges_q = job.edges + index, *edges_k = edges_q + job.segments + 2;
    const int queries = edges_q[1] - edges_q[0];
    first_k = edges_k[0], len_k = edges_k[1] - first_k;
    const bool is_tail = index == job.segments;
    len_q = is_tail || len_k == 0 ? 0 : causal ? min(queries, len_k) : queries;
    first_blind = edges_q[0], blind = queries - len_q, first_q = first_blind + blind;
  }

  __device__ bool suits_a_library() const { return blind == 0 && len_q > 0; }

  // How many keys the queries before `end` see.
  __device__ int keys_before(int end) const { return causal ? min(end, len_q) + len_k - len_q : len_k; }

  __device__ bool sees(int query, int key) const { return query < len_q && key < keys_before(query + 1); }
};

// scale·q·kᵀ for the tile at (start, key), with −∞ where a query does not see a key.
template <class T>
__device__ typename T::Scores masked_scores(const Attention& job, const Segment& segment, int start, int key,
                                            const typename T::Vectors& q, const typename T::Vectors& k,
                                            int keys) {
  typename T::Scores scores = T::dots(q, k, keys, job.head_dim);
#pragma unroll
  for (int r = 0; r < T::kRows; ++r) {
#pragma unroll
    for (int c = 0; c < T::kKeys; ++c) {
      // Never fused with the subtraction that follows, so that the highest score less itself is 0.
      const float score = __fmul_rn(scores.of[r][c], job.scale);
      scores.of[r][c] =
          T::key(c) < T::kSize && segment.sees(start + T::row(r), key + T::key(c)) ? score : -INFINITY;
    }
  }
  return scores;
}

// How many keys of the tile at (start, key) this warp's queries see.
template <class T>
__device__ int keys_of_warp(const Segment& segment, int start, int key) {
  const int first = start + T::first_row_of_warp();
  return first < segment.len_q ? min(segment.keys_before(first + T::kWarpRows) - key, T::kSize) : 0;
}

// A block takes a tile of queries of one head, and goes through their keys.
template <int Width>
__global__ void __launch_bounds__(kTileThreads, 3) attend(Attention job) {
  using T = Tile<Width>;
  __shared__ typename T::Vectors q, k, v;
  __shared__ typename T::Weights weights;

  const int head = blockIdx.x % job.heads, key_head = head / (job.heads / job.key_heads);
  const Segment segment(job, blockIdx.x / job.heads);
  if (job.mend && segment.suits_a_library()) return;
  if (blockIdx.y == 0) T::fill(job.out, {segment.first_blind, segment.blind, head, job.head_dim}, *job.fill);
  auto keys_at = [&](int key, int end) {
    return typename T::Place{segment.first_k + key, end - key, key_head, job.head_dim};
  };

  for (int start = blockIdx.y * T::kSize; start < segment.len_q; start += gridDim.y * T::kSize) {
    const typename T::Place queries{segment.first_q + start, segment.len_q - start, head, job.head_dim};
    const int64_t stat = int64_t{head} * job.rows + queries.first + T::row(0);
    const int end = segment.keys_before(start + T::kSize);
    typename T::Part next_k = T::fetch(job.k, keys_at(0, end)), next_v = T::fetch(job.v, keys_at(0, end)),
                     mixed{};
    T::share(q, T::fetch(job.q, queries));
    float top[T::kRows], total[T::kRows];
#pragma unroll
    for (int r = 0; r < T::kRows; ++r) top[r] = -3e38f, total[r] = 0;  // finite, or −∞ scores would give NaN

    for (int key = 0; key < end; key += T::kSize) {
      T::share(k, next_k);
      T::share(v, next_v);
      __syncthreads();
      // These arrive during the products.
      next_k = T::fetch(job.k, keys_at(key + T::kSize, end));
      next_v = T::fetch(job.v, keys_at(key + T::kSize, end));

      if (const int keys = keys_of_warp<T>(segment, start, key); keys > 0) {
        typename T::Scores scores = masked_scores<T>(job, segment, start, key, q, k, keys);
        const unsigned mask = draw_mask(job.dropout, stat, key + T::lane());
#pragma unroll
        for (int r = 0; r < T::kRows; ++r) {
          float higher = top[r];
#pragma unroll
          for (int c = 0; c < T::kKeys; ++c) higher = fmaxf(higher, scores.of[r][c]);
          higher = across_lanes<kLanes>(higher, Max{});
          const float decay = expf(top[r] - higher);
          top[r] = higher, total[r] *= decay;
#pragma unroll
          for (int c = 0; c < T::kRuns; ++c) mixed.runs[r][c] = mixed.runs[r][c] * decay;
#pragma unroll
          for (int c = 0; c < T::kKeys; ++c) {
            const float weight = expf(scores.of[r][c] - higher);
            total[r] += weight;
            scores.of[r][c] = dropped(weight, mask, r * T::kKeys + c, job.dropout.scale);
          }
        }
        T::share_by_key(weights, scores);
        __syncwarp();
        T::mix(mixed, weights, v, keys);
      }
      __syncthreads();
    }

#pragma unroll
    for (int r = 0; r < T::kRows; ++r) {
      const float unit = 1 / across_lanes<kLanes>(total[r], Sum{});
#pragma unroll
      for (int c = 0; c < T::kRuns; ++c) mixed.runs[r][c] = mixed.runs[r][c] * unit;
      if (T::lane() == 0 && T::row(r) < queries.count) {
        job.stats[stat + r] = top[r];
        job.stats[int64_t{job.heads} * job.rows + stat + r] = unit;
      }
    }
    T::write(job.out, queries, mixed);
  }
}

// A block takes a whole segment of one key head, a tile of keys at a time, so no score is computed twice.
// d_k and d_v are summed in registers. Past the first tile of keys, a thread adds to the d_q that it wrote.
template <int Width>
__global__ void __launch_bounds__(kTileThreads, 2) attend_backward(AttentionBackward job) {
  using T = Tile<Width>;
  __shared__ typename T::Vectors q, k, v, d_out;
  __shared__ typename T::Weights weights_by_query, d_scores_by_query, d_scores_by_key;

  const int key_head = blockIdx.x % job.key_heads, sharing = job.heads / job.key_heads;
  const int first_head = key_head * sharing, end_head = first_head + sharing;
  const Segment segment(job, blockIdx.x / job.key_heads);
  if (job.mend && segment.suits_a_library()) return;
  for (int head = first_head; head < end_head; ++head) {
    T::fill(job.d_q, {segment.first_blind, segment.blind, head, job.head_dim}, *job.fill);
  }
  if (segment.len_q == 0) {
    T::fill(job.d_k, {segment.first_k, segment.len_k, key_head, job.head_dim}, *job.fill);
    T::fill(job.d_v, {segment.first_k, segment.len_k, key_head, job.head_dim}, *job.fill);
    return;
  }

  for (int key = 0; key < segment.len_k; key += T::kSize) {
    const typename T::Place keys{segment.first_k + key, segment.len_k - key, key_head, job.head_dim};
    const typename T::Part own_k = T::fetch(job.k, keys), own_v = T::fetch(job.v, keys);
    T::share(k, own_k);
    T::share(v, own_v);
    typename T::Part d_k{}, d_v{};
    // Tiles begin where they did in the forward pass, since the masks are drawn by tile.
    const int earliest = job.causal ? max(key + segment.len_q - segment.len_k, 0) / T::kSize * T::kSize : 0;

    for (int head = first_head; head < end_head; ++head) {
      for (int start = earliest; start < segment.len_q; start += T::kSize) {
        const typename T::Place queries{segment.first_q + start, segment.len_q - start, head, job.head_dim};
        const int64_t stat = int64_t{head} * job.rows + queries.first + T::row(0);
        const typename T::Part own_q = T::fetch(job.q, queries), out = T::fetch(job.out, queries);
        const typename T::Part upstream = T::fetch(job.d_out, queries);
        float top[T::kRows], unit[T::kRows], along_out[T::kRows] = {};
#pragma unroll
        for (int r = 0; r < T::kRows; ++r) {
          const bool inside = T::row(r) < queries.count;
          top[r] = inside ? job.stats[stat + r] : 0.f;
          unit[r] = inside ? job.stats[int64_t{job.heads} * job.rows + stat + r] : 0.f;
        }
        T::for_each_run([&](int r, int c) { along_out[r] += sum(upstream.runs[r][c] * out.runs[r][c]); });
        T::share(q, own_q);
        T::share(d_out, upstream);
        __syncthreads();

        // Even a warp that sees no key here writes its zeros, for the sums over the queries.
        if (T::first_row_of_warp() < queries.count) {
          const int seen = keys_of_warp<T>(segment, start, key);
          typename T::Part d_q = key > 0 ? T::fetch(job.d_q, queries) : typename T::Part{};
          typename T::Scores weights = masked_scores<T>(job, segment, start, key, q, k, seen);
          typename T::Scores d_scores = T::dots(d_out, v, seen, job.head_dim);
          const unsigned mask = draw_mask(job.dropout, stat, key + T::lane());
#pragma unroll
          for (int r = 0; r < T::kRows; ++r) {
            const float along = across_lanes<kLanes>(along_out[r], Sum{});
#pragma unroll
            for (int c = 0; c < T::kKeys; ++c) {
              const int element = r * T::kKeys + c;
              const float p = expf(weights.of[r][c] - top[r]) * unit[r];
              const float d_p = dropped(d_scores.of[r][c], mask, element, job.dropout.scale);
              weights.of[r][c] = dropped(p, mask, element, job.dropout.scale);
              d_scores.of[r][c] = p * (d_p - along) * job.scale;
            }
          }
          T::share_by_query(weights_by_query, weights);
          T::share_by_query(d_scores_by_query, d_scores);
          T::share_by_key(d_scores_by_key, d_scores);
          __syncwarp();
          T::mix(d_q, d_scores_by_key, k, seen);
          T::write(job.d_q, queries, d_q);
        }
        __syncthreads();

        if (T::first_row_of_warp() < keys.count) {
          T::mix(d_v, weights_by_query, d_out, min(queries.count, T::kSize));
          T::mix(d_k, d_scores_by_query, q, min(queries.count, T::kSize));
        }
        __syncthreads();
      }
    }
    T::write(job.d_k, keys, d_k);
    T::write(job.d_v, keys, d_v);
  }
}

// Calls `with` on the narrowest tile that holds a head.
template <class With>
void choose_width(int head_dim, With with) {
  if (head_dim <= 64) return with(std::integral_constant<int, 64>{});
  if (head_dim <= 128) return with(std::integral_constant<int, 128>{});
  with(std::integral_constant<int, kWidestHead>{});
}

}  // namespace

// Segments go on the grid's first axis, the only one that holds more than 65,535.
void launch(const Attention& job, cudaStream_t stream) {
  choose_width(job.head_dim, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    const int splits = std::clamp(ceil_div(job.longest_q, Tile<kWidth>::kSize), 1, kMostSplits);
    run(attend<kWidth>, dim3((job.segments + 1) * job.heads, splits), kTileThreads, stream, job);
  });
}

void launch(const AttentionBackward& job, cudaStream_t stream) {
  choose_width(job.head_dim, [&](auto width) {
    run(attend_backward<decltype(width)::value>, (job.segments + 1) * job.key_heads, kTileThreads, stream,
        job);
  });
}

}  // namespace cfe
