// Forward. Streaming: survey_kernel, then normalise_kernel, whose blocks each add up the survey's
// sums for their own channels. Where they cannot (see settles_late), statistics_kernel comes
// between. On chip: one kernel does it all, but for counting the batch and the tiles that have
// channels to keep.
#pragma once

#include "../common/steps.h"
#include "survey.cuh"

namespace abnkit::cuda {

ABN_INLINE bool measures_saturation(const Forward& problem) {
  const Layer& layer = problem.layer;
  return problem.invert && layer.activation == Activation::Elu && layer.shape.count() > 0;
}

// Writes a channel's statistics, and updates its running ones.
ABN_DEVICE Spread settle(const Run& run, const Forward& problem, int64_t c, const Moments& surveyed,
                         double residual_squares) {
  const Shape& shape = run.plan.shape;
  const Moments batch =
      problem.moments ? load_moments(problem.moments, shape.channels, c) : surveyed;
  run.work.skipped[c] = !settle_statistics<Arrays>(problem, c, batch);
  problem.slots[c] = kInverted;
  return {batch, residual_squares / shape.count(), 0};
}

// The same, for the one leader of each channel that records what all its blocks have worked out.
// It reads the counters where the survey put them aside, since other blocks are writing them.
ABN_DEVICE void settle_late(const Run& run, const Forward& problem, int64_t c, const Moments& batch,
                            const Channel& channel) {
  const int64_t channels = run.plan.shape.channels, *before = run.work.counters;
  store_channel(problem.table, channels, c, channel);
  if (!tracks(problem)) return;
  if (c == 0 && problem.batches) *problem.batches = before[0] + 1;
  if (!track_batch<Arrays>(problem, c, batch, problem.batches ? before : nullptr) &&
      problem.skipped) {
    // Every channel that skips writes the same number.
    atomicExch(reinterpret_cast<unsigned long long*>(problem.skipped + channels), before[1] + 1);
  }
}

// What the leaders normalise their channels by. Every thread of the block must call this.
template <class Tile>
ABN_DEVICE Channel find_channel(const Tile& tile, const Run& run, const Forward& problem,
                                bool records = true) {
  const int64_t c = tile.channel();
  if (!settles_late(run.plan, problem)) return tile.leads() ? channel_at(problem, c) : Channel{};
  const bool training = problem.layer.training;
  const Sums<double, 2> sums = training ? tile.merge_partials(run) : Sums<double, 2>{};
  if (!tile.leads()) return {};
  const Moments batch = training ? surveyed_moments(run, c, sums) : Moments{};
  const Channel channel = channel_for<Arrays>(problem, c, batch);
  if (records && tile.first_of_channel()) settle_late(run, problem, c, batch, channel);
  return channel;
}

// After an earlier launch has settled the statistics, and so every channel has read the count.
// Every thread of the block must call this.
ABN_DEVICE void count_settled_batch(const Run& run, const Forward& problem) {
  if (blockIdx.x != 0 || !tracks(problem) || settles_late(run.plan, problem)) return;
  const Shape& shape = run.plan.shape;
  bool skipped = false;
  for (int64_t c = threadIdx.x; c < shape.channels; c += kThreads) skipped |= run.work.skipped[c];
  skipped = __syncthreads_or(skipped);
  const double count = problem.moments ? problem.moments[0] : double(shape.count());
  if (threadIdx.x == 0) count_batch(problem, count, skipped);
}

// Returns whether the channel has to be kept.
ABN_DEVICE bool must_keep(const Run& run, const Forward& problem, int64_t c, const Spread& spread) {
  double gain = 0;
  if (problem.invert && run.plan.shape.count() > 0) {
    gain = inversion_gain(problem.layer, channel_at(problem, c), spread);
  }
  float risk = gain <= problem.keep_limit ? 0 : float(gain);
  // A blank batch would otherwise want a slot for every channel at once.
  if (risk > 0 && is_constant(channel_at(problem, c), spread, problem.keep_limit)) risk = -1;
  run.work.risk[c] = risk;
  return risk > 0;
}

// The leaders' slots. The worst channels get the places, and only a channel that wants one pays
// for the search. Every thread of the block must call this.
template <class Tile>
ABN_DEVICE int32_t find_slot(const Tile& tile, const Run& run, double limit, int64_t capacity) {
  // A planar block has one channel, so all its threads search for it.
  if (!Tile::kPlanar && !tile.leads()) return kInverted;
  const int64_t c = Tile::kPlanar ? tile.channel_at(0) : tile.channel();
  const float risk = run.work.risk[c];
  if (!(risk > 0)) return risk == 0 ? kInverted : risk < 0 ? kConstant : kNotFinite;
  Sums<int32_t, 1> worse[1] = {};
  const int first = Tile::kPlanar ? threadIdx.x : 0, stride = Tile::kPlanar ? kThreads : 1;
  for (int64_t other = first; other < run.plan.shape.channels; other += stride) {
    worse[0].of[0] += run.work.risk[other] > risk || (run.work.risk[other] == risk && other < c);
  }
  if constexpr (Tile::kPlanar) worse[0] = tile.reduce(worse);
  if (worse[0].of[0] < capacity) return worse[0].of[0];
  return risk > kGainMargin * limit ? kOverCapacity : kMarginal;
}

template <class Tile>
ABN_DEVICE void share_forward(Tile& tile, const Forward& problem) {
  using A = typename Tile::A;
  Coefficients<A> leader{};
  if (tile.leads()) leader = forward_coefficients<A>(channel_at(problem, tile.channel()));
  tile.share(leader, kInverted, 0);
}

template <class Tile, class T>
ABN_DEVICE void store_kept(const Tile& tile, T* kept, const Place& place, const Pack<T>& x) {
  const unsigned wanted = tile.kept() & place.valid;
  if (!wanted) return;
  if constexpr (Tile::kPlanar) {
    store_pack(kept + tile.kept_index(place, 0), wanted, x);
  } else {
#pragma unroll
    for (int e = 0; e < Tile::kPack; ++e) {
      if (has(wanted, e)) kept[tile.kept_index(place, e)] = x.raw(e);
    }
  }
}

template <Stash kStash, class Tile>
ABN_DEVICE void normalise(const Tile& tile, const Forward& problem, void* kept) {
  using T = typename Tile::T;
  constexpr int kBatch = kStash == Stash::Use ? 1 : Tile::kBatch;
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    Pack<T> x[kBatch], residual[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      x[u] = tile.template load<kStash>(problem.x, places[u], 0);
      residual[u] = tile.template load<kStash>(problem.residual, places[u], 1);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (!places[u].valid) continue;
      if (kStash != Stash::Use) store_kept(tile, static_cast<T*>(kept), places[u], x[u]);
      Pack<T> out;
      Tile::with_own_activation(problem.layer, [&](const auto& act) {
        out = Pack<T>::of([&](int e) {
          const auto& channel = tile.coefficients(e);
          return for_channel(act, channel).value(pre_activation(x[u][e], residual[u][e], channel));
        });
      });
      tile.store(problem.out, places[u], out);
    }
  });
}

template <class T>
ABN_KERNEL(1)
statistics_kernel(const Run run, const Forward problem) {
  const Sums<double, 3> sums = needs_survey(problem) ? add_partials<3>(run) : Sums<double, 3>{};
  const int64_t c = own_channel(run.plan), channels = run.plan.shape.channels;
  if (c < 0) return;
  const Moments surveyed = needs_survey(problem) ? surveyed_moments(run, c, sums) : Moments{};
  const Spread spread = settle(run, problem, c, surveyed, sums.of[2]);
  must_keep(run, problem, c, spread);
  store_moments(run.work.spread, channels, c, spread.input);
  run.work.spread[3 * channels + c] = spread.residual_square;
}

// Does the work of find_channel, for a call that wants the table and no output.
template <class T>
ABN_KERNEL(1)
table_kernel(const Run run, const Forward problem) {
  const bool training = problem.layer.training;
  const Sums<double, 2> sums = training ? add_partials<2>(run) : Sums<double, 2>{};
  const int64_t c = own_channel(run.plan);
  if (c < 0) return;
  const Moments batch = training ? surveyed_moments(run, c, sums) : Moments{};
  settle_late(run, problem, c, batch, channel_for<Arrays>(problem, c, batch));
}

// How near an ELU comes to saturating depends on the statistics, so it takes a pass of its own.
template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
saturation_kernel(const Run run, const Forward problem) {
  Tile tile(run.plan);
  share_forward(tile, problem);
  const auto sums = saturation<Stash::Ignore>(tile, problem);
  if (tile.leads()) store_partial(run, tile.partial(), sums);
}

template <class T>
ABN_KERNEL(1)
must_keep_kernel(const Run run, const Forward problem) {
  const double squares = add_partials<1>(run).of[0];
  const Shape& shape = run.plan.shape;
  const int64_t c = own_channel(run.plan);
  if (c < 0) return;
  must_keep(run, problem, c,
            {load_moments(run.work.spread, shape.channels, c),
             run.work.spread[3 * shape.channels + c], squares / shape.count()});
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
forward_on_chip_kernel(const Run run, const Forward problem) {
  Tile tile(run.plan);
  const Shape& shape = run.plan.shape;
  constexpr int kBatch = Tile::kRectifier ? Tile::kBatchOfTwo : 4;
  const auto sums = survey<Stash::Fill, kBatch>(tile, shape, problem.x, problem.residual);
  Spread spread{};
  if (tile.leads()) {
    const int64_t c = tile.channel();
    const Moments surveyed = surveyed_moments<typename Tile::T>(problem.x, shape, c, sums);
    spread = settle(run, problem, c, surveyed, sums.of[2]);
  }
  // Its barrier also keeps writes over x behind the leaders' reads of their centres.
  share_forward(tile, problem);
  if (measures_saturation(problem)) {
    spread.saturation_square = saturation<Stash::Use>(tile, problem).of[0] / double(shape.count());
  }
  if (__syncthreads_or(tile.leads() && must_keep(run, problem, tile.channel(), spread))) return;
  normalise<Stash::Use>(tile, problem, nullptr);
}

template <class T>
ABN_KERNEL(1)
count_kernel(const Run run, const Forward problem) { count_settled_batch(run, problem); }

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
normalise_kernel(const Run run, const Forward problem, const Kept kept) {
  using A = typename Tile::A;
  count_settled_batch(run, problem);
  Tile tile(run.plan, Order::Backwards);
  const int32_t slot =
      problem.invert ? find_slot(tile, run, problem.keep_limit, kept.capacity) : kInverted;
  if (tile.leads() && tile.first_of_channel()) problem.slots[tile.channel()] = slot;
  // On chip, the tiles that `must_keep` found nothing to keep in are finished already.
  const bool deferred = tile.leads() && (slot >= 0 || slot == kOverCapacity || slot == kMarginal);
  if (run.plan.on_chip() && !__syncthreads_or(deferred)) return;
  const Channel channel = find_channel(tile, run, problem);
  tile.share(tile.leads() ? forward_coefficients<A>(channel) : Coefficients<A>{}, slot,
             kept.capacity);
  normalise<Stash::Ignore>(tile, problem, kept.data);
}

}  // namespace abnkit::cuda
