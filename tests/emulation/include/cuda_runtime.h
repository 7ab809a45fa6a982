// As much of CUDA as the kernels use, for the host compiler. src/machine.cpp runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) double2 {
  double x, y;
};

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

uint64_t shuffle_down(unsigned mask, uint64_t bits, int distance);
void exchange(unsigned long long* at, unsigned long long value);
cudaError_t opt_in(const void* kernel, int shared_bytes);
cudaError_t run(const void* kernel, const cudaLaunchConfig_t& config, void (*thread)());

}  // namespace emulation

int __syncthreads_or(int vote);
inline void __syncthreads() { __syncthreads_or(0); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fdividef(float a, float b) { return a * (1 / b); }  // rounded twice, as on a card
inline void atomicExch(unsigned long long* at, unsigned long long value) {
  emulation::exchange(at, value);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned word = 0;
  for (int k = 0; k < 4; ++k) word |= unsigned(bytes >> 8 * (choice >> 4 * k & 7) & 255) << 8 * k;
  return word;
}

template <class V>
void __stwb(V* to, V value) {
  *to = value;
}

template <class V>
V __shfl_down_sync(unsigned mask, V value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(V));
  bits = emulation::shuffle_down(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof(V));
  return value;
}

const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int value) {
  return emulation::opt_in(reinterpret_cast<const void*>(kernel), value);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  // As on a card, the arguments are copied to where the threads may read them.
  const auto call = [=] { kernel(arguments...); };
  static_assert(sizeof(call) <= 4096, "a kernel's arguments may take 4 KiB");
  alignas(16) static char copy[sizeof(call)];
  std::memcpy(copy, &call, sizeof(call));
  return emulation::run(reinterpret_cast<const void*>(kernel), *config,
                        [] { (*reinterpret_cast<const decltype(call)*>(copy))(); });
}
