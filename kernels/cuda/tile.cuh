// One thread's view of its block's part of the tensor; plan.h describes the cut.
#pragma once

#include "../common/prelu.h"
#include "reduce.cuh"

namespace abnkit::cuda {

// One pack.
struct Place {
  int64_t at;      // its first element
  int64_t row;     // planar: the row; by columns: the line
  unsigned valid;  // the elements that belong to this tile
  int turn;        // how many packs this thread took before it
  bool whole;      // aligned, and all valid or none. The compiler knows this in each loop
};

// What a pass does with the stash, where each thread keeps the whole packs that it loaded itself.
enum class Stash { Ignore, Fill, Use };

// A second pass goes backwards, so that it starts on what the first has left in the L2 cache.
enum class Order { Forwards, Backwards };

// The usual activations get kernels of their own, which need fewer registers than the others'.
inline bool is_rectifier(Activation kind) {
  return kind == Activation::Identity || kind == Activation::LeakyRelu || kind == Activation::Relu;
}

template <class Element, bool kIsPlanar, bool kIsRectifier, int kValues = Pack<Element>::kSize>
class Tile {
 public:
  using T = Element;
  using A = Wide<T>;
  using Values = Pack<T, kValues>;
  static constexpr bool kPlanar = kIsPlanar, kRectifier = kIsRectifier;
  static constexpr int kPack = kValues;
  static constexpr int kEach = kPlanar ? 1 : kPack;  // coefficients and sums for a pack
  static constexpr int kMostColumns = kPlanar ? 1 : kMostTilePacks * kPack;
  static constexpr int kResidentBlocks = kRectifier || (kPlanar && sizeof(A) == 4) ? 2 : 1;
  // The packs of each tensor that a thread has in flight. The other activations are bound by their
  // arithmetic, which is compiled once for each.
  static constexpr int kBatch = (kRectifier ? 4 : 2) * kPackBytes / int(sizeof(Values));
  // The same for a loop over two tensors. Eight sets of coefficients leave it fewer registers.
  static constexpr int kBatchOfTwo = kEach > 4 && kBatch > 3 ? 3 : kBatch;
  static constexpr bool kTakesSmallPlanes = !kPlanar && kPack > 2;

  struct Scratch {
    Coefficients<A> coefficients[kMostColumns];
    int64_t kept_at[kMostColumns];  // see kept_index
    alignas(16) Tally<A> totals[kTakesSmallPlanes ? 2 * kThreads : kWarps * kMostColumns];
  };
  static_assert(sizeof(Scratch) <= kScratchBytes && kWarps * kMostColumns <= 2 * kThreads);

  ABN_DEVICE Tile(const Plan& plan, unsigned block, Order order = Order::Forwards)
      : plan_(plan),
        index_(block % unsigned(plan.tiles)),
        split_(block / unsigned(plan.tiles)),
        lane_(kPlanar ? threadIdx.x : threadIdx.x / unsigned(plan.tile_packs)),
        offset_(kPlanar ? 0 : (threadIdx.x - lane_ * plan.tile_packs) * kPack),
        order_(order),
        columns_(kPlanar ? 0 : find_columns()) {}

  ABN_DEVICE explicit Tile(const Plan& plan, Order order = Order::Forwards)
      : Tile(plan, order == Order::Forwards ? blockIdx.x : unsigned(plan.blocks()) - 1 - blockIdx.x,
             order) {}

  static ABN_DEVICE Scratch& scratch() { return *reinterpret_cast<Scratch*>(shared_memory); }

  // A branch that all threads take alike costs less than a kernel for each activation.
  template <class Visit>
  static ABN_DEVICE void with_own_activation(const Layer& layer, const Visit& visit) {
    if constexpr (!kRectifier) {
      with_activation<A>(layer.activation, A(layer.param), visit);
    } else if (layer.activation == Activation::Relu) {
      visit(Relu<A>(0));
    } else {
      visit(LeakyRelu<A>(A(layer.param)));
    }
  }

  // Each of the tile's columns has a leader, the thread of the same number, for its float64 work.
  ABN_DEVICE bool leads() const { return int(threadIdx.x) < columns() && column() < plan_.width; }
  ABN_DEVICE int64_t column() const { return first_column() + threadIdx.x; }
  ABN_DEVICE int64_t channel() const { return channel_of(column()); }
  ABN_DEVICE int64_t partial() const { return split_ * plan_.width + column(); }
  ABN_DEVICE bool first_of_channel() const { return split_ == 0 && column() == channel(); }

  // The channel of this thread's kth element.
  ABN_DEVICE int64_t channel_at(int k) const { return channel_of(first_column() + column_of(k)); }

  // Leaders publish their columns, and every thread takes those of its pack. `kept` is 0 but for
  // channels with a slot. Every thread of the block must call this, with a barrier between calls.
  ABN_DEVICE void share(const Coefficients<A>& leader, int64_t slot, int64_t capacity) {
    const int64_t inner = plan_.shape.inner;
    kept_pitch_ = int(kPlanar ? capacity : row_of(plan_.width) * capacity);
    if (int(threadIdx.x) < columns()) {
      Coefficients<A>& shared = scratch().coefficients[threadIdx.x];
      shared = leader;
      shared.kept = leads() && slot >= 0;
      scratch().kept_at[threadIdx.x] =
          inner * (kPlanar ? slot - index_ : row_of(column()) * capacity + slot - threadIdx.x);
    }
    __syncthreads();  // the columns are published, and the leaders are done with the totals
    kept_ = 0;
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      coefficients_[k] = scratch().coefficients[column_of(k)];
      if (coefficients_[k].kept > 0) kept_ |= kPlanar ? Values::kWhole : 1u << k;
    }
  }

  ABN_DEVICE const Coefficients<A>& coefficients(int e) const { return coefficients_[e % kEach]; }
  ABN_DEVICE unsigned kept() const { return kept_; }

  // Where element `e` of a pack lies in the kept tensor.
  ABN_DEVICE int64_t kept_index(const Place& place, int e) const {
    const Shape& shape = plan_.shape;
    if (kPlanar) {
      const int64_t rows = place.row * (kept_pitch_ - shape.channels) * shape.inner;
      return place.at + e + rows + scratch().kept_at[0];
    }
    return place.row * kept_pitch_ * shape.inner + offset_ + e + scratch().kept_at[column_of(e)];
  }

  // Leaders get their column's total. Every thread of the block must call this.
  template <class Total>
  ABN_DEVICE Total reduce(Total (&mine)[kEach]) const {
    static_assert(sizeof(Total) <= sizeof(Tally<A>));
    Total* totals = reinterpret_cast<Total*>(scratch().totals);
    if constexpr (kTakesSmallPlanes) {
      if (plan_.shape.inner > 1) return reduce_planes(mine, totals);
    }
    return reduce_columns(mine, kPlanar ? 1 : plan_.tile_packs, totals);
  }

  // Leaders get their channel's two sums over the whole first pass. Likewise for every thread.
  ABN_DEVICE Sums<double, 2> merge_partials(const Run& run) const {
    static_assert(sizeof(Sums<double, 2>) <= sizeof(Tally<A>));
    const int64_t own = first_column() + (threadIdx.x & (columns() - 1));
    return add_partials<2>(run, own < plan_.width ? channel_of(own) : -1, columns(),
                           scratch().totals);
  }

  // Hands `visit` this thread's packs, kCount at a time, so that it can have several loads in
  // flight. Batches are filled up with packs that have no valid element. The whole packs come
  // first, in a loop that has no other case to check for; then the few others, one to a batch.
  template <int kCount, class Visit>
  ABN_DEVICE void for_each_batch(const Visit& visit) const {
    const int64_t begin = split_ * plan_.steps_per_split;
    const int steps = int(at_most(plan_.steps - begin, plan_.steps_per_split));
    if constexpr (kPlanar) {
      walk_rows<kCount>(begin, steps, visit);
    } else {
      walk_lines<kCount>(begin, steps, visit);
    }
  }

  // Zeros if `from` is null. `stream` numbers the tensors that share the stash.
  template <Stash kStash = Stash::Ignore, class U = T>
  ABN_DEVICE Pack<U, kPack> load(const void* from, const Place& place, int stream = 0) const {
    using Bits = typename Pack<U, kPack>::Bits;
    if (!from || !place.valid) return {};
    const U* first = static_cast<const U*>(from) + place.at;
    if (!place.whole) return load_pack<U, kPack>(first, place.valid);
    if constexpr (kStash == Stash::Use) {
      return {stashed(place, stream)};
    } else {
      return {*reinterpret_cast<const Bits*>(first)};
    }
  }

  // `place` must have a valid element.
  template <class U>
  ABN_DEVICE void store(void* to, const Place& place, const Pack<U, kPack>& pack) const {
    U* first = static_cast<U*>(to) + place.at;
    if (!place.whole) return store_pack(first, place.valid, pack);
    store_bits(first, pack.bits);
  }

  // Apart from `load`, so that a batch's loads are all issued before the first is waited for.
  template <Stash kStash>
  ABN_DEVICE void keep_for_later(const void* from, const Place& place, int stream,
                                 Values pack) const {
    if constexpr (kStash == Stash::Fill) {
      if (from && place.whole && place.valid) stashed(place, stream) = pack.bits;
    }
  }

  static ABN_DEVICE unsigned first_elements(int64_t count) {
    return count >= kPack ? Values::kWhole : count <= 0 ? 0 : (1u << count) - 1;
  }

 private:
  ABN_DEVICE int columns() const { return kPlanar ? 1 : plan_.tile_columns; }
  ABN_DEVICE int64_t first_column() const { return int64_t(index_) * columns(); }
  ABN_DEVICE unsigned row_of(int64_t column) const {
    return unsigned(column) / unsigned(plan_.shape.channels);
  }
  ABN_DEVICE int64_t channel_of(int64_t column) const {
    return kPlanar ? column : unsigned(column) % unsigned(plan_.shape.channels);
  }

  // Within the tile, of this thread's kth element.
  ABN_DEVICE int column_of(int k) const { return (columns_ >> 24) + (columns_ >> 3 * k & 7); }

  // The first element's column in the top byte, and three bits for how far on each element's is.
  // A pack reaches into at most two small planes.
  ABN_DEVICE unsigned find_columns() const {
    const unsigned inner = unsigned(plan_.shape.inner);
    if (!kTakesSmallPlanes || inner == 1) return offset_ << 24 | 076543210;
    const unsigned in_first = at_most(inner - offset_ % inner, 8u);
    return offset_ / inner << 24 | (011111111u >> 3 * in_first << 3 * in_first);
  }

  // Each thread leaves a total for either of its planes, and warp w gathers those of plane w.
  template <class Total>
  ABN_DEVICE Total reduce_planes(const Total (&mine)[kEach], Total* totals) const {
    const int thread = threadIdx.x, plane = thread / kWarp, inner = int(plan_.shape.inner);
    Total head{}, tail{}, total{};
#pragma unroll
    for (int k = 0; k < kEach; ++k) {
      if (column_of(k) == column_of(0)) {
        head.merge(mine[k]);
      } else {
        tail.merge(mine[k]);
      }
    }
    totals[thread] = head;
    totals[kThreads + thread] = tail;
    __syncthreads();  // every thread's two totals are in scratch
    if (plane < columns()) {
      const int first = plane * inner / kPack,
                packs = ((plane + 1) * inner - 1) / kPack + 1 - first;
      for (int i = thread % kWarp; i < packs * plan_.lanes(); i += kWarp) {
        const int pack = first + i % packs, starts_earlier = pack * kPack < plane * inner;
        total.merge(totals[starts_earlier * kThreads + i / packs * plan_.tile_packs + pack]);
      }
      merge_lanes(total, 1);
    }
    __syncthreads();  // they are all gathered, so their room is free
    if (thread % kWarp == 0) totals[plane] = total;
    __syncthreads();  // the planes' totals are in scratch
    return thread < columns() ? totals[thread] : Total{};
  }

  ABN_DEVICE uint4& stashed(const Place& place, int stream) const {
    constexpr int kStart = kScratchBytes / kPackBytes;
    return shared_memory[kStart + stream * plan_.stash_packs + place.turn * kThreads + threadIdx.x];
  }

  template <int kCount, class Visit>
  static ABN_DEVICE void visit_alone(const Place& place, const Visit& visit) {
    const Place places[kCount] = {place};
    if (place.valid) visit(places);
  }

  template <int kCount, class Visit>
  ABN_DEVICE void walk_lines(int64_t begin, int steps, const Visit& visit) const {
    const int lanes = plan_.lanes();
    const int64_t length = plan_.width * plan_.shape.inner, numel = plan_.shape.numel();
    const int64_t along = first_column() * plan_.shape.inner + offset_;
    if (int(lane_) >= at_most(lanes, steps) || along >= length) return;
    const int turns = (steps - lane_ - 1) / lanes + 1;
    const auto line_of = [&](int turn) { return begin + lane_ + int64_t(turn) * lanes; };
    // Only the tensor's last line can be short.
    const bool ends_short = line_of(turns - 1) * length + along + kPack > numel;
    const int whole_turns = plan_.aligned ? turns - ends_short : 0;

    const int stride = order_ == Order::Forwards ? lanes : -lanes;
    int64_t line = line_of(order_ == Order::Forwards ? 0 : whole_turns - 1);
    int64_t at = line * length + along;
    for (int turn = 0; turn < whole_turns; turn += kCount) {
      Place places[kCount];
#pragma unroll
      for (int u = 0; u < kCount; ++u, line += stride, at += stride * length) {
        places[u] = {at, line, turn + u < whole_turns ? Values::kWhole : 0, turn + u, true};
      }
      visit(places);
    }
#pragma unroll 1
    for (int turn = whole_turns; turn < turns; ++turn) {
      at = line_of(turn) * length + along;
      visit_alone<kCount>({at, line_of(turn), first_elements(numel - at), turn, false}, visit);
    }
  }

  template <int kCount, class Visit>
  ABN_DEVICE void walk_rows(int64_t begin, int steps, const Visit& visit) const {
    const int64_t per_row = plan_.packs_per_row, inner = plan_.shape.inner;
    const int64_t pitch = plan_.shape.channels * inner;
    const auto start_of = [&](int64_t row) { return row * pitch + index_ * inner; };
    const auto pack_at = [](int64_t start, int64_t pack) {
      return (start & ~int64_t(kPack - 1)) + pack * kPack;
    };

    // Steps are (row, pack), advanced without a division.
    int64_t row = (begin + lane_) / per_row, pack = begin + lane_ - row * per_row;
    int64_t start = start_of(row);
    const int row_stride = per_row > kThreads ? 0 : kThreads / int(per_row);
    const int pack_stride = int(kThreads - row_stride * per_row);
    for (int step = plan_.aligned ? lane_ : steps; step < steps;) {
      Place places[kCount];
#pragma unroll
      for (int u = 0; u < kCount; ++u, step += kThreads) {
        const int64_t at = pack_at(start, pack);
        const bool whole = step < steps && at >= start && at + kPack <= start + inner;
        places[u] = {at, row, whole ? Values::kWhole : 0, int(unsigned(step) / kThreads), true};
        const bool wraps = pack + pack_stride >= per_row;
        pack += wraps ? pack_stride - per_row : pack_stride;
        row += row_stride + wraps;
        start += row_stride * pitch + (wraps ? pitch : 0);
      }
      visit(places);
    }

    // What is left is the two ends of each row; or, of an unaligned tensor, everything.
    if (plan_.aligned && inner % kPack == 0) return;
    const int64_t first_row = begin / per_row, rows = (begin + steps - 1) / per_row + 1 - first_row;
#pragma unroll 1
    for (int i = lane_; i < (plan_.aligned ? 2 * rows : steps); i += kThreads) {
      row = plan_.aligned ? first_row + i / 2 : (begin + i) / per_row;
      start = start_of(row);
      const int64_t last = (start % kPack + inner - 1) / kPack;
      pack = plan_.aligned ? i % 2 * last : begin + i - row * per_row;
      const int64_t step = row * per_row + pack - begin, at = pack_at(start, pack);
      const unsigned valid = first_elements(start + inner - at) & ~first_elements(start - at);
      const bool seen = plan_.aligned && (valid == Values::kWhole || (i % 2 && last == 0));
      const bool own = step >= 0 && step < steps && !seen;
      visit_alone<kCount>({at, row, own ? valid : 0, 0, false}, visit);
    }
  }

  const Plan& plan_;
  unsigned index_, split_;
  unsigned lane_, offset_;  // this thread's first step, and its first element within the tile
  Order order_;
  unsigned columns_;
  Coefficients<A> coefficients_[kEach];
  unsigned kept_ = 0;   // the elements of a pack whose channels have a slot
  int kept_pitch_ = 0;  // kept channels in a row or line
};

}  // namespace abnkit::cuda
