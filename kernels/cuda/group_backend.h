// The CUDA backend of binding/group_ops.h: it plans, allocates and launches. `Device` is as for
// backend.h.
#pragma once

#include "../binding/group_ops.h"
#include "groups.h"

namespace abnkit::cuda {

template <class Device>
struct GroupBackend : Device {
  static void forward(const GroupForward& p, const at::Tensor& x) {
    launch(p, x, are_aligned({p.x, p.residual, p.out, p.packed.codes}));
  }

  static void backward(const GroupBackward& p, const at::Tensor& x) {
    launch(p, x, are_aligned({p.grad, p.x, p.residual, p.grad_x, p.grad_residual, p.packed.codes}));
  }

 private:
  template <class Problem>
  static void launch(Problem problem, const at::Tensor& x, bool aligned) {
    Groups& groups = problem.groups;
    if (groups.layer.shape.inner > 1) groups = groups.as_one_slab();
    TORCH_CHECK(groups.layer.shape.channels < (1 << 27), "abnkit: too many samples or channels");
    // A pack of 16-bit values is an octet.
    const DType unit = problem.packed.any() ? DType::Float16 : groups.layer.dtype;
    Plan plan = group_plan(groups, unit, Device::card(x));
    plan.aligned = aligned && (groups.slabs == 1 || plan.shape.numel() % pack_elements(unit) == 0);

    // The allocator reuses the memory only for later work on the same stream.
    const int64_t rows = groups.groups() + groups.slabs * plan.partials();
    const at::Tensor memory = Device::empty(x, {3 * rows}, at::kDouble);
    const GroupRun run{plan, groups.slabs * plan.blocks(),
                       static_cast<ParameterSums*>(memory.data_ptr()),
                       memory.data_ptr<double>() + 3 * groups.groups()};
    const cudaStream_t stream = Device::stream();
    switch (groups.layer.dtype) {
      case DType::Float64: return GroupKernels<DType::Float64>::run(run, problem, stream);
      case DType::Float32: return GroupKernels<DType::Float32>::run(run, problem, stream);
      case DType::Float16: return GroupKernels<DType::Float16>::run(run, problem, stream);
      default: return GroupKernels<DType::BFloat16>::run(run, problem, stream);
    }
  }
};

}  // namespace abnkit::cuda
