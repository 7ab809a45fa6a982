// The 8-bit ops of abnkit/ops/schemas.py over any backend, which adds to what ops.h asks of it
//   packed(problem, like)   runs one pass
#pragma once

#include <torch/library.h>

#include <tuple>

#include "../common/packing.h"
#include "tensors.h"

namespace abnkit::binding {

template <class Backend>
class PackedOps {
 public:
  static std::tuple<Tensor, Tensor, Tensor, Tensor> pack(const Tensor& x,
                                                         const MaybeTensor& residual,
                                                         const Tensor& table, int64_t activation,
                                                         double param) {
    Call call(PackedPass::Pack, x, x.scalar_type(), residual, table, activation, param);
    const Blocks& blocks = call.problem.blocks;
    const int64_t side_bytes = has_kink(Activation(activation)) ? blocks.side_bytes() : 0;
    const Tensor codes = Backend::empty_like(x, at::kByte), out = call.fresh();
    const Tensor ranges = x.new_empty({blocks.count(), 2, blocks.channels}, at::kFloat);
    const Tensor sides = x.new_empty({blocks.runs(), side_bytes}, at::kByte);
    call.problem.x = x.const_data_ptr();
    call.problem.out = out.data_ptr();
    call.run(codes, ranges, sides);
    return {out, codes, ranges, sides};
  }

  static Tensor unpack(const Tensor& codes, const MaybeTensor& residual, const Tensor& table,
                       const Tensor& ranges, int64_t activation, double param,
                       at::ScalarType dtype) {
    Call call(PackedPass::Unpack, codes, dtype, residual, table, activation, param);
    const Tensor out = call.fresh();
    call.problem.out = out.data_ptr();
    call.run(codes, ranges, {});
    return out;
  }

  static Tensor packed_sums(const Tensor& grad, const Tensor& codes, const MaybeTensor& residual,
                            const Tensor& table, const Tensor& ranges, const Tensor& sides,
                            int64_t activation, double param) {
    Call call(PackedPass::Sums, codes, grad.scalar_type(), residual, table, activation, param);
    const Blocks& blocks = call.problem.blocks;
    const Tensor grad_in = call.conformed(grad, "grad");
    const Tensor partials = codes.new_empty({blocks.count(), 2, blocks.channels}, at::kFloat);
    call.problem.grad = grad_in.const_data_ptr();
    call.problem.partials = partials.data_ptr<float>();
    call.run(codes, ranges, sides);
    Tensor sums =
        codes.new_full({3, blocks.channels}, call.problem.layer.shape.count(), at::kDouble);
    sums.narrow(0, 1, 2).copy_(partials.sum(at::IntArrayRef{0}, false, at::kDouble));
    return sums;
  }

  static std::tuple<MaybeTensor, MaybeTensor> packed_backward(
      const Tensor& grad, const Tensor& codes, const MaybeTensor& residual, const Tensor& table,
      const Tensor& ranges, const Tensor& sides, int64_t activation, double param,
      const MaybeTensor& sums, std::array<bool, 2> wanted) {
    Call call(PackedPass::Apply, codes, grad.scalar_type(), residual, table, activation, param);
    const Tensor grad_in = call.conformed(grad, "grad");
    const Tensor grad_x = wanted[0] ? call.fresh() : Tensor();
    const Tensor grad_residual = wanted[1] ? call.fresh() : Tensor();
    call.problem.grad = grad_in.const_data_ptr();
    call.problem.sums = flat<double>(sums, 3 * codes.size(1), codes, "sums");
    call.problem.out = data_of(grad_x);
    call.problem.grad_residual = data_of(grad_residual);
    if (wanted[0] || wanted[1]) call.run(codes, ranges, sides);
    return {maybe(grad_x), maybe(grad_residual)};
  }

  static void register_in(torch::Library& library) {
    library.impl("pack", TORCH_FN(pack));
    library.impl("unpack", TORCH_FN(unpack));
    library.impl("packed_sums", TORCH_FN(packed_sums));
    library.impl("packed_backward", TORCH_FN(packed_backward));
  }

 private:
  // What the four ops share. `like` gives the shape and layout, and `dtype` the layer's dtype.
  struct Call {
    const typename Backend::Guard guard;
    const Tensor& like;
    const at::ScalarType dtype;
    Tensor addend;
    Packing problem{};

    Call(PackedPass pass, const Tensor& like, at::ScalarType dtype, const MaybeTensor& residual,
         const Tensor& table, int64_t activation, double param)
        : guard(like.device()), like(like), dtype(dtype) {
      TORCH_CHECK(dtype != at::kDouble, "abnkit: float64 is not packed");
      problem.pass = pass;
      problem.layer = describe_layer(like, dtype, true, activation, param, false);
      const Shape& shape = problem.layer.shape;
      // With one position an image, as in (N, C), the rows are the positions of a single image.
      const int64_t images = shape.count() > like.size(0) ? like.size(0) : 1;
      problem.blocks = {images, shape.channels, shape.count() / images, shape.inner > 1};
      problem.table = table_of(table, like);
      if (present(residual)) addend = conformed(*residual, "residual");
      problem.residual = const_data_of(addend);
    }

    Tensor fresh() const { return Backend::empty_like(like, dtype); }

    Tensor conformed(const Tensor& tensor, const char* name) const {
      check_matches(tensor, like, name);
      const bool usable = tensor.scalar_type() == dtype && strided_like(tensor, like);
      return usable ? tensor : fresh().copy_(tensor);
    }

    void run(const Tensor& codes, const Tensor& ranges, const MaybeTensor& sides) {
      const Blocks& blocks = problem.blocks;
      const Tensor scratch = like.new_empty({kCoefficientRows, blocks.channels}, at::kFloat);
      problem.coefficients = scratch.data_ptr<float>();
      problem.codes = codes.data_ptr<uint8_t>();
      problem.ranges = flat<float>(ranges, 2 * blocks.count() * blocks.channels, like, "ranges");
      if (has_kink(problem.layer.activation)) {
        problem.sides = flat<uint8_t>(sides, blocks.runs() * blocks.side_bytes(), like, "sides");
      }
      Backend::packed(problem, like);
    }
  };
};

}  // namespace abnkit::binding
