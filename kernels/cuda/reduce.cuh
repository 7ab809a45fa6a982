// Reductions in a fixed order, with no atomics, so that results repeat bit for bit.
#pragma once

#include "kernels.h"
#include "pack.cuh"

namespace abnkit::cuda {

constexpr int kWarps = kThreads / kWarp;

// All shared memory is this one dynamic array: kScratchBytes, then the stash.
extern __shared__ uint4 shared_memory[];

template <class V>
ABN_DEVICE V from_lane(V value, int distance) {
  return __shfl_down_sync(0xffffffffu, value, distance);
}

// To two units in the last place, which is enough for the weight of a mean.
ABN_DEVICE float over_count(float value, int count) { return __fdividef(value, float(count)); }
ABN_DEVICE double over_count(double value, int count) { return value / count; }

template <class A, int kCount>
struct Sums {
  A of[kCount];

  ABN_DEVICE void merge(const Sums& other) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) of[k] += other.of[k];
  }
  ABN_DEVICE Sums shuffled(int distance) const {
    Sums other;
#pragma unroll
    for (int k = 0; k < kCount; ++k) other.of[k] = from_lane(of[k], distance);
    return other;
  }
};

// Moments of x less a centre that the whole channel shares, and the residual's sum of squares.
template <class A>
struct Tally {
  int count;
  A mean, m2, residual_squares;

  // Chan's formula.
  ABN_DEVICE void merge(const Tally& other) {
    if (other.count == 0) return;
    const A distance = other.mean - mean;
    const A share = count == 0 ? 1 : over_count(A(other.count), count + other.count);
    m2 += other.m2 + distance * (distance * (share * A(count)));
    mean += distance * share;
    count += other.count;
    residual_squares += other.residual_squares;
  }
  ABN_DEVICE Tally shuffled(int distance) const {
    return {from_lane(count, distance), from_lane(mean, distance), from_lane(m2, distance),
            from_lane(residual_squares, distance)};
  }
  // Float64 has the digits to hold these as plain sums, which blocks then simply add.
  ABN_DEVICE Sums<double, 3> as_sums() const {
    const double sum = double(count) * mean;
    return {{sum, m2 + sum * mean, residual_squares}};
  }
};

// The first `across` lanes each get the total of every lane that is a multiple of `across` on.
// A lane past the warp's end gives the caller its own value, but no such sum reaches a total.
template <class Total>
ABN_DEVICE void merge_lanes(Total& mine, int across) {
  for (int distance = kWarp / 2; distance >= across; distance /= 2) {
    mine.merge(mine.shuffled(distance));
  }
}

// Thread t holds columns (t % across) * kEach to (t % across + 1) * kEach - 1, and `across` is a
// power of two. The first across * kEach threads each get one column's total. Every thread of the
// block must call this.
template <class Total, int kEach>
ABN_DEVICE Total reduce_columns(Total (&mine)[kEach], int across, Total* scratch) {
  const int thread = threadIdx.x, columns = across * kEach;
  const int team = across > kWarp ? across : kWarp, member = thread & (team - 1);
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    merge_lanes(mine[k], across);
    if (member < across) scratch[thread / team * columns + member * kEach + k] = mine[k];
  }
  __syncthreads();  // every team's totals are in scratch
  Total total{};
  if (thread < columns) {
    for (int t = 0; t < kThreads / team; ++t) total.merge(scratch[t * columns + thread]);
  }
  return total;
}

// The first two sums lie side by side, for one load.
template <int kCount, class A>
ABN_DEVICE void store_partial(const Run& run, int64_t index, const Sums<A, kCount>& sums) {
  reinterpret_cast<double2*>(run.work.partials)[index] = {double(sums.of[0]),
                                                          double(sums.of[kCount > 1 ? 1 : 0])};
  if constexpr (kCount > 2) run.work.partials[2 * run.work.partial_count + index] = sums.of[2];
}

// Adds up the first pass's partial sums. Thread t works for channel `c`, as does thread t % across,
// which gets the total; a negative `c` is none. The order depends only on `across`, so every block
// that asks for a channel gets the same bits. Every thread of the block must call this.
template <int kCount>
ABN_DEVICE Sums<double, kCount> add_partials(const Run& run, int64_t c, int across, void* scratch) {
  using Total = Sums<double, kCount>;
  constexpr int kBatch = 8;  // loads in flight
  const int64_t channels = run.plan.shape.channels, size = run.work.partial_count;
  const int64_t stride = kThreads / across * channels;
  Total mine[1] = {};
  for (int64_t i = threadIdx.x / across * channels + c; c >= 0 && i < size;) {
    Total loaded[kBatch] = {};
#pragma unroll
    for (int u = 0; u < kBatch; ++u, i += stride) {
      if (i >= size) continue;
      const double2 pair = reinterpret_cast<const double2*>(run.work.partials)[i];
      loaded[u].of[0] = pair.x;
      if constexpr (kCount > 1) loaded[u].of[1] = pair.y;
      if constexpr (kCount > 2) loaded[u].of[2] = run.work.partials[2 * size + i];
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) mine[0].merge(loaded[u]);
  }
  return reduce_columns(mine, across, static_cast<Total*>(scratch));
}

// A kernel that only adds up partials takes this many channels a block, so that its
// threads have work whether there are few partials to a channel or many.
ABN_INLINE int channels_per_block(const Plan& plan) {
  const int64_t each = plan.partials() / plan.shape.channels;
  return each <= 32 ? 32 : each <= 256 ? 8 : 1;
}

inline int64_t channel_blocks(const Plan& plan) {
  return divide_up(plan.shape.channels, channels_per_block(plan));
}

// The channel that this thread finishes in such a kernel, or -1.
ABN_DEVICE int64_t own_channel(const Plan& plan) {
  const int across = channels_per_block(plan), thread = threadIdx.x;
  const int64_t c = int64_t(blockIdx.x) * across + thread;
  return thread < across && c < plan.shape.channels ? c : -1;
}

// The totals of own_channel. Every thread of the block must call this.
template <int kCount>
ABN_DEVICE Sums<double, kCount> add_partials(const Run& run) {
  const int across = channels_per_block(run.plan);
  const int64_t c = int64_t(blockIdx.x) * across + threadIdx.x % across;
  return add_partials<kCount>(run, c < run.plan.shape.channels ? c : -1, across, shared_memory);
}

}  // namespace abnkit::cuda
