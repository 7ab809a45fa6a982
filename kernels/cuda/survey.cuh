// The passes that measure the input: its moments, and how near an ELU comes to saturating.
#pragma once

#include "../common/channel.h"
#include "tile.cuh"

namespace abnkit::cuda {

// A value near the channel's mean that every block can find for itself: the median of three, so
// that one outlier does not spoil it. Taking it off first keeps a large mean out of float32 sums.
template <class T>
ABN_DEVICE Wide<T> channel_centre(const void* x, const Shape& shape, int64_t c) {
  const T* first = static_cast<const T*>(x) + c * shape.inner;
  const int64_t pitch = shape.channels * shape.inner;
  const Wide<T> a = widen(first[shape.inner / 3]);
  const Wide<T> b = widen(first[shape.outer / 2 * pitch + shape.inner / 2]);
  const Wide<T> other = widen(first[(shape.outer - 1) * pitch + shape.inner * 2 / 3]);
  return at_most(at_least(other, at_most(a, b)), at_least(a, b));
}

// Leaders get their column's sums of d, d^2 and residual^2, where d = x - channel_centre.
// It shares the centres with the tile, so the rules of `share` and `reduce` hold.
template <Stash kStash, int kBatch, class Tile>
ABN_DEVICE Sums<double, 3> survey(Tile& tile, const Shape& shape, const void* x,
                                  const void* residual) {
  using A = typename Tile::A;
  constexpr int kEach = Tile::kEach;
  Coefficients<A> leader{};
  if (tile.leads()) leader.centre = channel_centre<typename Tile::T>(x, shape, tile.channel());
  tile.share(leader, kInverted, 0);

  Tally<A> tallies[kEach] = {};
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    typename Tile::Values values[kBatch], residuals[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      values[u] = tile.template load<kStash>(x, places[u], 0);
      residuals[u] = tile.template load<kStash>(residual, places[u], 1);
    }
    // Welford's update for a whole batch: sum deviations from the mean so far, then move it.
    Sums<A, 2> sums[kEach] = {};
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (!places[u].valid) continue;
      tile.template keep_for_later<kStash>(x, places[u], 0, values[u]);
      tile.template keep_for_later<kStash>(residual, places[u], 1, residuals[u]);
#pragma unroll
      for (int e = 0; e < Tile::kPack; ++e) {
        if (!has(places[u].valid, e)) continue;
        Tally<A>& tally = tallies[e % kEach];
        const A centred = values[u][e] - tile.coefficients(e).centre;
        const bool may_be_first = !places[u].whole || (Tile::kPlanar ? e == 0 : u == 0);
        if (may_be_first && tally.count == 0) tally.mean = centred;
        const A deviation = centred - tally.mean;
        ++tally.count;
        sums[e % kEach].of[0] += deviation;
        sums[e % kEach].of[1] += deviation * deviation;
        if (residual) tally.residual_squares += residuals[u][e] * residuals[u][e];
      }
    }
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      const A move = over_count(sums[k].of[0], at_least(tallies[k].count, 1));
      tallies[k].mean += move;
      tallies[k].m2 += sums[k].of[1] - sums[k].of[0] * move;
    }
  });
  return tile.reduce(tallies).as_sums();
}

template <class T>
ABN_DEVICE Moments surveyed_moments(const void* x, const Shape& shape, int64_t c,
                                    const Sums<double, 3>& sums) {
  if (shape.count() == 0) return {0, 0, 0};
  return shifted_moments(shape.count(), channel_centre<T>(x, shape, c), sums.of[0], sums.of[1]);
}

// Leaders get their column's sum of Elu::saturation squared. The tile holds forward coefficients.
template <Stash kStash, class Tile>
ABN_DEVICE Sums<typename Tile::A, 1> saturation(const Tile& tile, const Forward& problem) {
  using A = typename Tile::A;
  Sums<A, 1> sums[Tile::kEach] = {};
  tile.template for_each_batch<1>([&](const Place(&places)[1]) {
    const auto x = tile.template load<kStash>(problem.x, places[0], 0);
    const auto residual = tile.template load<kStash>(problem.residual, places[0], 1);
#pragma unroll
    for (int e = 0; e < Tile::kPack; ++e) {
      const A term = Elu<A>::saturation(pre_activation(x[e], residual[e], tile.coefficients(e)));
      if (has(places[0].valid, e)) sums[e % Tile::kEach].of[0] += term * term;
    }
  });
  return tile.reduce(sums);
}

// The next launch overwrites x and the counters, while some of its blocks have yet to start. So
// this one puts aside what they need of those.
template <class Tile, bool kResidual>
ABN_KERNEL(Tile::kResidentBlocks)
survey_kernel(const Run run, const Forward problem) {
  const Shape& shape = run.plan.shape;
  Tile tile(run.plan);
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) {
    if (problem.batches) run.work.counters[0] = *problem.batches;
    if (problem.skipped) run.work.counters[1] = problem.skipped[shape.channels];
  }
  constexpr int kBatch = (kResidual ? 1 : 2) * Tile::kBatch;
  const void* residual = kResidual ? problem.residual : nullptr;
  const Sums<double, 3> sums = survey<Stash::Ignore, kBatch>(tile, shape, problem.x, residual);
  if (!tile.leads()) return;
  store_partial(run, tile.partial(), sums);
  if (tile.first_of_channel()) {
    run.work.centres[tile.channel()] = Tile::scratch().coefficients[threadIdx.x].centre;
  }
}

template <int kCount>
ABN_DEVICE Moments surveyed_moments(const Run& run, int64_t c, const Sums<double, kCount>& sums) {
  if (run.plan.steps == 0) return {0, 0, 0};
  return shifted_moments(run.plan.shape.count(), run.work.centres[c], sums.of[0], sums.of[1]);
}

template <class T>
ABN_KERNEL(1)
moments_kernel(const Run run, double* moments) {
  const Sums<double, 2> sums = run.plan.steps > 0 ? add_partials<2>(run) : Sums<double, 2>{};
  const int64_t c = own_channel(run.plan);
  if (c >= 0) store_moments(moments, run.plan.shape.channels, c, surveyed_moments(run, c, sums));
}

}  // namespace abnkit::cuda
