// Gradient sums, then the input's gradient, for each group of channels that a walker hands out.
#pragma once

#include <vector>

#include "../common/steps.h"
#include "channel_array.h"
#include "job.h"

namespace abnkit::cpu {

template <class T, class Walker>
class BackwardRun {
 public:
  explicit BackwardRun(const Backward& problem)
      : problem_(problem),
        layer_(problem.layer),
        shape_(layer_.shape),
        walker_(shape_),
        coefficients_(shape_.channels),
        sums_(shape_.channels),
        local_(shape_.channels) {}

  void run() {
    walker_.for_each_group([&](Range group) {
      const Source source = source_of(group);
      for (int64_t c = group.begin; c < group.end; ++c) {
        coefficients_[c] = recovery_coefficients<A>(channel(c), slot_of(problem_, c));
      }
      if (needs_sums(problem_)) sum(group, source);
      if (needs_apply(problem_)) apply(group, source);
    });
  }

 private:
  using V = Vec<T>;
  using A = Wide<T>;

  // With every channel kept, the kept tensor is simply the input.
  bool all_kept() const { return problem_.kept_channels == shape_.channels; }

  Source source_of(Range group) const {
    if (!problem_.slots || all_kept()) return Source::Input;
    for (int64_t c = group.begin; c < group.end; ++c) {
      if (problem_.slots[c] >= 0) return Source::Mixed;
    }
    return Source::Output;
  }

  Channel channel(int64_t c) const { return channel_at(problem_, c); }

  template <template <class, class, Source> class Pass>
  Job<T> job(Source source, void* grad_x, void* grad_residual) {
    const Loops<T> loops = with_activation<V>(layer_.activation, 1, [source](auto act) {
      using Act = decltype(act);
      if constexpr (Act::kInvertible) {
        if (source == Source::Output) return loops_of<T, Pass<V, Act, Source::Output>>();
        if (source == Source::Mixed) return loops_of<T, Pass<V, Act, Source::Mixed>>();
      }
      return loops_of<T, Pass<V, Act, Source::Input>>();
    });
    const Streams<T> streams{
        static_cast<const T*>(all_kept() ? problem_.kept : problem_.saved),
        static_cast<const T*>(problem_.residual),
        static_cast<const T*>(problem_.grad),
        static_cast<T*>(grad_x),
        static_cast<T*>(grad_residual),
        static_cast<const T*>(source == Source::Mixed ? problem_.kept : nullptr)};
    return {loops,        {layer_.param, layer_.training},         streams, coefficients_.data(),
            sums_.data(), {problem_.slots, problem_.kept_channels}};
  }

  void sum(Range group, Source source) {
    walker_.run(job<BackwardSums>(source, nullptr, nullptr), group);
    for (int64_t c = group.begin; c < group.end; ++c) {
      local_[c] = settle_gradients<Arrays, A>(problem_, c, sums_[c][0], sums_[c][1]);
    }
  }

  void apply(Range group, Source source) {
    for (int64_t c = group.begin; layer_.training && c < group.end; ++c) {
      const GradientSums sums =
          problem_.sums ? load_sums(problem_.sums, shape_.channels, c) : local_[c];
      coefficients_[c] = gradient_coefficients<A>(channel(c), slot_of(problem_, c), sums);
    }
    walker_.run(job<BackwardApply>(source, problem_.grad_x, problem_.grad_residual), group);
  }

  const Backward& problem_;
  const Layer& layer_;
  const Shape& shape_;
  Walker walker_;
  std::vector<Coefficients<A>> coefficients_;
  std::vector<Sums> sums_;
  std::vector<GradientSums> local_;
};

}  // namespace abnkit::cpu
