// Which kernels run, and in what order.
#pragma once

#include "backward.cuh"
#include "forward.cuh"
#include "launcher.cuh"

namespace abnkit::cuda {

template <class Problem>
void launch_on_chip(void (*kernel)(Run, Problem), const Run& run, const Problem& problem,
                    cudaStream_t stream) {
  const int64_t bytes = run.plan.shared_bytes(streams_of(problem));
  // Past 48 KiB a kernel has to opt in. Always to one size, as other threads launch it too.
  if (bytes > 48 * 1024) {
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    check(cudaFuncSetAttribute(kernel, attribute, run.plan.most_shared_bytes));
  }
  launch(kernel, run.plan.blocks(), bytes, stream, run, problem);
}

template <class Kernel, class... Rest>
void launch_tiles(Kernel kernel, const Run& run, cudaStream_t stream, const Rest&... rest) {
  launch(kernel, run.plan.blocks(), kScratchBytes, stream, run, rest...);
}

template <class Kernel, class... Rest>
void launch_channels(Kernel kernel, const Passes& passes, const Rest&... rest) {
  const Run& run = passes.first;
  launch(kernel, channel_blocks(run.plan), kScratchBytes, passes.stream, run, rest...);
}

template <class T, bool kRectifier, int kValues = Pack<T>::kSize, class Visit>
void with_walk(const Plan& plan, const Visit& visit) {
  if (plan.planar) return visit(static_cast<Tile<T, true, kRectifier, kValues>*>(nullptr));
  visit(static_cast<Tile<T, false, kRectifier, kValues>*>(nullptr));
}

template <class T, int kValues = Pack<T>::kSize, class Visit>
void with_tile(const Plan& plan, Activation activation, const Visit& visit) {
  if (is_rectifier(activation)) return with_walk<T, true, kValues>(plan, visit);
  with_walk<T, false, kValues>(plan, visit);
}

template <class T, bool kResidual, int kValues = Pack<T>::kSize>
void launch_survey(const Passes& passes, const Forward& problem) {
  with_walk<T, true, kValues>(passes.first.plan, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    launch_tiles(survey_kernel<Tile, kResidual>, passes.first, passes.stream, problem);
  });
}

// All that comes before the normalising pass of a streaming layer that does not invert.
template <class T, int kValues = Pack<T>::kSize>
void prepare_statistics(const Passes& passes, const Forward& problem) {
  if (problem.rebuilds) return;
  if (needs_survey(problem)) launch_survey<T, false, kValues>(passes, problem);
  if (!settles_late(passes.first.plan, problem)) {
    launch_channels(statistics_kernel<T>, passes, problem);
  }
}

template <class Tile, class Source>
void stream_backward(const Passes& passes, const Backward& problem) {
  if (needs_sums(problem)) {
    launch_tiles(sums_kernel<Tile, Source>, passes.first, passes.stream, problem);
  }
  if (needs_apply(problem)) {
    launch_tiles(apply_kernel<Tile, Source>, passes.second, passes.stream, problem);
  } else if (needs_sums(problem)) {
    launch_channels(totals_kernel<typename Tile::T>, passes, problem);
  }
}

template <DType kDType>
void Kernels<kDType>::moments(const Passes& passes, const void* x, double* moments) {
  using T = Stored<kDType>;
  Forward problem{};
  problem.x = x;
  if (passes.first.plan.steps > 0) launch_survey<T, false>(passes, problem);
  launch_channels(moments_kernel<T>, passes, moments);
}

template <DType kDType>
void Kernels<kDType>::statistics(const Passes& passes, const Forward& problem) {
  using T = Stored<kDType>;
  prepare_statistics<T>(passes, problem);
  if (settles_late(passes.first.plan, problem)) {
    launch_channels(table_kernel<T>, passes, problem);
  } else if (tracks(problem)) {
    launch(count_kernel<T>, 1, 0, passes.stream, passes.first, problem);
  }
}

template <DType kDType>
void Kernels<kDType>::begin_forward(const Passes& passes, const Forward& problem) {
  using T = Stored<kDType>;
  const Run& run = passes.first;
  if (run.plan.on_chip()) {
    return with_tile<T>(run.plan, problem.layer.activation, [&](auto* tile) {
      using Tile = std::remove_pointer_t<decltype(tile)>;
      launch_on_chip(forward_on_chip_kernel<Tile>, run, problem, passes.stream);
    });
  }
  if (problem.invert && problem.residual && needs_survey(problem)) {
    launch_survey<T, true>(passes, problem);
    launch_channels(statistics_kernel<T>, passes, problem);
  } else {
    prepare_statistics<T>(passes, problem);
  }
  if (!measures_saturation(problem)) return;
  with_walk<T, false>(run.plan, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    launch_tiles(saturation_kernel<Tile>, run, passes.stream, problem);
  });
  launch_channels(must_keep_kernel<T>, passes, problem);
}

template <DType kDType>
void Kernels<kDType>::end_forward(const Passes& passes, const Forward& problem, Kept kept) {
  const Run& run = passes.second;
  // On chip with no channel to keep, all that is left is to count the batch.
  if (run.plan.on_chip() && !problem.invert) {
    if (tracks(problem)) launch(count_kernel<Stored<kDType>>, 1, 0, passes.stream, run, problem);
    return;
  }
  with_tile<Stored<kDType>>(run.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    launch_tiles(normalise_kernel<Tile>, run, passes.stream, problem, kept);
  });
}

template <DType kDType>
void Kernels<kDType>::backward(const Passes& passes, const Backward& problem) {
  const Run& run = passes.first;
  with_tile<Stored<kDType>>(run.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if (run.plan.on_chip()) {
      return launch_on_chip(backward_on_chip_kernel<Tile>, run, problem, passes.stream);
    }
    if constexpr (Tile::kRectifier) {
      if (!problem.residual) return stream_backward<Tile, SavedTensor<false>>(passes, problem);
    }
    stream_backward<Tile, SavedTensor<true>>(passes, problem);
  });
}

}  // namespace abnkit::cuda
