// The forward and backward formulas for one element, given its channel's coefficients.
#pragma once

#include "activations.h"

namespace abnkit {

// Worked out once a channel, in float64, by channel.h.
template <class V>
struct Coefficients {
  V centre;  // taken off first, so that a large mean (or bias, when inverting) cancels exactly
  V scale;   // weight * inv_std
  V shift;   // bias, less the part of the mean that `centre` could not hold
  V tilt;    // grad_x = scale * grad_y + tilt * centred + offset
  V offset;
  V kept;  // 1 where an inverting layer kept this channel's input
  V slope;  // a PReLU's
};

// y = weight * (x - mean) * inv_std + bias + residual
template <class V>
ABN_INLINE V pre_activation(V x, V residual, const Coefficients<V>& channel) {
  return Math<V>::fma(x - channel.centre, channel.scale, channel.shift) + residual;
}

// What backward needs of an element, whichever tensor was saved.
template <class V>
struct Recovered {
  V centred;  // an affine image of the normalised input; see Normaliser in channel.h
  V grad_y;   // the gradient before the activation, which is also the residual's
};

template <class V, class Act>
ABN_INLINE Recovered<V> from_input(V x, V residual, V grad, const Coefficients<V>& channel,
                                   const Act& act) {
  return {x - channel.centre, act.backward(pre_activation(x, residual, channel), grad)};
}

template <class V, class Act>
ABN_INLINE Recovered<V> from_output(V z, V residual, V grad, const Coefficients<V>& channel,
                                    const Act& act) {
  return {act.inverse(z) - residual - channel.centre, act.backward_from_output(z, grad)};
}

template <class V>
ABN_INLINE V input_gradient(const Recovered<V>& element, const Coefficients<V>& channel,
                            bool training) {
  if (!training) return element.grad_y * channel.scale;
  const V through_statistics = Math<V>::fma(element.centred, channel.tilt, channel.offset);
  return Math<V>::fma(element.grad_y, channel.scale, through_statistics);
}

}  // namespace abnkit
