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

template <class T, class Visit>
void with_tile(const Plan& plan, Activation activation, const Visit& visit) {
  const bool rectifier = is_rectifier(activation);
  if (plan.planar && rectifier) return visit(static_cast<Tile<T, true, true>*>(nullptr));
  if (plan.planar) return visit(static_cast<Tile<T, true, false>*>(nullptr));
  if (rectifier) return visit(static_cast<Tile<T, false, true>*>(nullptr));
  visit(static_cast<Tile<T, false, false>*>(nullptr));
}

template <DType kDType>
void Kernels<kDType>::moments(const Run& run, const void* x, double* moments, cudaStream_t stream) {
  using T = Stored<kDType>;
  const void* no_residual = nullptr;
  with_tile<T>(run.plan, Activation::Identity, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if (run.plan.steps == 0) return;
    launch(survey_kernel<Tile>, run.plan.blocks(), kScratchBytes, stream, run, x, no_residual);
  });
  launch(moments_kernel<T>, channel_blocks(run.plan), kScratchBytes, stream, run, x, moments);
}

template <DType kDType>
void Kernels<kDType>::begin_forward(const Run& run, const Forward& problem, cudaStream_t stream) {
  using T = Stored<kDType>;
  const int64_t blocks = run.plan.blocks(), by_channel = channel_blocks(run.plan);
  with_tile<T>(run.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if (run.plan.on_chip()) {
      return launch_on_chip(forward_on_chip_kernel<Tile>, run, problem, stream);
    }
    if (needs_survey(problem)) {
      const void* residual = problem.invert ? problem.residual : nullptr;
      launch(survey_kernel<Tile>, blocks, kScratchBytes, stream, run, problem.x, residual);
    }
    launch(statistics_kernel<T>, by_channel, kScratchBytes, stream, run, problem);
    if (measures_saturation(problem)) {
      launch(saturation_kernel<Tile>, blocks, kScratchBytes, stream, run, problem);
      launch(must_keep_kernel<T>, by_channel, kScratchBytes, stream, run, problem);
    }
  });
}

template <DType kDType>
void Kernels<kDType>::end_forward(const Run& run, const Forward& problem, Kept kept,
                                  cudaStream_t stream) {
  // On chip with no channel to keep, or with no output, all that is left is to count the batch.
  const bool done = !problem.out || (run.plan.on_chip() && !problem.invert);
  if (done && !tracks(problem)) return;
  with_tile<Stored<kDType>>(run.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const int64_t blocks = done ? 1 : run.plan.blocks();
    launch(normalise_kernel<Tile>, blocks, kScratchBytes, stream, run, problem, kept);
  });
}

template <DType kDType>
void Kernels<kDType>::backward(const Run& run, const Backward& problem, cudaStream_t stream) {
  using T = Stored<kDType>;
  with_tile<T>(run.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if (run.plan.on_chip()) {
      return launch_on_chip(backward_on_chip_kernel<Tile>, run, problem, stream);
    }
    if (needs_sums(problem)) {
      launch(sums_kernel<Tile>, run.plan.blocks(), kScratchBytes, stream, run, problem);
      launch(totals_kernel<T>, channel_blocks(run.plan), kScratchBytes, stream, run, problem);
    }
    if (needs_apply(problem)) {
      launch(apply_kernel<Tile>, run.plan.blocks(), kScratchBytes, stream, run, problem);
    }
  });
}

}  // namespace abnkit::cuda
