// PReLU: a leaky ReLU whose slope is one of a channel's coefficients, and has a gradient.
#pragma once

#include <type_traits>

#include "element.h"

namespace abnkit {

template <class V>
struct Prelu {
  static constexpr bool kInvertible = false;
  V slope;

  ABN_INLINE explicit Prelu(V slope) : slope(slope) {}
  ABN_INLINE V value(V y) const { return Compare<V>::if_positive(y, y, y * slope); }
  ABN_INLINE V backward(V y, V grad) const {
    return Compare<V>::if_positive(y, grad, grad * slope);
  }
  static ABN_INLINE V slope_gradient(V y, V grad) {
    return Compare<V>::if_positive(y, V(0), grad * y);
  }
};

template <class V, class Act>
constexpr bool kIsPrelu = std::is_same_v<Act, Prelu<V>>;

// The activation of one channel.
template <class V, class Act>
ABN_INLINE Act for_channel(const Act& act, [[maybe_unused]] const Coefficients<V>& channel) {
  if constexpr (kIsPrelu<V, Act>) {
    return Act(channel.slope);
  } else {
    return act;
  }
}

}  // namespace abnkit
