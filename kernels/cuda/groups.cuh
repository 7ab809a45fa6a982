// Group and instance norms. Each way, one kernel sums the columns, a small one merges each group's
// sums, and a third writes the result.
#pragma once

#include "packed.cuh"
#include "slab_tile.cuh"

namespace abnkit::cuda {

// Threads `first`, `first + stride` and so on share out the partial sums of `count` columns that
// lie `pitch` apart. `visit` gets a column, which of its partials this is, and the three values.
template <class Visit>
ABN_DEVICE void for_each_partial(const GroupRun& run, int64_t start, int64_t count, int64_t pitch,
                                 int first, int stride, const Visit& visit) {
  const int64_t channels = run.plan.shape.channels, each = run.plan.partials() / channels;
  for (int64_t item = first; item < count * each; item += stride) {
    const int64_t column = start + item % count * pitch, part = item / count;
    const int64_t row = column / channels * each + part;
    visit(column, part, run.partials + 3 * (row * channels + column % channels));
  }
}

// Threads 0 to across - 1 get the totals. Every thread of the block must call this.
ABN_DEVICE Sums<double, 3> add_up(double first, double second, double third, int across) {
  Sums<double, 3> mine[1] = {{{first, second, third}}};
  return reduce_columns(mine, across, reinterpret_cast<Sums<double, 3>*>(shared_memory));
}

// A partial is the sums of d and d^2, and the centre that d is measured from.
template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
group_survey_kernel(const GroupRun run, const GroupForward problem) {
  Tile tile(run, Order::Forwards, false);
  const auto* x = static_cast<const typename Tile::T*>(problem.x) + tile.start();
  typename Tile::Base& in_slab = tile;
  const auto sums = survey<Stash::Ignore, 2 * Tile::kBatch>(in_slab, run.plan.shape, x, nullptr);
  if (!tile.leads()) return;
  tile.store_partial(run, sums.of[0], sums.of[1], Tile::scratch().coefficients[threadIdx.x].centre);
}

// A block for each group.
template <class T>
ABN_KERNEL(1)
group_statistics_kernel(const GroupRun run, const GroupForward problem) {
  const Groups& groups = problem.groups;
  const int64_t group = blockIdx.x, start = group * groups.size, count = run.plan.shape.count();
  const int64_t channels = run.plan.shape.channels;
  const double centre =
      run.partials[3 * (start / channels * run.plan.partials() + start % channels) + 2];
  GroupMoments own{};
  for_each_partial(run, start, groups.size, 1, threadIdx.x, kThreads,
                   [&](int64_t, int64_t part, const double* sums) {
                     own.add(part == 0 ? count : 0, sums[2] - centre, sums[0], sums[1]);
                   });
  const Sums<double, 3> total = add_up(own.sum, own.squares, 0, 1);
  if (threadIdx.x == 0) store_statistics(problem, group, centre, {total.of[0], total.of[1]});
  const int64_t threads = groups.groups() * kThreads;
  for (int64_t c = group * kThreads + threadIdx.x; c < groups.channels; c += threads) {
    copy_parameters<Arrays>(problem, c);
  }
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
group_normalise_kernel(const GroupRun run, const GroupForward problem) {
  using A = typename Tile::A;
  Tile tile(run, Order::Backwards, false);
  Coefficients<A> leader{};
  if (tile.leads()) leader = column_coefficients<A>(problem.groups, tile.column_in(problem.groups));
  tile.share(leader, kInverted, 0);
  Forward pass = problem.as_pass();
  if (Tile::kFamily == Family::Silu) pass.residual = nullptr;  // so that the compiler knows
  normalise<Stash::Ignore>(tile, pass, nullptr);
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
group_packing_kernel(const GroupRun run, const GroupForward problem) {
  const Groups& groups = problem.groups;
  const auto of_column = [&](const Column& at) {
    return packing_coefficients(channel_at(groups, at));
  };
  Tile tile(run, Order::Backwards, false);
  Coefficients<float> leader{}, next{};
  if (tile.leads()) leader = of_column(tile.column_in(groups));
  tile.share(leader, kInverted, 0);
  if (Tile::kPlanar && run.plan.shape.inner % kOctet != 0) {  // then there is one slab
    next = of_column(column_at(groups, (tile.channel_at(0) + 1) % groups.columns()));
  }
  pack(tile, problem.as_pass(), next);
}

// With `weighted`, the coefficients serve grad_x too. Every thread of the block must call this.
template <class Tile>
ABN_DEVICE void share_for_gradients(Tile& tile, const GroupBackward& problem,
                                    const ParameterSums* weighted) {
  using A = typename Tile::A;
  Coefficients<A> leader{};
  if (tile.leads()) {
    const Column at = tile.column_in(problem.groups);
    leader = column_coefficients<A>(problem.groups, at, problem.slot());
    if (weighted) {
      const auto shared =
          through_statistics<A>(problem.groups, at.group, weighted[at.group], problem.slot());
      leader.tilt = shared.tilt;
      leader.offset = shared.offset;
    }
  }
  tile.share(leader, kInverted, 0);
}

// As backward_sums, with the slope's gradient for a third.
template <class Tile>
ABN_DEVICE Sums<typename Tile::A, 3> prelu_sums(const Tile& tile, const GroupBackward& problem) {
  using A = typename Tile::A;
  constexpr int kBatch = Tile::kBatch;
  Sums<A, 3> sums[Tile::kEach] = {};
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    typename Tile::Values x[kBatch], grad[kBatch], residual[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      x[u] = tile.load(problem.x, places[u]);
      grad[u] = tile.load(problem.grad, places[u]);
      residual[u] = tile.load(problem.residual, places[u]);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
#pragma unroll
      for (int e = 0; e < Tile::kPack; ++e) {
        if (!has(places[u].valid, e)) continue;
        const Coefficients<A>& channel = tile.coefficients(e);
        const Prelu<A> act(channel.slope);
        const A y = pre_activation(x[u][e], residual[u][e], channel);
        const A grad_y = act.backward(y, grad[u][e]);
        sums[e % Tile::kEach].merge(
            {{grad_y, grad_y * (x[u][e] - channel.centre), act.slope_gradient(y, grad[u][e])}});
      }
    }
  });
  return tile.reduce(sums);
}

template <class Tile, class Source>
ABN_KERNEL(Tile::kResidentBlocks)
group_sums_kernel(const GroupRun run, const GroupBackward problem) {
  Tile tile(run, Order::Forwards, true);
  share_for_gradients(tile, problem, nullptr);
  if constexpr (Tile::kFamily == Family::Prelu) {
    const auto sums = prelu_sums(tile, problem);
    if (tile.leads()) tile.store_partial(run, sums.of[0], sums.of[1], sums.of[2]);
  } else {
    const auto sums = backward_sums<Source>(tile, problem.as_pass());
    if (tile.leads()) tile.store_partial(run, sums.of[0], sums.of[1], 0);
  }
}

constexpr int kChannelsPerBlock = 8;

// A block for each group's weighted sums, and then blocks for the parameters' gradients.
template <class T>
ABN_KERNEL(1)
group_totals_kernel(const GroupRun run, const GroupBackward problem) {
  const Groups& groups = problem.groups;
  const int64_t block = blockIdx.x, thread = threadIdx.x;
  const bool for_group = block < groups.groups();
  const int64_t c = (block - groups.groups()) * kChannelsPerBlock + thread % kChannelsPerBlock;
  ParameterSums own{};
  const auto add = [&](int64_t column, int64_t, const double* sums) {
    const Channel channel = channel_at(groups, column_at(groups, column));
    own.add(column_sums<Wide<T>>(channel, sums[0], sums[1], sums[2], problem.slot()),
            for_group ? channel.weight : 1);
  };
  if (for_group) {
    for_each_partial(run, block * groups.size, groups.size, 1, thread, kThreads, add);
  } else if (c < groups.channels) {
    for_each_partial(run, c, groups.columns() / groups.channels, groups.channels,
                     thread / kChannelsPerBlock, kThreads / kChannelsPerBlock, add);
  }
  const int across = for_group ? 1 : kChannelsPerBlock;
  const Sums<double, 3> sums = add_up(own.bias, own.weight, own.slope, across);
  if (thread >= across) return;
  const ParameterSums total{sums.of[0], sums.of[1], sums.of[2]};
  if (for_group) {
    run.weighted[block] = total;
  } else if (c < groups.channels) {
    store_gradients<Arrays>(problem, c, total);
  }
}

template <class Tile, class Source>
ABN_KERNEL(Tile::kResidentBlocks)
group_apply_kernel(const GroupRun run, const GroupBackward problem) {
  Tile tile(run, Order::Backwards, true);
  const bool training = problem.groups.layer.training && problem.grad_x;
  share_for_gradients(tile, problem, training ? run.weighted : nullptr);
  backward_apply<Source>(tile, problem.as_pass());
}

template <class T, Family kFamily, int kValues = Pack<T>::kSize, class Visit>
void with_slab_walk(const Plan& plan, const Visit& visit) {
  if (plan.planar) return visit(static_cast<SlabTile<T, true, kFamily, kValues>*>(nullptr));
  visit(static_cast<SlabTile<T, false, kFamily, kValues>*>(nullptr));
}

// Calls `coded` or `exact` with a null pointer to the tile that suits the problem.
template <class T, class Problem, class Coded, class Exact>
void with_slab_tile(const Plan& plan, const Problem& problem, const Coded& coded,
                    const Exact& exact) {
  const Activation kind = problem.groups.layer.activation;
  if (problem.groups.prelu) return with_slab_walk<T, Family::Prelu>(plan, exact);
  if constexpr (!std::is_same_v<T, double>) {
    if (problem.packed.any()) return with_slab_walk<T, Family::Any, kOctet>(plan, coded);
    if (is_rectifier(kind)) return with_slab_walk<T, Family::Rectifier>(plan, exact);
    if (kind == Activation::Silu && !problem.residual) {
      return with_slab_walk<T, Family::Silu>(plan, exact);
    }
  }
  with_slab_walk<T, Family::Any>(plan, exact);
}

template <DType kDType>
void GroupKernels<kDType>::run(const GroupRun& run, const GroupForward& problem,
                               cudaStream_t stream) {
  using T = Stored<kDType>;
  const auto over_tiles = [&](void (*kernel)(GroupRun, GroupForward)) {
    launch(kernel, run.blocks, kScratchBytes, stream, run, problem);
  };
  if (!problem.rebuilds) {
    with_slab_walk<T, Family::Rectifier>(run.plan, [&](auto* tile) {
      over_tiles(group_survey_kernel<std::remove_pointer_t<decltype(tile)>>);
    });
    launch(group_statistics_kernel<T>, problem.groups.groups(), kScratchBytes, stream, run,
           problem);
  }
  if (!problem.out) return;
  with_slab_tile<T>(
      run.plan, problem,
      [&](auto* tile) { over_tiles(group_packing_kernel<std::remove_pointer_t<decltype(tile)>>); },
      [&](auto* tile) {
        over_tiles(group_normalise_kernel<std::remove_pointer_t<decltype(tile)>>);
      });
}

template <class Source, class Tile>
void launch_gradients(Tile*, const GroupRun& run, const GroupBackward& problem,
                      cudaStream_t stream) {
  const Groups& groups = problem.groups;
  const int64_t by_channel = divide_up(groups.channels, kChannelsPerBlock);
  if (problem.needs_sums()) {
    launch(group_sums_kernel<Tile, Source>, run.blocks, kScratchBytes, stream, run, problem);
    launch(group_totals_kernel<typename Tile::T>,
           groups.groups() + (problem.wants_parameters() ? by_channel : 0), kScratchBytes, stream,
           run, problem);
  }
  if (problem.needs_apply()) {
    launch(group_apply_kernel<Tile, Source>, run.blocks, kScratchBytes, stream, run, problem);
  }
}

template <DType kDType>
void GroupKernels<kDType>::run(const GroupRun& run, const GroupBackward& problem,
                               cudaStream_t stream) {
  with_slab_tile<Stored<kDType>>(
      run.plan, problem,
      [&](auto* tile) { launch_gradients<SavedCodes>(tile, run, problem, stream); },
      [&](auto* tile) {
        constexpr bool kResidual = std::remove_pointer_t<decltype(tile)>::kFamily != Family::Silu;
        launch_gradients<SavedTensor<kResidual>>(tile, run, problem, stream);
      });
}

}  // namespace abnkit::cuda
