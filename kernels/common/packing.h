// The arithmetic of the packed forms, which abnkit/ops/packing.py describes.
#pragma once

#include <cstring>
#include <type_traits>
#include <variant>

#include "steps.h"

namespace abnkit {

constexpr int kOctet = 8;

// A forward that packs, a rebuild from codes, or a backward from either packed form.
using Packing = std::variant<Forward, Backward>;

ABN_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

ABN_INLINE float float_from(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// An octet's scale is a float32 cut to three bits of mantissa, so its bits count eighths of an
// octave. Between these two bytes a step is one eighth, and outside them it is a whole octave.
constexpr int kFineFrom = 80, kFineTo = 176;
constexpr int kScaleBias = (127 - 4) * 8 - kFineFrom;  // kFineFrom stands for 2^-4
constexpr float kLargestScale = 0x1p87f;

ABN_INLINE int fine_part(int byte) { return at_most(at_least(byte, kFineFrom), kFineTo); }

ABN_INLINE float scale_of(int byte) {
  return float_from(uint32_t(8 * byte - 7 * fine_part(byte) + kScaleBias) << 20);
}

// Of the least scale that covers `largest`, which is at most kLargestScale.
ABN_INLINE int scale_byte(float largest) {
  const int eighths = int((bits_of(largest) + 0xfffff) >> 20) - kScaleBias;
  return at_least(eighths + 7 * fine_part(eighths) + 7, 0) / 8;
}

ABN_INLINE bool has_kink(Activation kind) {
  return kind == Activation::LeakyRelu || kind == Activation::Elu || kind == Activation::Relu ||
         kind == Activation::Relu6 || kind == Activation::Hardswish;
}

// Whether the side of the kink is all that backward needs of the activation.
ABN_INLINE bool side_gives_slope(Activation kind) {
  return kind == Activation::LeakyRelu || kind == Activation::Relu || kind == Activation::Relu6;
}

// The code of 0. The codes from 1 to twice this, less 1, cover the scale either way.
ABN_INLINE int zero_code(Activation kind) { return has_kink(kind) ? 64 : 128; }

// The side: whether y is off the piece that passes the gradient on.
template <class Act, class V>
ABN_INLINE auto is_off(const Act&, V y) {
  return y <= V(0);
}

template <class V>
ABN_INLINE auto is_off(const Relu6<V>&, V y) {
  return decltype(y <= y)((y <= V(0)) | (y >= V(6)));
}

template <class V>
ABN_INLINE auto is_off(const Hardswish<V>&, V y) {
  return decltype(y <= y)((y <= V(-3)) | (y >= V(3)));
}

// The gradient before the activation. `y` is approximate, so it must not choose the side.
template <template <class> class Act, class V, class Mask>
ABN_INLINE V backward_on_side(const Act<V>& act, Mask off, V y, V grad) {
  using M = Math<V>;
  if constexpr (std::is_same_v<Act<V>, Relu<V>> || std::is_same_v<Act<V>, Relu6<V>>) {
    return M::select(off, V(0), grad);
  } else if constexpr (std::is_same_v<Act<V>, LeakyRelu<V>>) {
    return M::select(off, grad * act.slope, grad);
  } else if constexpr (std::is_same_v<Act<V>, Elu<V>>) {
    return M::select(off, act.backward(at_most(y, V(0)), grad), grad);
  } else if constexpr (std::is_same_v<Act<V>, Hardswish<V>>) {
    return M::select(off, M::select(y > V(0), grad, V(0)), act.ramp(y, grad));
  } else {
    return act.backward(y, grad);
  }
}

// Forward's coefficients, with the Normaliser in the two fields that forward has no use for.
ABN_INLINE Coefficients<float> packing_coefficients(const Channel& channel) {
  Coefficients<float> coefficients = forward_coefficients<float>(channel);
  const Normaliser normal = normaliser<float>(channel, 0);
  coefficients.tilt = float(normal.gain);
  coefficients.offset = float(normal.level);
  return coefficients;
}

template <class V>
ABN_INLINE V normalised(V x, const Coefficients<V>& packing) {
  return Math<V>::fma(x - packing.centre, packing.tilt, packing.offset);
}

// `channel` has the recovery_coefficients of a kNormalised slot.
template <class V>
ABN_INLINE V pre_activation_of_normalised(V value, V residual, const Coefficients<V>& channel) {
  return Math<V>::fma(value, channel.centre, channel.shift) + residual;
}

}  // namespace abnkit
