// The CUDA backend of binding/ops.h: it plans, allocates and launches. `Device` provides
//   Guard, stream(), card(x)
//   empty(x, sizes, dtype), empty_like(x, dtype)
#pragma once

#include "../binding/ops.h"
#include "../common/steps.h"
#include "kernels.h"

namespace abnkit::cuda {

template <class Device>
struct Backend : Device {
  static void moments(const at::Tensor& x, const Shape& shape, double* out) {
    const DType dtype = binding::dtype_of(x);
    const Prepared prepared(x, streaming_plan(shape, dtype, Device::card(x)), {x.const_data_ptr()});
    with_kernels(dtype,
                 [&](auto kernels) { kernels.moments(prepared.passes, x.const_data_ptr(), out); });
  }

  static void statistics(const Forward& problem, const at::Tensor& x) {
    const Layer& layer = problem.layer;
    const Prepared prepared(x, streaming_plan(layer.shape, layer.dtype, Device::card(x)),
                            {problem.x});
    with_kernels(layer.dtype, [&](auto kernels) { kernels.statistics(prepared.passes, problem); });
  }

  static at::Tensor forward(const Forward& problem, const at::Tensor& x,
                            std::optional<int64_t> capacity) {
    const Shape& shape = problem.layer.shape;
    const Prepared prepared = prepare(problem, x);
    at::Tensor kept;
    // Allocate first where possible, so that running out of memory leaves nothing half written.
    const auto allocate = [&](int64_t channels) {
      kept = Device::empty(x, {shape.outer, channels, shape.inner}, x.scalar_type());
    };
    const bool counts = problem.invert && !capacity && shape.count() > 0;
    if (!counts) allocate(problem.invert ? capacity.value_or(0) : 0);
    with_kernels(problem.layer.dtype, [&](auto kernels) {
      kernels.begin_forward(prepared.passes, problem);
      if (counts) allocate(prepared.wait_and_count_risky());
      kernels.end_forward(prepared.passes, problem, {kept.data_ptr(), kept.size(1)});
    });
    return kept;
  }

  static void backward(const Backward& problem, const at::Tensor& saved) {
    const Prepared prepared = prepare(problem, saved);
    with_kernels(problem.layer.dtype,
                 [&](auto kernels) { kernels.backward(prepared.passes, problem); });
  }

  static void packed(const Packing& either, const at::Tensor& like) {
    const auto run = [&](const auto& problem) {
      const Prepared prepared = prepare(problem, like);
      switch (problem.layer.dtype) {
        case DType::Float32: return PackedKernels<DType::Float32>::run(prepared.passes, problem);
        case DType::Float16: return PackedKernels<DType::Float16>::run(prepared.passes, problem);
        default: return PackedKernels<DType::BFloat16>::run(prepared.passes, problem);
      }
    };
    std::visit(run, either);
  }

 private:
  using Tensors = std::initializer_list<const void*>;

  // The allocator reuses the memory only for later work on the same stream.
  struct Prepared {
    at::Tensor memory;
    Passes passes;

    Prepared(const at::Tensor& x, const Plan& plan, Tensors full_size)
        : memory(Device::empty(x, {Workspace::doubles(plan)}, at::kDouble)),
          passes{run_of(plan, plan), run_of(second_pass(plan, Device::card(x)), plan),
                 Device::stream()} {
      TORCH_CHECK(plan.shape.channels < (1 << 27), "abnkit: too many channels");
      passes.first.plan.aligned = passes.second.plan.aligned = are_aligned(full_size);
    }

    Run run_of(const Plan& plan, const Plan& first) const {
      return {plan, {first, memory.data_ptr<double>()}};
    }

    int64_t wait_and_count_risky() const {
      const Run& run = passes.first;
      const int64_t start = run.work.risk - static_cast<float*>(memory.data_ptr());
      const at::Tensor risk =
          memory.view(at::kFloat).narrow(0, start, run.plan.shape.channels).cpu();
      const float* values = risk.const_data_ptr<float>();
      return std::count_if(values, values + risk.numel(), [](float value) { return value > 0; });
    }
  };

  static Prepared prepare(const Forward& p, const at::Tensor& x) {
    return {x, plan_for(p, x, needs_survey(p)), {p.x, p.residual, p.out, p.packed.codes}};
  }

  static Prepared prepare(const Backward& p, const at::Tensor& saved) {
    return {saved,
            plan_for(p, saved, needs_sums(p) && needs_apply(p)),
            {p.grad, p.saved, p.residual, p.grad_x, p.grad_residual, p.packed.codes}};
  }

  template <class Problem>
  static Plan plan_for(const Problem& problem, const at::Tensor& x, bool reads_twice) {
    const Layer& layer = problem.layer;
    // A pack of 16-bit values is an octet.
    if (problem.packed.any()) return streaming_plan(layer.shape, DType::Float16, Device::card(x));
    if (!reads_twice) return streaming_plan(layer.shape, layer.dtype, Device::card(x));
    return best_plan(layer.shape, layer.dtype, Device::card(x), streams_of(problem));
  }

  template <class Visit>
  static void with_kernels(DType dtype, const Visit& visit) {
    switch (dtype) {
      case DType::Float64: return visit(Kernels<DType::Float64>());
      case DType::Float32: return visit(Kernels<DType::Float32>());
      case DType::Float16: return visit(Kernels<DType::Float16>());
      default: return visit(Kernels<DType::BFloat16>());
    }
  }
};

}  // namespace abnkit::cuda
