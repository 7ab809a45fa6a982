// Group and instance norms. Each sample, or each group of a planar one, is finished while it is in
// cache.
#pragma once

#include <vector>

#include "../common/groups.h"
#include "forward.h"

namespace abnkit::cpu {

template <class T, template <class, class> class Pass>
Loops<T> group_loops(const Groups& groups) {
  using V = Vec<T>;
  if (groups.prelu) return loops_of<T, Pass<V, Prelu<V>>>();
  return with_activation<V>(groups.layer.activation, 1,
                            [](auto act) { return loops_of<T, Pass<V, decltype(act)>>(); });
}

// One slab, and what the passes over it need.
template <class T, class Walker>
class Slab {
 public:
  Slab(const Groups& groups, const Walker& walker, int64_t index)
      : groups_(groups),
        shape_(groups.layer.shape),
        walker_(walker),
        first_(index * shape_.channels),
        start_(index * shape_.numel()),
        coefficients_(shape_.channels),
        sums_(shape_.channels) {}

  void forward(const GroupForward& problem) {
    const Streams<T> streams =
        Streams<T>{static_cast<const T*>(problem.x), static_cast<const T*>(problem.residual),
                   nullptr, static_cast<T*>(problem.out)}
            .advanced(start_);
    const Job<T> normalise = job(group_loops<T, Normalise>(groups_), streams);
    Surveyor<T, Walker> surveyor(walker_, shape_, streams.source, nullptr);
    walker_.for_each_group([&](Range range) {
      if (!problem.rebuilds) {
        surveyor.measure(range);
        for_each_group(range, [&](Range group, Column at) {
          const double centre = surveyor.moments(group.begin).mean;
          GroupMoments total{};
          for (int64_t c = group.begin; c < group.end; ++c) {
            const Moments column = surveyor.moments(c);
            total.add(column.count, column.mean - centre, 0, column.m2);
          }
          store_statistics(problem, at.group, centre, total);
        });
      }
      if (!problem.out) return;
      load_coefficients(range);
      walker_.run(normalise, range);
    });
  }

  // Leaves each column's share of the parameters' gradients in `columns`.
  void backward(const GroupBackward& problem, ParameterSums* columns) {
    Streams<T> streams{static_cast<const T*>(problem.x), static_cast<const T*>(problem.residual),
                       static_cast<const T*>(problem.grad)};
    const Job<T> sum = job(group_loops<T, SumsFromInput>(groups_), streams.advanced(start_));
    streams.out = static_cast<T*>(problem.grad_x);
    streams.grad_residual = static_cast<T*>(problem.grad_residual);
    const Job<T> apply = job(group_loops<T, ApplyFromInput>(groups_), streams.advanced(start_));
    walker_.for_each_group([&](Range range) {
      load_coefficients(range);
      if (problem.needs_sums()) {
        walker_.run(sum, range);
        for_each_group(range, [&](Range group, Column at) { merge_sums(group, at, columns); });
      }
      if (problem.needs_apply()) walker_.run(apply, range);
    });
  }

 private:
  using A = Wide<T>;
  template <class V, class Act>
  using SumsFromInput = BackwardSums<V, Act, Source::Input>;
  template <class V, class Act>
  using ApplyFromInput = BackwardApply<V, Act, Source::Input>;

  Job<T> job(const Loops<T>& loops, const Streams<T>& streams) {
    const Settings settings{groups_.layer.param, groups_.layer.training};
    return {loops, settings, streams, coefficients_.data(), sums_.data(), {}};
  }

  // Hands `visit` each group's channels in this slab, and the place of its first column.
  template <class Visit>
  void for_each_group(Range range, const Visit& visit) const {
    for (int64_t c = range.begin; c < range.end; c += groups_.size) {
      visit(Range{c, c + groups_.size}, column_at(groups_, first_ + c));
    }
  }

  void load_coefficients(Range range) {
    for_each_group(range, [&](Range group, Column at) {
      for (int64_t c = group.begin; c < group.end; ++c, ++at.channel) {
        coefficients_[c] = column_coefficients<A>(groups_, at);
      }
    });
  }

  void merge_sums(Range group, Column at, ParameterSums* columns) {
    ParameterSums weighted{};
    for (int64_t c = group.begin; c < group.end; ++c, ++at.channel) {
      const Channel channel = channel_at(groups_, at);
      columns[first_ + c] = column_sums<A>(channel, sums_[c][0], sums_[c][1], sums_[c][2]);
      weighted.add(columns[first_ + c], channel.weight);
    }
    const Coefficients<A> shared = through_statistics<A>(groups_, at.group, weighted);
    for (int64_t c = group.begin; c < group.end; ++c) {
      coefficients_[c].tilt = shared.tilt;
      coefficients_[c].offset = shared.offset;
    }
  }

  const Groups groups_;
  const Shape shape_;
  const Walker& walker_;
  int64_t first_, start_;  // its first column and element
  std::vector<Coefficients<A>> coefficients_;
  std::vector<Sums> sums_;
};

template <class T, class Walker, class Visit>
void for_each_slab(const Groups& groups, const Visit& visit) {
  const Tasks tasks = divide_work(groups.slabs, groups.layer.shape.numel());
  const Walker walker(groups.layer.shape, groups.size, tasks.within);
  run_tasks(tasks.across, [&](int64_t task) {
    const Range slabs = share_of(groups.slabs, task, tasks.across);
    for (int64_t index = slabs.begin; index < slabs.end; ++index) {
      visit(Slab<T, Walker>(groups, walker, index));
    }
  });
}

}  // namespace abnkit::cpu
