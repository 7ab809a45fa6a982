// The ops of abnkit/ops/scatter.py over any backend: they check, allocate and describe, and
// `Backend` computes. It provides:
//   Guard                   makes a tensor's device the current one
//   empty(like, rows)       a (rows, C) result
//   group(index, voxels)    returns Scatter's `order` and `starts`
//   scatter(problem, src), gather(problem)
#pragma once

#include <torch/library.h>

#include <tuple>

#include "../common/scatter.h"
#include "tensors.h"

namespace abnkit::binding {

template <class Backend>
struct ScatterOps {
  using Guard = typename Backend::Guard;

  static std::tuple<Tensor, Tensor> scatter(const Tensor& src, const Tensor& index, int64_t size,
                                            int64_t reduction) {
    const Guard guard(src.device());
    const Cloud cloud = describe(src, index, size);
    check_rows(src, cloud.points, src, "src");
    const Tensor out = Backend::empty(src, size);
    return {out, reduce(cloud, reduction_of(reduction), src, index, out).diff()};
  }

  static Tensor scatter_backward(const Tensor& grad, const Tensor& index, const MaybeTensor& counts,
                                 const MaybeTensor& src, int64_t reduction) {
    const Guard guard(grad.device());
    const Cloud cloud = describe(grad, index, grad.size(0));
    const Reduction kind = reduction_of(reduction);
    check_rows(grad, cloud.voxels, grad, "grad");
    TORCH_CHECK(
        present(counts) == (kind == Reduction::Mean) && present(src) == (kind == Reduction::Max),
        "abnkit: the gradient of the mean takes counts, and that of max takes src");
    const Tensor grad_src = Backend::empty(grad, cloud.points);
    Gather problem{};
    problem.cloud = cloud;
    problem.grad = grad.const_data_ptr();
    problem.counts = flat<int64_t>(counts, cloud.voxels, grad, "counts");
    problem.grad_src = grad_src.data_ptr();

    // Ties have to be counted anyway, so the peaks are found again and were not kept.
    Tensor peaks, shares;
    if (kind == Reduction::Max) {
      check_rows(*src, cloud.points, grad, "src");
      TORCH_CHECK(cloud.points <= UINT32_MAX, "abnkit: too many points for the gradient of max");
      peaks = Backend::empty(grad, cloud.voxels);
      shares = Backend::empty(grad, cloud.voxels);
      reduce(cloud, kind, *src, index, peaks, grad, shares);
      problem.grad = shares.const_data_ptr();
      problem.src = src->const_data_ptr();
      problem.peaks = peaks.const_data_ptr();
    }
    if (grad_src.numel() > 0) Backend::gather(problem);
    return grad_src;
  }

  static void register_in(torch::Library& library) {
    library.impl("scatter", TORCH_FN(scatter));
    library.impl("scatter_backward", TORCH_FN(scatter_backward));
  }

 private:
  // Returns `starts`.
  static Tensor reduce(const Cloud& cloud, Reduction reduction, const Tensor& src,
                       const Tensor& index, const Tensor& out, const Tensor& grad = {},
                       const Tensor& shares = {}) {
    const auto [order, starts] = Backend::group(index, cloud.voxels);
    const Scatter problem{cloud,
                          reduction,
                          src.const_data_ptr(),
                          order.template const_data_ptr<int64_t>(),
                          starts.template const_data_ptr<int64_t>(),
                          out.data_ptr(),
                          const_data_of(grad),
                          data_of(shares)};
    if (out.numel() > 0) Backend::scatter(problem, src);
    return starts;
  }

  static Reduction reduction_of(int64_t code) {
    TORCH_CHECK(code >= 0 && code < int64_t(Reduction::End), "abnkit: unknown reduction ", code);
    return Reduction(code);
  }

  static Cloud describe(const Tensor& rows, const Tensor& index, int64_t voxels) {
    TORCH_CHECK(rows.dim() == 2 && index.dim() == 1 && index.scalar_type() == at::kLong,
                "abnkit: scatter takes a matrix and a vector of int64");
    TORCH_CHECK(voxels >= 0 && voxels < INT64_MAX, "abnkit: there cannot be ", voxels, " voxels");
    const int64_t points = index.size(0);
    return {dtype_of(rows), points, voxels, rows.size(1),
            flat<int64_t>(index, points, rows, "index")};
  }

  static void check_rows(const Tensor& tensor, int64_t rows, const Tensor& like, const char* name) {
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef({rows, like.size(1)}) && tensor.is_contiguous() &&
                    tensor.dtype() == like.dtype() && tensor.device() == like.device(),
                "abnkit: ", name, " must be a contiguous (", rows, ", ", like.size(1), ") of ",
                like.dtype(), " on ", like.device());
    check_allocated(tensor, name);
  }
};

}  // namespace abnkit::binding

// One more macro, so that a namespace given by -D is expanded before torch pastes it.
#define ABN_REGISTER_SCATTER(name, key, Backend)                \
  TORCH_LIBRARY_IMPL(name, key, library) {                      \
    abnkit::binding::ScatterOps<Backend>::register_in(library); \
  }
