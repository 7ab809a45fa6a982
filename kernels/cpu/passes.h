// The passes over an activation. Each turns one vector of inputs into terms to add up
// (kSums > 0) or into values to store (kSums == 0). loops.h moves them over memory.
#pragma once

#include <array>

#include "../common/prelu.h"

namespace abnkit::cpu {

constexpr int kMostSums = 3;

template <class V>
struct Inputs {
  V source, residual, grad, kept;
};

template <class V>
using Results = std::array<V, kMostSums>;

// Which tensor backward starts from. Mixed is the output, but the input for kept channels.
enum class Source { Input, Output, Mixed };

struct Settings {
  double param = 1;
  bool training = true;
};

template <class V>
struct Survey {
  static constexpr int kSums = 3;
  static constexpr bool kReadsGrad = false, kReadsKept = false;

  explicit Survey(const Settings&) {}
  ABN_INLINE Results<V> operator()(const Inputs<V>& in, const Coefficients<V>& channel) const {
    const V deviation = in.source - channel.centre;
    return {deviation, deviation * deviation, in.residual * in.residual};
  }
};

template <class V>
struct EluSaturation {
  static constexpr int kSums = 1;
  static constexpr bool kReadsGrad = false, kReadsKept = false;

  explicit EluSaturation(const Settings&) {}
  ABN_INLINE Results<V> operator()(const Inputs<V>& in, const Coefficients<V>& channel) const {
    const V saturation = Elu<V>::saturation(pre_activation(in.source, in.residual, channel));
    return {saturation * saturation};
  }
};

template <class V, class Act>
struct Normalise {
  static constexpr int kSums = 0;
  static constexpr bool kReadsGrad = false, kReadsKept = false;
  Act act;

  explicit Normalise(const Settings& settings) : act(settings.param) {}
  ABN_INLINE Results<V> operator()(const Inputs<V>& in, const Coefficients<V>& channel) const {
    return {for_channel(act, channel).value(pre_activation(in.source, in.residual, channel))};
  }
};

template <Source kSource, class V, class Act>
ABN_INLINE Recovered<V> recover(const Inputs<V>& in, const Coefficients<V>& channel,
                                const Act& act) {
  if constexpr (kSource == Source::Input) {
    return from_input(in.source, in.residual, in.grad, channel, for_channel(act, channel));
  } else if constexpr (kSource == Source::Output) {
    return from_output(in.source, in.residual, in.grad, channel, act);
  } else {
    const Recovered<V> kept = from_input(in.kept, in.residual, in.grad, channel, act);
    const Recovered<V> inverted = from_output(in.source, in.residual, in.grad, channel, act);
    const V is_kept = channel.kept > V(0);
    return {Math<V>::select(is_kept, kept.centred, inverted.centred),
            Math<V>::select(is_kept, kept.grad_y, inverted.grad_y)};
  }
}

template <class V, class Act, Source kSource>
struct BackwardSums {
  static constexpr int kSums = kIsPrelu<V, Act> ? 3 : 2;
  static constexpr bool kReadsGrad = true, kReadsKept = kSource == Source::Mixed;
  Act act;

  explicit BackwardSums(const Settings& settings) : act(settings.param) {}
  ABN_INLINE Results<V> operator()(const Inputs<V>& in, const Coefficients<V>& channel) const {
    const Recovered<V> element = recover<kSource>(in, channel, act);
    Results<V> terms{element.grad_y, element.grad_y * element.centred};
    if constexpr (kIsPrelu<V, Act>) {
      terms[2] = Act::slope_gradient(pre_activation(in.source, in.residual, channel), in.grad);
    }
    return terms;
  }
};

template <class V, class Act, Source kSource>
struct BackwardApply {
  static constexpr int kSums = 0;
  static constexpr bool kReadsGrad = true, kReadsKept = kSource == Source::Mixed;
  Act act;
  bool training;

  explicit BackwardApply(const Settings& settings)
      : act(settings.param), training(settings.training) {}
  ABN_INLINE Results<V> operator()(const Inputs<V>& in, const Coefficients<V>& channel) const {
    const Recovered<V> element = recover<kSource>(in, channel, act);
    return {input_gradient(element, channel, training), element.grad_y};
  }
};

}  // namespace abnkit::cpu
