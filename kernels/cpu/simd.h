// Loads and stores that widen 16-bit values to float32 lanes, over at::vec.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <type_traits>

#include "../common/math.h"

namespace abnkit {

template <class A>
ABN_INLINE at::vec::Vectorized<A> inline_exp(at::vec::Vectorized<A> x) {
  return x.exp();
}

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
// A call of the library's exp spills every register, and was most of a SiLU's time. This one is
// within 2 ulp, passes NaN on and overflows to infinity. It gives 0 below 2e-38.
ABN_INLINE at::vec::Vectorized<float> inline_exp(at::vec::Vectorized<float> x) {
  using V = at::vec::Vectorized<float>;
  using Bits = at::vec::Vectorized<int32_t>;
  // exp(x) = 2^(n - 1) * 2 exp(r). Adding `rounder` leaves the first's exponent in the lowest bits.
  const V rounder(0x1.8p23f + 126);
  x = at::vec::clamp(x, V(-87.5f), V(89));
  const V rounded = at::vec::fmadd(x, V(1.44269504f), rounder), n = rounded - rounder;
  const V r = at::vec::fmadd(n, V(2.12194440e-4f), at::vec::fmadd(n, V(-0.693359375f), x));
  V series = at::vec::fmadd(V(0.00276292041f), r, V(0.0167374309f));
  series = at::vec::fmadd(at::vec::fmadd(series, r, V(0.0833367758f)), r, V(0.333330413f));
  series = at::vec::fmadd(at::vec::fmadd(series, r, V(0.999999869f)), r, V(2));
  return at::vec::fmadd(series, r, V(2)) * at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << Bits(23));
}
#endif

template <class A>
struct Math<at::vec::Vectorized<A>> {
  using Scalar = A;
  using V = at::vec::Vectorized<A>;
  static ABN_INLINE V select(V mask, V yes, V no) { return V::blendv(no, yes, mask); }
  static ABN_INLINE V fma(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  static ABN_INLINE V exp(V x) { return inline_exp(x); }
  static ABN_INLINE V expm1(V x) { return x.expm1(); }
  static ABN_INLINE V log1p(V x) { return x.log1p(); }
  static ABN_INLINE V erfc(V x) { return x.erfc(); }
};

#ifdef CPU_CAPABILITY_AVX512
// at::vec turns each comparison's mask into a vector, and back again to select by it.
template <>
struct Compare<at::vec::Vectorized<float>> {
  using V = at::vec::Vectorized<float>;
  static ABN_INLINE V if_positive(V x, V yes, V no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(x, V(0), _CMP_GT_OQ), no, yes);
  }
  static ABN_INLINE V unless_nonpositive(V x, V value) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, V(0), _CMP_NLE_UQ), value);
  }
  // Given a NaN, these return their second operand.
  static ABN_INLINE V at_least(V x, V low) { return _mm512_max_ps(low, x); }
  static ABN_INLINE V at_most(V x, V high) { return _mm512_min_ps(high, x); }
};
#endif

namespace cpu {

// The type that arithmetic on a stored T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
using Vec = at::vec::Vectorized<Wide<T>>;

template <class T>
constexpr int64_t kLanes = Vec<T>::size();

template <class T>
ABN_INLINE Vec<T> load_wide(const T* from) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    return Vec<T>::loadu(from);
  } else {
    Vec<T> wide;
    at::vec::load_to_float(from, wide);
    return wide;
  }
}

#ifdef CPU_CAPABILITY_AVX512
template <class T>
ABN_INLINE __m256i narrowed(__m512 value) {
  if constexpr (std::is_same_v<T, c10::Half>) {
    return _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  } else {
    // To nearest even. A NaN is not rounded, since the carry could make it a number; as the result
    // of arithmetic it is quiet, so its upper half is a NaN too.
    const __m512i bits = _mm512_castps_si512(value);
    const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i half =
        _mm512_mask_blend_epi32(odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    const __m512i rounded =
        _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q), bits, half);
    return _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16));
  }
}
#endif

template <class T>
ABN_INLINE void store_narrow(T* to, Vec<T> value) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    value.store(to);
  } else {
#ifdef CPU_CAPABILITY_AVX512
    // A masked store of half a vector would stall the next load, when working in place.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrowed<T>(value));
#else
    at::vec::convert<T>(value).store(to, kLanes<T>);
#endif
  }
}

}  // namespace cpu
}  // namespace abnkit
