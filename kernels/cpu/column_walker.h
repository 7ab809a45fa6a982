// Walks a tensor in memory order, all channels at once, with a channel for each lane. It serves
// interleaved tensors, and planar ones whose planes are shorter than a vector.
#pragma once

#include <numeric>
#include <vector>

#include "../common/problem.h"
#include "job.h"

namespace abnkit::cpu {

template <class T>
class ColumnWalker {
 public:
  explicit ColumnWalker(const Shape& shape, int64_t /*group_size*/ = 1,
                        int64_t most_tasks = INT64_MAX)
      : shape_(shape), row_(shape.channels * shape.inner) {
    // Short rows are joined into lines of whole vectors, so that three channels fill the lanes too.
    fold_ = row_ < 256 ? lanes / std::gcd(row_, lanes) : 1;
    while (fold_ * row_ < 64) fold_ *= 2;
    width_ = fold_ * row_;
    vectors_ = (width_ + lanes - 1) / lanes;
    tile_lines_ = std::clamp<int64_t>(8192 / width_, 1, kTermsPerFlush);
    tasks_ = std::min(tasks_for(shape.numel()), most_tasks);
    channel_of_.reserve(width_);
    for (int64_t row = 0; row < fold_; ++row) {
      for (int64_t c = 0; c < shape.channels; ++c) {
        for (int64_t i = 0; i < shape.inner; ++i) channel_of_.push_back(c);
      }
    }
  }

  template <class Visit>
  void for_each_group(const Visit& visit) const {
    visit(Range{0, shape_.channels});
  }

  void run(const Job<T>& job, Range) const {
    const std::vector<Coefficients<V>> columns = spread_over_lanes(job.coefficients);
    const int64_t lines = shape_.outer / fold_;
    std::vector<std::vector<double>> totals(tasks_);
    run_tasks(tasks_, [&](int64_t task) {
      Worker worker(*this, job, columns.data());
      worker.walk(share_of(lines, task, tasks_), width_);
      const int64_t spare_rows = shape_.outer % fold_;
      if (spare_rows && task == tasks_ - 1) worker.walk({lines, lines + 1}, spare_rows * row_);
      totals[task] = std::move(worker.totals);
    });
    if (job.loops.sums == 0) return;
    std::fill_n(job.sums, shape_.channels, Sums{});
    for (const std::vector<double>& total : totals) {
      for (int k = 0; k < job.loops.sums; ++k) {
        for (int64_t i = 0; i < width_; ++i) job.sums[channel_of_[i]][k] += total[k * width_ + i];
      }
    }
  }

 private:
  using V = Vec<T>;
  using A = Wide<T>;
  static constexpr int64_t lanes = kLanes<T>;

  std::vector<Coefficients<V>> spread_over_lanes(const Coefficients<A>* by_channel) const {
    using Scalars = Coefficients<A>;
    std::vector<Coefficients<V>> columns;
    columns.reserve(vectors_);
    for (int64_t start = 0; start < width_; start += lanes) {
      const auto gather = [&](A Scalars::* field) {
        A values[lanes] = {};
        for (int64_t lane = 0; lane < std::min(lanes, width_ - start); ++lane) {
          values[lane] = by_channel[channel_of_[start + lane]].*field;
        }
        return V::loadu(values);
      };
      columns.push_back({gather(&Scalars::centre), gather(&Scalars::scale), gather(&Scalars::shift),
                         gather(&Scalars::tilt), gather(&Scalars::offset), gather(&Scalars::kept),
                         gather(&Scalars::slope)});
    }
    return columns;
  }

  // One task's share of a job.
  class Worker {
   public:
    Worker(const ColumnWalker& walker, const Job<T>& job, const Coefficients<V>* columns)
        : totals(job.loops.sums * walker.width_), walker_(walker), job_(job), columns_(columns) {
      partial_.resize(walker.vectors_, {V(0), V(0), V(0)});
      if (!job.streams.kept) return;
      unpacked_.resize(walker.tile_lines_ * walker.width_);
      for (int64_t i = 0; i < walker.row_; ++i) {
        if (job.kept.slots[walker.channel_of_[i]] >= 0) kept_columns_.push_back(i);
      }
    }

    // Runs the first `length` columns of each line.
    void walk(Range lines, int64_t length) {
      const int64_t width = walker_.width_, whole = length - length % lanes;
      int64_t terms = 0;
      for (int64_t line = lines.begin; line < lines.end; line += walker_.tile_lines_) {
        const int64_t count = std::min(walker_.tile_lines_, lines.end - line);
        Streams<T> streams = job_.streams.advanced(line * width);
        if (streams.kept) streams.kept = unpack_kept(line, count * length / walker_.row_);
        job_.loops.columns(job_.settings, streams, {count, whole, width, width}, columns_,
                           partial_.data());
        if (whole < length) run_ragged_end(streams, count, whole, length - whole);
        terms += count;
        if (terms >= kTermsPerFlush || line + count == lines.end) {
          flush(length);
          terms = 0;
        }
      }
    }

    std::vector<double> totals;  // (sums, width)

   private:
    // Puts the kept channels of a tile back in their columns.
    const T* unpack_kept(int64_t line, int64_t rows) {
      const T* from = job_.streams.kept + line * walker_.fold_ * kept_columns_.size();
      for (int64_t row = 0; row < rows; ++row) {
        T* to = unpacked_.data() + row * walker_.row_;
        for (const int64_t column : kept_columns_) to[column] = *from++;
      }
      return unpacked_.data();
    }

    // The columns past the last whole vector go through copies that are a vector wide.
    void run_ragged_end(const Streams<T>& streams, int64_t count, int64_t start, int64_t length) {
      const int64_t width = walker_.width_, size = walker_.tile_lines_ * lanes;
      padded_.resize(6 * size);
      const auto pad = [&](const T* from, int stream, bool is_input) -> T* {
        if (!from) return nullptr;
        T* to = padded_.data() + stream * size;
        for (int64_t line = 0; is_input && line < count; ++line) {
          std::copy_n(from + line * width + start, length, to + line * lanes);
        }
        return to;
      };
      const auto unpad = [&](const T* from, T* to) {
        for (int64_t line = 0; to && line < count; ++line) {
          std::copy_n(from + line * lanes, length, to + line * width + start);
        }
      };
      const Streams<T> padded{pad(streams.source, 0, true),         pad(streams.residual, 1, true),
                              pad(streams.grad, 2, true),           pad(streams.out, 3, false),
                              pad(streams.grad_residual, 4, false), pad(streams.kept, 5, true)};
      const int64_t column = start / lanes;
      job_.loops.columns(job_.settings, padded, {count, lanes, lanes, lanes}, columns_ + column,
                         &partial_[column]);
      unpad(padded.out, streams.out);
      unpad(padded.grad_residual, streams.grad_residual);
    }

    void flush(int64_t length) {
      for (int k = 0; k < job_.loops.sums; ++k) {
        for (int64_t start = 0; start < length; start += lanes) {
          A values[lanes];
          V& partial = partial_[start / lanes][k];
          partial.store(values);
          partial = V(0);
          double* total = totals.data() + k * walker_.width_ + start;
          if (start + lanes <= length) {  // a constant trip count vectorises
            for (int64_t lane = 0; lane < lanes; ++lane) total[lane] += values[lane];
          } else {
            for (int64_t lane = 0; lane < length - start; ++lane) total[lane] += values[lane];
          }
        }
      }
    }

    const ColumnWalker& walker_;
    const Job<T>& job_;
    const Coefficients<V>* columns_;
    std::vector<Results<V>> partial_;
    std::vector<int64_t> kept_columns_;
    std::vector<T> unpacked_, padded_;
  };

  Shape shape_;
  int64_t row_;    // elements for one outer index
  int64_t fold_;   // rows in a line
  int64_t width_;  // elements in a line
  int64_t vectors_, tile_lines_, tasks_;
  std::vector<int64_t> channel_of_;  // by column
};

}  // namespace abnkit::cpu
