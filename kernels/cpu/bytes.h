// Between a vector of float32 and bytes. Each takes the first `count` lanes.
#pragma once

#include <cstring>

#include "simd.h"

namespace abnkit::cpu {

using Floats = Vec<float>;
constexpr int kFloats = Floats::size();

#if defined(CPU_CAPABILITY_AVX512)

ABN_INLINE __mmask16 first_lanes(int count) { return __mmask16((1u << count) - 1); }

ABN_INLINE Floats load_bytes(const uint8_t* from, int count) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), from)));
}

ABN_INLINE void store_bytes(uint8_t* to, Floats codes, int count) {
  _mm_mask_storeu_epi8(to, first_lanes(count), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(codes)));
}

#elif defined(CPU_CAPABILITY_AVX2)

ABN_INLINE Floats load_bytes(const uint8_t* from, int count) {
  int64_t bytes = 0;
  std::memcpy(&bytes, from, count);
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)));
}

ABN_INLINE void store_bytes(uint8_t* to, Floats codes, int count) {
  const __m256i words = _mm256_cvttps_epi32(codes);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
  std::memcpy(to, &bytes, count);
}

#else

ABN_INLINE Floats load_bytes(const uint8_t* from, int count) {
  float values[kFloats] = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return Floats::loadu(values);
}

ABN_INLINE void store_bytes(uint8_t* to, Floats codes, int count) {
  float values[kFloats];
  codes.store(values);
  for (int lane = 0; lane < count; ++lane) to[lane] = uint8_t(values[lane]);
}

#endif

}  // namespace abnkit::cpu
