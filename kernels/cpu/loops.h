// The two inner loops. They alone are compiled once for each pass; the walkers that call them
// are compiled once for each dtype.
#pragma once

#include <algorithm>

#include "passes.h"
#include "simd.h"

namespace abnkit::cpu {

// The tensors of a pass, each null if absent. All have one layout, except `kept`.
template <class T>
struct Streams {
  const T* source = nullptr;
  const T* residual = nullptr;
  const T* grad = nullptr;
  T* out = nullptr;
  T* grad_residual = nullptr;
  const T* kept = nullptr;

  Streams advanced(int64_t by) const {
    const auto step = [by](auto* pointer) { return pointer ? pointer + by : pointer; };
    return {step(source), step(residual), step(grad), step(out), step(grad_residual), kept};
  }
};

// `rows` runs of `length` elements, `pitch` apart (`kept_pitch` in the kept stream).
struct Tile {
  int64_t rows, length, pitch, kept_pitch;
};

using Sums = std::array<double, kMostSums>;

// A float32 lane adds at most about this many terms before its sum moves to float64.
constexpr int64_t kTermsPerFlush = 128;

template <class Pass, class T>
ABN_INLINE Inputs<Vec<T>> read(const Streams<T>& streams, int64_t at, int64_t kept_at) {
  const Vec<T> zero(0);
  return {load_wide(streams.source + at),
          streams.residual ? load_wide(streams.residual + at) : zero,
          Pass::kReadsGrad ? load_wide(streams.grad + at) : zero,
          Pass::kReadsKept ? load_wide(streams.kept + kept_at) : zero};
}

template <class Pass, class T>
ABN_INLINE void write(const Streams<T>& streams, int64_t at, const Results<Vec<T>>& results) {
  if (!Pass::kReadsGrad || streams.out) store_narrow(streams.out + at, results[0]);
  if (Pass::kReadsGrad && streams.grad_residual)
    store_narrow(streams.grad_residual + at, results[1]);
}

template <int kSums, class V>
ABN_INLINE void add(Results<V>& sums, const Results<V>& terms) {
  if constexpr (kSums > 0) sums[0] = sums[0] + terms[0];
  if constexpr (kSums > 1) sums[1] = sums[1] + terms[1];
  if constexpr (kSums > 2) sums[2] = sums[2] + terms[2];
}

template <class V>
double total(V lanes) {
  typename V::value_type values[V::size()];
  lanes.store(values);
  double sum = 0;
  for (const auto value : values) sum += value;
  return sum;
}

// Rows of one channel, each at least a vector long. A row's ragged end is covered by a last whole
// vector that overlaps the one before it, which is cheaper than a masked or scalar tail.
template <class T, class Pass>
ABN_INLINE Sums plane_loop(const Settings settings, const Streams<T> streams, const Tile tile,
                           const Coefficients<Wide<T>>& scalars) {
  using V = Vec<T>;
  constexpr int64_t lanes = kLanes<T>;
  const Pass pass(settings);
  const Coefficients<V> channel{V(scalars.centre), V(scalars.scale),  V(scalars.shift),
                                V(scalars.tilt),   V(scalars.offset), V(scalars.kept),
                                V(scalars.slope)};
  const int64_t last = tile.length - lanes;
  const auto compute = [&](int64_t row, int64_t i) {
    const int64_t at = row * tile.pitch + i;
    if constexpr (Pass::kSums == 0) {
      // This pass works from cache, so memory is free to fetch the next channel's row.
      __builtin_prefetch(streams.source + at + tile.length, 0, 2);
      if (Pass::kReadsGrad) __builtin_prefetch(streams.grad + at + tile.length, 0, 2);
    }
    return pass(read<Pass>(streams, at, row * tile.kept_pitch + i), channel);
  };

  if constexpr (Pass::kSums == 0) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      // First, because in place the loop overwrites the overlap.
      const Results<V> end = compute(row, last);
      for (int64_t i = 0; i < last; i += lanes) {
        write<Pass>(streams, row * tile.pitch + i, compute(row, i));
      }
      write<Pass>(streams, row * tile.pitch + last, end);
    }
    return {};
  } else {
    const V zero(0);
    const V unseen = V::arange(0, 1) >= V((lanes - tile.length % lanes) % lanes);
    Sums sums{};
    Results<V> partial{zero, zero, zero};
    int64_t terms = 0;
    const auto flush = [&] {
      if constexpr (Pass::kSums > 0) sums[0] += total(partial[0]);
      if constexpr (Pass::kSums > 1) sums[1] += total(partial[1]);
      if constexpr (Pass::kSums > 2) sums[2] += total(partial[2]);
      partial = {zero, zero, zero};
      terms = 0;
    };
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t i = 0; i < last;) {
        const int64_t stop = std::min(last, i + kTermsPerFlush * lanes);
        terms += (stop - i) / lanes;
        for (; i < stop; i += lanes) add<Pass::kSums>(partial, compute(row, i));
        if (terms >= kTermsPerFlush) flush();
      }
      const Results<V> end = compute(row, last);
      add<Pass::kSums, V>(partial, {end[0] & unseen, end[1] & unseen, end[2] & unseen});
      if (++terms >= kTermsPerFlush) flush();
    }
    flush();
    return sums;
  }
}

// Rows of whole vectors, in which each lane has coefficients and sums of its own.
template <class T, class Pass>
ABN_INLINE void column_loop(const Settings settings, const Streams<T> streams, const Tile tile,
                            const Coefficients<Vec<T>>* columns, Results<Vec<T>>* sums) {
  const Pass pass(settings);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0, column = 0; i < tile.length; i += kLanes<T>, ++column) {
      const int64_t at = row * tile.pitch + i;
      const auto results =
          pass(read<Pass>(streams, at, row * tile.kept_pitch + i), columns[column]);
      // The hardware's prefetcher starts afresh on each page.
      constexpr int64_t ahead = 4096 / sizeof(T);
      __builtin_prefetch(streams.source + at + ahead, 0, 2);
      if (Pass::kReadsGrad) __builtin_prefetch(streams.grad + at + ahead, 0, 2);
      if (Pass::kSums == 0 && streams.out) __builtin_prefetch(streams.out + at + ahead, 1, 2);
      if constexpr (Pass::kSums == 0) {
        write<Pass>(streams, at, results);
      } else {
        add<Pass::kSums>(sums[column], results);
      }
    }
  }
}

// Compiles `kLoop` twice. In the copy for training without a residual, the branches on what is
// present fold away.
template <class T, class Pass, auto kLoop, class... Rest>
__attribute__((flatten)) auto specialised(const Settings& settings, const Streams<T> streams,
                                          const Tile tile, Rest... rest) {
  if (!streams.residual && settings.training && (Pass::kSums > 0 || streams.out)) {
    const Streams<T> plain{streams.source, nullptr, streams.grad,
                           streams.out,    nullptr, streams.kept};
    return kLoop({settings.param, true}, plain, tile, rest...);
  }
  return kLoop(settings, streams, tile, rest...);
}

// A pass with its type erased.
template <class T>
struct Loops {
  Sums (*planes)(const Settings&, Streams<T>, Tile, const Coefficients<Wide<T>>&);
  void (*columns)(const Settings&, Streams<T>, Tile, const Coefficients<Vec<T>>*, Results<Vec<T>>*);
  int sums;
};

template <class T, class Pass>
constexpr Loops<T> loops_of() {
  using V = Vec<T>;
  return {specialised<T, Pass, plane_loop<T, Pass>, const Coefficients<Wide<T>>&>,
          specialised<T, Pass, column_loop<T, Pass>, const Coefficients<V>*, Results<V>*>,
          Pass::kSums};
}

}  // namespace abnkit::cpu
