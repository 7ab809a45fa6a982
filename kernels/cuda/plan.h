// Cuts a tensor into blocks. Plain C++, with the card as an input.
//
// A block takes one tile of channels, and one split of the steps along them. A step is one
// 16-byte pack for each of the tile's `tile_packs` threads. There are two walks:
//   planar      a tile is a channel; its steps are the aligned packs that cover its rows
//   by columns  a tile is some neighbouring columns of a line; its steps are the lines
// A line is `fold` rows of all channels, enough to be a whole number of packs. Its column j is
// channel j % C, and has `inner` values. Interleaved tensors go by columns. So do small planes that
// are no whole number of packs, since a few of them together are.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../common/problem.h"

namespace abnkit::cuda {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kPackBytes = 16;
constexpr int kMostTilePacks = 8;                  // if interleaved
constexpr int kMostTilePlanes = kThreads / kWarp;  // a warp adds up each
// Shared memory for a block's coefficients and reductions. The stash comes after it.
constexpr int kScratchBytes = 12 * 1024;

struct Card {
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
};

struct Plan {
  Shape shape;
  bool planar;
  bool aligned;  // whether every full-size tensor starts on a pack's boundary
  int tile_packs, tile_columns;
  int64_t tiles, splits;
  int64_t steps, steps_per_split;
  int64_t packs_per_row;  // planar
  int64_t width;          // columns: C if planar
  int stash_packs;        // for each stream, if a tile is read once and held on chip; else 0
  int most_shared_bytes;  // that any on-chip plan asks for on this card

  ABN_INLINE int64_t blocks() const { return tiles * splits; }
  ABN_INLINE int64_t partials() const { return splits * width; }
  ABN_INLINE int lanes() const {
    return kThreads / tile_packs;
  }  // steps that a block takes at once
  ABN_INLINE bool on_chip() const { return stash_packs > 0; }
  int64_t shared_bytes(int streams) const {
    return kScratchBytes + int64_t(streams) * stash_packs * kPackBytes;
  }
};

ABN_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int pack_elements(DType dtype) {
  return dtype == DType::Float64 ? 2 : dtype == DType::Float32 ? 4 : 8;
}

// For Plan::aligned. A null pointer is an absent tensor.
inline bool are_aligned(std::initializer_list<const void*> tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const void* data) { return uintptr_t(data) % kPackBytes == 0; });
}

// With one row a block has little to do for a small plane, so it `joins` as many as it can.
inline Plan tiled(const Shape& shape, DType dtype, int most_tile_packs, bool joins = false) {
  const int64_t pack = pack_elements(dtype), inner = shape.inner;
  // This many columns are the fewest that make whole packs.
  const int64_t group = pack / std::gcd(inner, pack), group_packs = group * inner / pack;
  const bool small_planes =
      (group > 1 || joins) && inner > pack && pack > 2 && group_packs <= kThreads;
  if (joins && small_planes) most_tile_packs = kThreads / 2 + 1;
  Plan plan{};
  plan.shape = shape;
  plan.planar = inner > 1 && !small_planes;
  plan.tile_packs = plan.tile_columns = 1;
  plan.splits = plan.packs_per_row = 1;
  plan.width = shape.channels;
  if (plan.planar) {
    // A row that does not start on a pack's boundary can reach into one more pack.
    plan.packs_per_row = divide_up(inner + pack - pack / group, pack);
    plan.steps = shape.outer * plan.packs_per_row;
  } else {
    const int64_t fold = group / std::gcd(shape.channels, group);
    const int64_t most_columns = small_planes ? kMostTilePlanes : kMostTilePacks * pack;
    plan.width *= fold;
    plan.tile_packs = int(group_packs);
    plan.tile_columns = int(group);
    while (plan.tile_packs < most_tile_packs && plan.tile_columns < most_columns &&
           plan.tile_columns < plan.width) {
      plan.tile_packs *= 2;
      plan.tile_columns *= 2;
    }
    plan.steps = divide_up(shape.outer, fold);
  }
  plan.tiles = divide_up(plan.width, plan.tile_columns);
  plan.steps_per_split = plan.steps;
  return plan;
}

// In about `splits` parts, as long as each thread still has four packs to load.
inline Plan split(Plan plan, int64_t splits) {
  if (plan.steps == 0) return plan;
  const int64_t turns = divide_up(plan.steps, plan.lanes());
  plan.steps_per_split = plan.lanes() * std::max<int64_t>(divide_up(turns, splits), 4);
  plan.splits = divide_up(plan.steps, plan.steps_per_split);
  return plan;
}

// The partial sums that a block of the second pass reads, for each split of the first. Like a pack,
// each is 16 bytes.
inline int64_t merged_per_split(const Plan& plan) {
  return plan.width / plan.shape.channels * plan.tile_columns;
}

// The splits that keep the card busy. A planar block has few sums to merge, so there are many
// blocks, which even out the load. By columns the merging grows with the square of the splits: so
// they are the fewest that nearly fill whole waves of two blocks a multiprocessor, and never so
// many that a block reads more than half as much in sums as in values.
inline int64_t busy_splits(const Plan& plan, const Card& card) {
  const int64_t wave = 2 * int64_t(card.multiprocessors);
  if (plan.planar) return divide_up(4 * wave, plan.tiles);
  int64_t places = wave;
  while (places < 4 * wave && 8 * (places % plan.tiles) > places) places += wave;
  const double most = std::sqrt(0.5 * plan.steps * plan.tile_packs / merged_per_split(plan));
  return std::max<int64_t>(std::min(places / plan.tiles, int64_t(most)), 1);
}

// For a pass that takes sums. No thread takes more than 256 packs, which bounds their error.
inline Plan split_for_sums(const Plan& plan, int64_t splits) {
  return split(plan, splits * divide_up(plan.steps, 256 * plan.lanes() * splits));
}

inline Plan split_for_sums(const Plan& plan, const Card& card) {
  return split_for_sums(plan, busy_splits(plan, card));
}

// For the pass after it, over the same tiles.
inline Plan second_pass(const Plan& first, const Card& card) {
  return first.on_chip() || first.planar ? first : split(first, busy_splits(first, card));
}

// Two kernels, each of which streams the tensor through. Tiles half as wide have a quarter of the
// sums to merge.
inline Plan streaming_plan(const Shape& shape, DType dtype, const Card& card) {
  const Plan wide = split_for_sums(tiled(shape, dtype, kMostTilePacks), card);
  const int64_t packs = second_pass(wide, card).steps_per_split * wide.tile_packs;
  if (8 * wide.splits * merged_per_split(wide) <= packs) return wide;
  return split_for_sums(tiled(shape, dtype, kMostTilePacks / 2), card);
}

// One kernel that holds `streams` tensors' tiles in shared memory, if they fit and the card is
// still kept busy. Otherwise the streaming plan.
inline Plan best_plan(const Shape& shape, DType dtype, const Card& card, int streams) {
  // Leave room for a second block, whose loads overlap this one's stores.
  const int64_t room = card.shared_bytes / 2;
  // Two packs are a memory sector, so no narrower tile reads at full speed.
  for (int most = kMostTilePacks; most >= 2 && shape.count() > 0; most /= 2) {
    Plan plan = tiled(shape, dtype, most);
    const int64_t turns = divide_up(plan.steps, plan.lanes());
    const bool busy = 2 * plan.tiles >= card.multiprocessors || turns <= 4;
    const bool fits = kScratchBytes + streams * turns * kThreads * kPackBytes <= room;
    if (plan.width == shape.channels && busy && fits) {
      plan.stash_packs = int(turns * kThreads);
      plan.most_shared_bytes = int(room);
      return plan;
    }
  }
  return streaming_plan(shape, dtype, card);
}

}  // namespace abnkit::cuda
