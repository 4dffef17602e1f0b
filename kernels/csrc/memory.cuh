// Four columns at a time, between memory of any floating-point type and float32 registers.
//
// Kernels are compiled twice. `Packed` is what a Pascal card trains in: float32, 16 bytes to an access.
// The other build takes any type, width and alignment, an element at a time.
// A row is given by its `start`, in elements: Pascal takes a dozen instructions to multiply 64 bits.
#pragma once

#include <cuda_fp16.h>

#include <cmath>

#include "jobs.h"

namespace cfe {

template <int N>
struct alignas(4 * N) Floats {
  float values[N];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};
using Four = Floats<4>;

__device__ inline Four four(float x) { return {x, x, x, x}; }
__device__ inline float sum(Four a) { return (a[0] + a[1]) + (a[2] + a[3]); }
__device__ inline float highest(Four a) { return fmaxf(fmaxf(a[0], a[1]), fmaxf(a[2], a[3])); }
__device__ inline Four operator+(Four a, Four b) {
  return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
}
__device__ inline Four operator-(Four a, Four b) {
  return {a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]};
}
__device__ inline Four operator*(Four a, Four b) {
  return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
}
__device__ inline Four operator*(Four a, float b) { return a * four(b); }
__device__ inline void operator+=(Four& a, Four b) { a = a + b; }

template <class... Arrays>
bool are_packed(const Arrays&... arrays) {
  auto is_packed = [](const Array& x) {
    return x.type == Type::float32 && reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && x.stride % 4 == 0;
  };
  return ((!arrays.data || is_packed(arrays)) && ...);
}

__device__ inline float load_one(const Array& x, int64_t start, int column) {
  const int64_t index = start + column;
  if (x.type == Type::float32) return static_cast<const float*>(x.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(x.data)[index];
  return x.type == Type::float16 ? __half2float(__ushort_as_half(bits))
                                 : __uint_as_float(uint32_t{bits} << 16);
}

// To the nearest, and ties to even. Pascal has no instruction for it.
__device__ inline uint16_t bfloat16_bits(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ inline void store_one(const Array& x, int64_t start, int column, float value) {
  const int64_t index = start + column;
  if (x.type == Type::float32) {
    static_cast<float*>(x.data)[index] = value;
  } else {
    static_cast<uint16_t*>(x.data)[index] =
        x.type == Type::float16 ? __half_as_ushort(__float2half_rn(value)) : bfloat16_bits(value);
  }
}

__device__ inline Four& packed_at(const Array& x, int64_t start, int column) {
  return *reinterpret_cast<Four*>(static_cast<float*>(x.data) + start + column);
}

// Zeros from column `end` on, and for an absent array. If `Packed`, `end` is a multiple of 4.
template <bool Packed>
__device__ Four load(const Array& x, int64_t start, int column, int end) {
  Four values{};
  if (!x.data || column >= end) return values;
  if constexpr (Packed) {
    values = packed_at(x, start, column);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < end) values[i] = load_one(x, start, column + i);
    }
  }
  return values;
}

template <bool Packed>
__device__ void store(const Array& x, int64_t start, int column, int end, Four values) {
  if (!x.data || column >= end) return;
  if constexpr (Packed) {
    packed_at(x, start, column) = values;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < end) store_one(x, start, column + i, values[i]);
    }
  }
}

}  // namespace cfe
