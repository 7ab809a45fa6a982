// Registers the CPU's scatter kernels under the namespace that the build names.

// The generic build's vectors are wider than a register, but only inlined functions take them.
#pragma GCC diagnostic ignored "-Wpsabi"

#include "../binding/scatter.h"

#include "channel_array.h"
#include "huge_pages.h"
#include "scatter_groups.h"
#include "scatter_loops.h"

namespace abnkit::cpu {

struct ScatterBackend {
  struct Guard {
    explicit Guard(c10::Device) {}
  };

  static at::Tensor empty(const at::Tensor& like, int64_t rows) {
    at::Tensor fresh = like.new_empty({rows, like.size(1)});
    advise_huge_pages(fresh);
    return fresh;
  }

  static std::pair<at::Tensor, at::Tensor> group(const at::Tensor& index, int64_t voxels) {
    const at::Tensor order = index.new_empty(index.sizes()), starts = index.new_empty({voxels + 1});
    group_points(index.const_data_ptr<int64_t>(), index.size(0), voxels, order.data_ptr<int64_t>(),
                 starts.data_ptr<int64_t>());
    return {order, starts};
  }

  static void scatter(const Scatter& problem, const at::Tensor&) {
    with_dtype(problem.cloud.dtype, [&](auto type) { scatter_points<decltype(type)>(problem); });
  }

  static void gather(const Gather& problem) {
    with_dtype(problem.cloud.dtype, [&](auto type) { gather_gradient<decltype(type)>(problem); });
  }
};

}  // namespace abnkit::cpu

ABN_REGISTER_SCATTER(ABN_NAMESPACE, CPU, abnkit::cpu::ScatterBackend)
