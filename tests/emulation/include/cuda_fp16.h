#pragma once

#include <c10/util/Half.h>

struct __half {
  c10::Half value;
};

struct __half2 {
  c10::Half low, high;
};

inline __half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {value}; }
