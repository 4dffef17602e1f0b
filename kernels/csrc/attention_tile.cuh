// The tiles of attention, and the two products between them, on plain float32 units.
//
// A block is 8 groups of 16 lanes. A group owns a few adjacent rows of a tile. Its lanes share out those
// rows' columns in runs of four, or their keys one by one. For heads of up to 64, a tile is 32 rows and a
// thread holds 4 × 4 results or 4 × 2 scores, so that a 16-byte read of shared memory feeds 5 to 8
// multiply-adds. Wider heads get fewer rows, which keeps every tile near 8 KB.
#pragma once

#include "reduce.cuh"

namespace cfe {
namespace {

constexpr int kLanes = 16, kGroups = 8, kTileThreads = kLanes * kGroups;

template <int Width>
struct Tile {
  static constexpr int kSize = 2048 / Width;  // queries, or keys
  static constexpr int kRows = kSize / kGroups;
  static constexpr int kRuns = Width / (4 * kLanes);
  static constexpr int kKeys = (kSize + kLanes - 1) / kLanes;
  static constexpr int kWarpRows = kRows * kWarp / kLanes;

  // In shared memory. The padding moves each row on by four banks.
  using Vectors = Four[kSize][Width / 4 + 1];
  using Weights = Floats<kRows>[kSize][kGroups + 4 / kRows];  // [summed index][group][its row]

  // In registers: this thread's part.
  struct Part {
    Four runs[kRows][kRuns];
  };
  struct Scores {
    float of[kRows][kKeys];
  };

  static __device__ int lane() { return threadIdx.x % kLanes; }
  static __device__ int group() { return threadIdx.x / kLanes; }
  static __device__ int row(int r) { return group() * kRows + r; }
  static __device__ int run(int c) { return lane() + c * kLanes; }
  static __device__ int key(int c) { return lane() + c * kLanes; }
  static __device__ int first_row_of_warp() { return threadIdx.x / kWarp * kWarpRows; }

  template <class Visit>
  static __device__ void for_each_run(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kRuns; ++c) visit(r, c);
    }
  }

  // A tile in global memory: one head, from row `first` on, of which `count` rows are in the segment.
  struct Place {
    int first, count, head, head_dim;

    // Calls visit(r, c, address) for this thread's runs that are inside. The addresses take one
    // multiplication between them, since that is slow on Pascal.
    template <class Visit>
    __device__ void for_each_in(const Heads& x, Visit visit) const {
      float* vector = x.data + int64_t{first + row(0)} * x.row_stride + int64_t{head} * x.head_stride;
#pragma unroll
      for (int r = 0; r < kRows; ++r, vector += x.row_stride) {
#pragma unroll
        for (int c = 0; c < kRuns; ++c) {
          if (row(r) < count && 4 * run(c) < head_dim) visit(r, c, reinterpret_cast<Four*>(vector) + run(c));
        }
      }
    }
  };

  // Zeros past the segment, and never a neighbour's rows: 0·NaN would carry its NaN over.
  static __device__ Part fetch(const Heads& x, Place place) {
    Part part{};
    place.for_each_in(x, [&](int r, int c, Four* address) { part.runs[r][c] = *address; });
    return part;
  }

  static __device__ void write(const Heads& x, Place place, const Part& part) {
    place.for_each_in(x, [&](int r, int c, Four* address) { *address = part.runs[r][c]; });
  }

  // All `count` rows, however many tiles they make.
  static __device__ void fill(const Heads& x, Place place, float value) {
#pragma unroll 1
    for (; place.count > 0; place.first += kSize, place.count -= kSize) {
      place.for_each_in(x, [&](int, int, Four* address) { *address = four(value); });
    }
  }

  static __device__ void share(Vectors& shared, const Part& part) {
    for_each_run([&](int r, int c) { shared[row(r)][run(c)] = part.runs[r][c]; });
  }

  // scores[r][c] = a[row(r)]·b[key(c)], at least for the first `keys` keys.
  static __device__ Scores dots(const Vectors& a, const Vectors& b, int keys, int head_dim) {
    return keys > kLanes ? dots_with<kKeys>(a, b, head_dim) : dots_with<1>(a, b, head_dim);
  }

  template <int Keys>
  static __device__ Scores dots_with(const Vectors& a, const Vectors& b, int head_dim) {
    Scores scores{};
    // Each 16 columns are summed apart, which keeps a wide head as accurate as a library's product.
    for (int start = 0; 4 * start < head_dim; start += 4) {
      float partial[kRows][Keys] = {};
#pragma unroll
      for (int depth = 0; depth < 4; ++depth) {
        Four right[Keys];
#pragma unroll
        for (int c = 0; c < Keys; ++c) right[c] = b[key(c) % kSize][start + depth];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const Four left = a[row(r)][start + depth];
#pragma unroll
          for (int i = 0; i < 4 * Keys; ++i) partial[r][i / 4] += left[i % 4] * right[i / 4][i % 4];
        }
      }
#pragma unroll
      for (int i = 0; i < kRows * Keys; ++i) scores.of[i / Keys][i % Keys] += partial[i / Keys][i % Keys];
    }
    return scores;
  }

  // total[r] += Σ weights[j][row(r)]·vectors[j] over j < count.
  static __device__ void mix(Part& total, const Weights& weights, const Vectors& vectors, int count) {
    Part partial{};
#pragma unroll 4
    for (int j = 0; j < count; ++j) {
      const Floats<kRows> weight = weights[j][group()];
      Four vector[kRuns];
#pragma unroll
      for (int c = 0; c < kRuns; ++c) vector[c] = vectors[j][run(c)];
      for_each_run([&](int r, int c) { partial.runs[r][c] += vector[c] * weight[r]; });
    }
    for_each_run([&](int r, int c) { total.runs[r][c] += partial.runs[r][c]; });
  }

  // For a `mix` over the keys. A warp reads back only what it wrote.
  static __device__ void share_by_key(Weights& shared, const Scores& scores) {
#pragma unroll
    for (int c = 0; c < kKeys; ++c) {
      Floats<kRows> column;
#pragma unroll
      for (int r = 0; r < kRows; ++r) column[r] = scores.of[r][c];
      if (key(c) < kSize) shared[key(c)][group()] = column;
    }
  }

  // For a `mix` over the queries.
  static __device__ void share_by_query(Weights& shared, const Scores& scores) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kKeys; ++c) {
        if (key(c) < kSize) shared[row(r)][key(c) / kRows][key(c) % kRows] = scores.of[r][c];
      }
    }
  }
};

}  // namespace
}  // namespace cfe
