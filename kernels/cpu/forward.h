// Statistics, then normalise, for each group of channels that a walker hands out.
#pragma once

#include <atomic>
#include <vector>

#include "../common/steps.h"
#include "backend.h"
#include "channel_array.h"
#include "job.h"

namespace abnkit::cpu {

// Measures the moments of x, and the mean square of the residual if there is one.
template <class T, class Walker>
class Surveyor {
 public:
  Surveyor(const Walker& walker, const Shape& shape, const T* x, const T* residual)
      : walker_(walker),
        shape_(shape),
        streams_{x, residual},
        centres_(shape.channels),
        sums_(shape.channels) {
    for (int64_t k = 0; k < kSamples; ++k) {
      // Spread over the batch and over the plane, and off the plane's edges.
      const int64_t row = shape.outer * (2 * k + 1) / (2 * kSamples);
      const int64_t place = shape.inner * (6 * k % (2 * kSamples + 1) + 1) / (2 * kSamples + 2);
      sample_offsets_[k] = row * shape.channels * shape.inner + place;
    }
  }

  // One pass sums deviations from a guess at the mean. That is as accurate as two passes if the
  // guess was within two standard deviations; if not, it runs again from the mean that it found.
  void measure(Range group) {
    if (shape_.count() == 0) return;
    const Job<T> job{
        loops_of<T, Survey<Vec<T>>>(), {}, streams_, centres_.data(), sums_.data(), {}};
    for (int64_t c = group.begin; c < group.end; ++c) centres_[c].centre = guess_mean(c);
    for (int attempt = 0;; ++attempt) {
      walker_.run(job, group);
      if (attempt == 2 || !recentre(group)) return;
    }
  }

  Moments moments(int64_t c) const {
    return shifted_moments(shape_.count(), centres_[c].centre, sums_[c][0], sums_[c][1]);
  }

  double residual_square(int64_t c) const { return sums_[c][2] / shape_.count(); }

 private:
  static constexpr int64_t kSamples = 8;

  double guess_mean(int64_t c) const {
    double sum = 0;
    for (const int64_t offset : sample_offsets_) sum += streams_.source[offset + c * shape_.inner];
    return sum / kSamples;
  }

  bool recentre(Range group) {
    bool moved = false;
    for (int64_t c = group.begin; c < group.end; ++c) {
      const Moments found = moments(c);
      if (sums_[c][1] > 5 * found.m2 && Wide<T>(found.mean) != centres_[c].centre) {
        centres_[c].centre = found.mean;
        moved = true;
      }
    }
    return moved;
  }

  const Walker& walker_;
  Shape shape_;
  Streams<T> streams_;
  int64_t sample_offsets_[kSamples];
  std::vector<Coefficients<Wide<T>>> centres_;
  std::vector<Sums> sums_;
};

template <class T, class Walker>
class ForwardRun {
 public:
  explicit ForwardRun(const Forward& problem)
      : problem_(problem),
        layer_(problem.layer),
        shape_(layer_.shape),
        walker_(shape_),
        x_(static_cast<const T*>(problem.x)),
        residual_(static_cast<const T*>(problem.residual)),
        surveyor_(walker_, shape_, x_, problem.invert ? residual_ : nullptr),
        coefficients_(shape_.channels),
        sums_(shape_.channels) {}

  void run(const AllocateKept& allocate_kept) {
    const Loops<T> loops = with_activation<V>(
        layer_.activation, 1, [](auto act) { return loops_of<T, Normalise<V, decltype(act)>>(); });
    const Job<T> normalise = job(loops, static_cast<T*>(problem_.out));

    // A group with kept channels has to wait until the kept tensor, whose size is their number,
    // exists. Every other group is finished while it is in cache.
    walker_.for_each_group([&](Range group) {
      prepare(group);
      if (problem_.out && !any_kept(group)) walker_.run(normalise, group);
    });
    const int64_t kept_channels = number_slots();
    if (kept_channels > 0) {
      copy_kept(static_cast<T*>(allocate_kept(kept_channels)), kept_channels);
      walker_.for_each_group([&](Range group) {
        if (any_kept(group)) walker_.run(normalise, group);
      });
    }
    count_batch(problem_, batch(0).count, any_skipped_);
  }

 private:
  using V = Vec<T>;

  Job<T> job(const Loops<T>& loops, T* out) {
    const Settings settings{layer_.param, layer_.training};
    return {loops, settings, {x_, residual_, nullptr, out}, coefficients_.data(), sums_.data(), {}};
  }

  Moments batch(int64_t c) const {
    if (problem_.moments) return load_moments(problem_.moments, shape_.channels, c);
    return surveyor_.moments(c);
  }

  Channel channel(int64_t c) const { return channel_at(problem_, c); }

  void prepare(Range group) {
    if (needs_survey(problem_)) surveyor_.measure(group);
    for (int64_t c = group.begin; c < group.end; ++c) {
      if (!settle_statistics<Arrays>(problem_, c, batch(c))) any_skipped_ = true;
      coefficients_[c] = forward_coefficients<Wide<T>>(channel(c));
      problem_.slots[c] = kInverted;
    }
    if (problem_.invert && shape_.count() > 0) mark_kept(group);
  }

  void mark_kept(Range group) {
    const bool saturates = layer_.activation == Activation::Elu;
    if (saturates) walker_.run(job(loops_of<T, EluSaturation<V>>(), nullptr), group);
    for (int64_t c = group.begin; c < group.end; ++c) {
      const double saturation = saturates ? sums_[c][0] / shape_.count() : 0;
      const Spread spread{batch(c), surveyor_.residual_square(c), saturation};
      if (inversion_gain(layer_, channel(c), spread) > problem_.keep_limit) problem_.slots[c] = 0;
    }
  }

  bool any_kept(Range group) const {
    return std::any_of(problem_.slots + group.begin, problem_.slots + group.end,
                       [](int32_t slot) { return slot >= 0; });
  }

  int64_t number_slots() const {
    int32_t next = 0;
    for (int64_t c = 0; c < shape_.channels; ++c) {
      if (problem_.slots[c] >= 0) problem_.slots[c] = next++;
    }
    return next;
  }

  void copy_kept(T* kept, int64_t kept_channels) const {
    std::vector<Range> runs;  // of neighbouring kept channels, in elements from a row's start
    for (int64_t c = 0; c < shape_.channels; ++c) {
      if (problem_.slots[c] < 0) continue;
      if (c == 0 || problem_.slots[c - 1] < 0) runs.push_back({c * shape_.inner, 0});
      runs.back().end = (c + 1) * shape_.inner;
    }
    const int64_t tasks = tasks_for(shape_.count() * kept_channels);
    run_tasks(tasks, [&](int64_t task) {
      const Range rows = share_of(shape_.outer, task, tasks);
      T* to = kept + rows.begin * kept_channels * shape_.inner;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const T* from = x_ + row * shape_.channels * shape_.inner;
        for (const Range& run : runs) to = std::copy(from + run.begin, from + run.end, to);
      }
    });
  }

  const Forward& problem_;
  const Layer& layer_;
  const Shape& shape_;
  Walker walker_;
  const T* x_;
  const T* residual_;
  Surveyor<T, Walker> surveyor_;
  std::vector<Coefficients<Wide<T>>> coefficients_;
  std::vector<Sums> sums_;
  std::atomic<bool> any_skipped_{false};
};

}  // namespace abnkit::cpu
