// Walks a planar tensor one group of channels at a time, so that later passes find it in cache.
// A BatchNorm's groups are single channels.
#pragma once

#include <vector>

#include "../common/problem.h"
#include "job.h"

namespace abnkit::cpu {

template <class T>
class PlaneWalker {
 public:
  explicit PlaneWalker(const Shape& shape, int64_t group_size = 1, int64_t most_tasks = INT64_MAX)
      : shape_(shape),
        size_(group_size),
        tasks_(divide_work(shape.channels / size_, size_ * shape.count(), most_tasks)) {}

  template <class Visit>
  void for_each_group(const Visit& visit) const {
    run_tasks(tasks_.across, [&](int64_t task) {
      const Range groups = share_of(shape_.channels / size_, task, tasks_.across);
      for (int64_t g = groups.begin; g < groups.end; ++g) visit(Range{g * size_, (g + 1) * size_});
    });
  }

  void run(const Job<T>& job, Range group) const {
    const Tasks tasks = size_ == 1 || tasks_.within == 1
                            ? Tasks{1, tasks_.within}
                            : divide_work(size_, shape_.count(), tasks_.within);
    run_tasks(tasks.across, [&](int64_t task) {
      const Range own = share_of(size_, task, tasks.across);
      for (int64_t c = group.begin + own.begin; c < group.begin + own.end; ++c) {
        job.sums[c] = run_channel(job, c, tasks.within);
      }
    });
  }

 private:
  Sums run_channel(const Job<T>& job, int64_t c, int64_t tasks) const {
    if (tasks == 1) return run_part(job, c, {0, shape_.outer}, {0, shape_.inner});
    const bool by_rows = shape_.outer % tasks == 0 || shape_.inner < 256 * tasks;
    std::vector<Sums> partial(tasks);
    run_tasks(tasks, [&](int64_t task) {
      const Range rows = by_rows ? share_of(shape_.outer, task, tasks) : Range{0, shape_.outer};
      const Range span = by_rows ? Range{0, shape_.inner} : share_of(shape_.inner, task, tasks);
      partial[task] = run_part(job, c, rows, span);
    });
    Sums total{};
    for (const Sums& sums : partial) add_sums(total, sums);
    return total;
  }

  Sums run_part(const Job<T>& job, int64_t c, Range rows, Range span) const {
    const int64_t inner = shape_.inner;
    const Tile tile{rows.size(), span.size(), shape_.channels * inner, job.kept.channels * inner};
    Streams<T> streams = job.streams.advanced(rows.begin * tile.pitch + c * inner + span.begin);
    if (streams.kept) {
      streams.kept += rows.begin * tile.kept_pitch + job.kept.slots[c] * inner + span.begin;
    }
    return job.loops.planes(job.settings, streams, tile, job.coefficients[c]);
  }

  Shape shape_;
  int64_t size_;  // channels in a group
  Tasks tasks_;
};

}  // namespace abnkit::cpu
