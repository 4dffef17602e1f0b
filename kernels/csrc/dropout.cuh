// Dropout masks from a seed: Philox4x32-10 (Salmon et al., 2011), at 16 random bits an element.
#pragma once

#include "jobs.h"

namespace cfe {

// Eight draws, as a mask: bit i keeps the thread's element i. Any two (row, place) are independent.
__device__ inline unsigned draw_mask(const Dropout& dropout, int64_t row, int place) {
  if (!dropout.seed) return 0xff;
  const uint64_t seed = *dropout.seed;
  uint32_t key0 = seed, key1 = seed >> 32;
  uint32_t a = place, b = 0, c = row, d = row >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t left = uint64_t{0xd2511f53} * a, right = uint64_t{0xcd9e8d57} * c;
    a = uint32_t(right >> 32) ^ b ^ key0;
    c = uint32_t(left >> 32) ^ d ^ key1;
    b = right, d = left;
    key0 += 0x9e3779b9, key1 += 0xbb67ae85;
  }
  const uint32_t words[] = {a, b, c, d};
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) mask |= (int(words[i / 2] >> i % 2 * 16 & 0xffff) >= dropout.threshold) << i;
  return mask;
}

__device__ inline float dropped(float value, unsigned mask, int element, float scale) {
  return mask >> element & 1 ? value * scale : 0.f;
}

}  // namespace cfe
