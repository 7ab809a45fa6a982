// Registers the CPU kernels under the namespace that the build names, such as abnkit_avx2.
#include "../binding/group_ops.h"
#include "../binding/ops.h"
#include "backend.h"
#include "channel_array.h"
#include "huge_pages.h"
#include "packed_groups.h"

namespace abnkit::cpu {

struct Backend {
  struct Guard {
    explicit Guard(c10::Device) {}
  };

  static at::Tensor empty_like(const at::Tensor& x, at::ScalarType dtype) {
    at::Tensor fresh = x.new_empty_strided(x.sizes(), x.strides(), x.options().dtype(dtype));
    advise_huge_pages(fresh);
    return fresh;
  }

  static void moments(const at::Tensor& x, const Shape& shape, double* out) {
    with_dtype(binding::dtype_of(x), [&](auto type) {
      Kernels<decltype(type)>::moments(shape, x.const_data_ptr(), out);
    });
  }

  static void statistics(const Forward& problem, const at::Tensor&) {
    with_dtype(problem.layer.dtype,
               [&](auto type) { Kernels<decltype(type)>::forward(problem, nullptr); });
  }

  static at::Tensor forward(const Forward& problem, const at::Tensor& x,
                            std::optional<int64_t> capacity) {
    TORCH_CHECK(!capacity, "abnkit: the CPU kernels count kept channels, and take no capacity");
    const Shape& shape = problem.layer.shape;
    if (problem.out && problem.out != problem.x) advise_huge_pages(problem.out, x.nbytes());
    at::Tensor kept;
    const AllocateKept allocate = [&](int64_t channels) {
      kept = x.new_empty({shape.outer, channels, shape.inner});
      return kept.data_ptr();
    };
    with_dtype(problem.layer.dtype,
               [&](auto type) { Kernels<decltype(type)>::forward(problem, allocate); });
    if (!kept.defined()) allocate(0);
    return kept;
  }

  static void backward(const Backward& problem, const at::Tensor&) {
    for (int64_t c = 0; problem.slots && c < problem.layer.shape.channels; ++c) {
      TORCH_CHECK(problem.slots[c] < problem.kept_channels, "abnkit: a slot lies outside kept");
    }
    with_dtype(problem.layer.dtype, [&](auto type) { Kernels<decltype(type)>::backward(problem); });
  }

  static void packed(const Packing& problem, const at::Tensor&) { run_packed(problem); }
};

struct GroupBackend : Backend {
  static void forward(const GroupForward& problem, const at::Tensor&) {
    if (problem.packed.any()) return run_packed_groups(problem);
    with_dtype(problem.groups.layer.dtype,
               [&](auto type) { Kernels<decltype(type)>::group_forward(problem); });
  }

  static void backward(const GroupBackward& problem, const at::Tensor&) {
    if (problem.packed.any()) return run_packed_groups(problem);
    with_dtype(problem.groups.layer.dtype,
               [&](auto type) { Kernels<decltype(type)>::group_backward(problem); });
  }
};

}  // namespace abnkit::cpu

ABN_REGISTER(ABN_NAMESPACE, CPU, abnkit::cpu::Backend)
ABN_REGISTER_GROUPS(ABN_NAMESPACE, CPU, abnkit::cpu::GroupBackend)
