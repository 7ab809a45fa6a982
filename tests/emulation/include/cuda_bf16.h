#pragma once

#include <c10/util/BFloat16.h>

struct __nv_bfloat16 {
  c10::BFloat16 value;
};

struct __nv_bfloat162 {
  c10::BFloat16 low, high;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) { return {low, high}; }
inline float __bfloat162float(__nv_bfloat16 half) { return half.value; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {value}; }
