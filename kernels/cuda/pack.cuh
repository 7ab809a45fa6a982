// Sixteen bytes of any dtype, and per-channel arrays of any dtype.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "plan.h"

#define ABN_DEVICE __device__ __forceinline__
// Left to choose how many blocks share a multiprocessor, the compiler spills to fit one more.
#define ABN_KERNEL(resident_blocks) __global__ void __launch_bounds__(kThreads, resident_blocks)

namespace abnkit::cuda {

// The type that arithmetic on a stored T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

ABN_DEVICE double widen(double value) { return value; }
ABN_DEVICE float widen(float value) { return value; }
ABN_DEVICE float widen(__half value) { return __half2float(value); }
ABN_DEVICE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
ABN_DEVICE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

struct TwoPacks {
  uint4 low, high;
};

// Held as words, so that 16-bit values take half a register each while a load is in flight.
// The packed forms go by octets, which are two packs of float32, or half a pack of codes.
template <class T, int kCount = kPackBytes / sizeof(T)>
struct Pack {
  static constexpr int kSize = kCount;
  static constexpr unsigned kWhole = (1u << kSize) - 1;
  using Bits =
      std::conditional_t<kSize * sizeof(T) == kPackBytes, uint4,
                         std::conditional_t<(kSize * sizeof(T) < kPackBytes), uint2, TwoPacks>>;
  Bits bits;

  template <class Part = T>
  ABN_DEVICE Part raw(int e) const {
    Part value;
    memcpy(&value, reinterpret_cast<const char*>(&bits) + e * sizeof(Part), sizeof(Part));
    return value;
  }
  template <class Part>
  ABN_DEVICE void set_raw(int e, Part value) {
    memcpy(reinterpret_cast<char*>(&bits) + e * sizeof(Part), &value, sizeof(Part));
  }
  // For an `e` that is known only at run time, with which set_raw would put the pack in memory.
  ABN_DEVICE void replace(int e, T value) {
#pragma unroll
    for (int k = 0; k < kSize; ++k) set_raw(k, k == e ? value : raw(k));
  }
  ABN_DEVICE Wide<T> operator[](int e) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // one instruction, where widen takes two
      const unsigned pair = raw<unsigned>(e / 2);
      return __uint_as_float(e % 2 ? pair & 0xffff0000u : pair << 16);
    } else {
      return widen(raw(e));
    }
  }
  ABN_DEVICE void set(int e, Wide<T> value) { set_raw(e, narrow<T>(value)); }

  // Of value(0), value(1) and so on. One instruction rounds two 16-bit values.
  template <class Value>
  static ABN_DEVICE Pack of(const Value& value) {
    Pack pack;
#pragma unroll
    for (int e = 0; e < kSize; e += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        pack.set_raw(e / 2, __floats2half2_rn(value(e), value(e + 1)));
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        pack.set_raw(e / 2, __floats2bfloat162_rn(value(e), value(e + 1)));
      } else {
        pack.set(e, value(e));
        pack.set(e + 1, value(e + 1));
      }
    }
    return pack;
  }
};

ABN_DEVICE bool has(unsigned mask, int e) { return (mask >> e) & 1; }

// nvcc splits some plain stores of a vector into its words. It leaves these whole.
ABN_DEVICE void store_bits(void* to, uint2 bits) { __stwb(static_cast<uint2*>(to), bits); }
ABN_DEVICE void store_bits(void* to, uint4 bits) { __stwb(static_cast<uint4*>(to), bits); }
ABN_DEVICE void store_bits(void* to, const TwoPacks& bits) {
  store_bits(to, bits.low);
  store_bits(static_cast<uint4*>(to) + 1, bits.high);
}

template <class P>
ABN_DEVICE bool moves_whole(const void* address, unsigned valid) {
  return valid == P::kWhole && reinterpret_cast<uintptr_t>(address) % alignof(P) == 0;
}

// Elements outside `valid` are not touched, and read as 0.
template <class T, int kCount = Pack<T>::kSize>
ABN_DEVICE Pack<T, kCount> load_pack(const T* from, unsigned valid) {
  using P = Pack<T, kCount>;
  if (moves_whole<P>(from, valid)) return {*reinterpret_cast<const typename P::Bits*>(from)};
  P pack{};
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    if (has(valid, e)) pack.set_raw(e, from[e]);
  }
  return pack;
}

template <class T, int kCount>
ABN_DEVICE void store_pack(T* to, unsigned valid, const Pack<T, kCount>& pack) {
  if (moves_whole<Pack<T, kCount>>(to, valid)) return store_bits(to, pack.bits);
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    if (has(valid, e)) to[e] = pack.raw(e);
  }
}

struct Arrays {
  static ABN_DEVICE double get(const ChannelArray& array, int64_t c, double absent = 0) {
    if (!array.data) return absent;
    const int64_t at = c * array.stride;
    switch (array.dtype) {
      case DType::Float64: return static_cast<const double*>(array.data)[at];
      case DType::Float32: return static_cast<const float*>(array.data)[at];
      case DType::Float16: return widen(static_cast<const __half*>(array.data)[at]);
      default: return widen(static_cast<const __nv_bfloat16*>(array.data)[at]);
    }
  }

  static ABN_DEVICE void set(const ChannelArray& array, int64_t c, double value) {
    if (!array.data) return;
    const int64_t at = c * array.stride;
    switch (array.dtype) {
      case DType::Float64: return put<double>(array.data, at, value);
      case DType::Float32: return put<float>(array.data, at, value);
      case DType::Float16: return put<__half>(array.data, at, value);
      default: return put<__nv_bfloat16>(array.data, at, value);
    }
  }

  template <class T>
  static ABN_DEVICE void put(void* data, int64_t at, double value) {
    static_cast<T*>(data)[at] = narrow<T>(Wide<T>(value));
  }
};

}  // namespace abnkit::cuda
