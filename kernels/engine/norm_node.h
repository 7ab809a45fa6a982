// The autograd node of a norm, and of each addition or activation that it takes in.
//
// These nodes form a chain of stock PyTorch's shape, so a hook, a second reader or `autograd.grad`
// finds the gradient of every tensor between them. Each node also has edges straight to the norm's
// operands. Once the tensors below it are known to have died unread, it uses those edges, and one
// kernel does the work of the whole chain.
#pragma once

#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/function.h>

#include "norm.h"

namespace abnkit::engine {

using torch::autograd::Edge;
using torch::autograd::variable_list;

enum Slot { kX, kResidual, kWeight, kBias, kSlope, kAbsorbed, kSlots };

// What backward starts from: one row of the table in abnkit/ops/schemas.py.
struct Form {
  std::shared_ptr<Saved> source, residual, kept;
  Tensor slots;
  Object forecast;  // checks that there was room for the kept channels
};

struct NormBackward final : torch::autograd::Node {
  Norm norm;
  Form form;
  std::optional<Form> lean;       // a smaller form, which serves only the whole chain
  std::shared_ptr<Saved> output;  // gets its tensor if other code may write to the output
  bool is_whole = false, is_covered = false;

  std::string name() const override {
    return norm.affine.defined() ? "ActivatedGroupNormBackward" : "ActivatedBatchNormBackward";
  }

  void release_variables() override {
    const Lock lock;
    form = {};
    lean.reset();
    output = nullptr;
  }

  // Takes over the work of the nodes below, if nothing else can reach them. Between two of those,
  // there may be the nodes of aliases, by which a tensor subclass wraps its results.
  bool join() {
    if (is_whole) return true;
    c10::SmallVector<NormBackward*, 2> below;
    for (const Edge* edge = &next_edge(kAbsorbed); edge->is_valid();) {
      Node& node = *edge->function;
      if (edge->function.use_count() > 1 || has_hooks(node)) return false;
      auto* own = dynamic_cast<NormBackward*>(&node);
      if (own) below.push_back(own);
      edge = &node.next_edge(own ? kAbsorbed : 0);
    }
    for (NormBackward* node : below) {
      node->is_covered = true;
      node->release_variables();
    }
    if (lean) form = *std::exchange(lean, std::nullopt);
    return is_whole = true;
  }

  // Whether a tensor that it has taken in has a hook, as FSDP gives each unit's output.
  bool is_hooked_below() const {
    for (const Edge* edge = &next_edge(kAbsorbed); edge->is_valid();) {
      Node& node = *edge->function;
      if (has_hooks(node)) return true;
      edge = &node.next_edge(dynamic_cast<NormBackward*>(&node) ? kAbsorbed : 0);
    }
    return false;
  }

 protected:
  variable_list apply(variable_list&& grads) override {
    variable_list results(kSlots);
    Tensor& grad = grads[0];
    if (is_covered) return results;
    {
      const Lock lock;
      // Ending forward may change `form`, so it must not happen while that is being read.
      if (form.source) std::shared_ptr(form.source->playback)->end_forward_if_open();
      join();
    }
    // The other ranks wait for this one's sums, even if they are zero.
    if (!grad.defined() && norm.exchange && is_whole) grad = input_metadata(0).zeros_like();
    if (!grad.defined()) return results;
    if (!is_whole && !norm.is_activated()) {
      results[kResidual] = results[kAbsorbed] = grad;
      return results;
    }
    TORCH_CHECK(form.source, torch::autograd::ERR_BACKWARD_TWICE);
    const Tensor source = form.source->get(), residual = get(form.residual), kept = get(form.kept);
    const bool is_written = output && output->tensor.defined() && !output->check.is_modified();
    const Tensor written = is_written ? output->tensor : Tensor();
    if (!is_whole) {
      through_activation(grad, source, residual, written, results);
    } else if (at::GradMode::is_enabled() || !is_plain(grad) || is_written || norm.exchange ||
               form.forecast) {
      through_python(grad, source, residual, kept, written, results);
    } else {
      through_kernel(grad, source, residual, kept, results);
    }
    return results;
  }

 private:
  static bool has_hooks(Node& node) {
    return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
           !node.post_hooks().empty() || !node.retains_grad_hooks().empty();
  }

  static Tensor get(const std::shared_ptr<Saved>& saved) { return saved ? saved->get() : Tensor(); }

  bool wants(Slot slot) const { return task_should_compute_output(slot); }

  IValue dtype_if_wanted(Slot slot) const {
    return wants(slot) ? IValue(norm.dtypes[slot - kWeight]) : IValue();
  }

  void through_kernel(const Tensor& grad, const Tensor& source, const Tensor& residual,
                      const Tensor& kept, variable_list& results) const {
    // With no activation, the residual's gradient is the output's.
    const bool passes_on = wants(kResidual) && !norm.is_activated();
    const c10::List<bool> wanted({wants(kX), wants(kResidual) && !passes_on});
    const int64_t activation = int64_t(norm.activation);
    const Unseen unseen;
    const Stack found =
        norm.affine.defined()
            ? call(norm.kernels->backward, grad, source, or_none(residual), norm.table, norm.affine,
                   or_none(kept), activation, norm.param, norm.training, wanted,
                   dtype_if_wanted(kWeight), dtype_if_wanted(kBias),
                   wants(kSlope) ? IValue(at::kDouble) : IValue())
            : call(norm.kernels->backward, grad, source, or_none(residual), norm.table,
                   or_none(kept), or_none(form.slots), activation, norm.param, IValue(),
                   norm.training, wanted, dtype_if_wanted(kWeight), dtype_if_wanted(kBias));
    for (size_t slot = 0; slot < found.size(); ++slot) results[slot] = or_undefined(found[slot]);
    if (passes_on) results[kResidual] = grad;
    if (results[kSlope].defined()) results[kSlope] = results[kSlope].sum_to_size(norm.slopes);
  }

  // Gives a tensor the history of one of this node's inputs, for double backward.
  MaybeTensor attached(const Tensor& tensor, Slot slot) const {
    if (!tensor.defined()) return std::nullopt;
    if (!at::GradMode::is_enabled() || !next_edge(slot).is_valid()) return tensor;
    return tensor.is_floating_point() ? torch::autograd::make_variable(tensor, next_edge(slot))
                                      : tensor;
  }

  // It has a parameter's shape, dtype and history, and none of its values.
  MaybeTensor placeholder(Slot slot, const Tensor& like) const {
    const auto dtype = norm.dtypes[slot - kWeight];
    if (!dtype) return std::nullopt;
    const int64_t size = slot == kSlope ? norm.slopes : like.size(1);
    const auto options = norm.table.options().dtype(*dtype);
    return attached(
        at::GradMode::is_enabled() ? at::zeros(size, options) : at::empty(size, options), slot);
  }

  void through_python(const Tensor& grad, const Tensor& source, const Tensor& residual,
                      const Tensor& kept, const Tensor& written, variable_list& results) const {
    const std::array<MaybeTensor, 5> inputs{
        form.slots.defined() ? source : attached(source, kX), attached(residual, kResidual),
        placeholder(kWeight, source), placeholder(kBias, source), placeholder(kSlope, source)};
    const std::array wanted{wants(kX), wants(kResidual), wants(kWeight), wants(kBias),
                            wants(kSlope)};
    const py::gil_scoped_acquire gil;
    const auto or_python_none = [](const Object& object) { return object ? *object : py::none(); };
    const py::object found = norm.site->callbacks->attr("backward")(
        grad, inputs, std::array{norm.table, norm.affine, kept, form.slots}, written, wanted,
        std::tuple(norm.training, norm.eps, int64_t(norm.activation), norm.param),
        or_python_none(norm.exchange), or_python_none(form.forecast));
    std::ranges::transform(found.cast<std::vector<MaybeTensor>>(), results.begin(),
                           [](const MaybeTensor& tensor) { return tensor.value_or(Tensor()); });
  }

  // Does the work of a stock activation's node, and leaves the rest to the nodes below.
  void through_activation(const Tensor& grad, const Tensor& source, const Tensor& residual,
                          const Tensor& written, variable_list& results) const {
    Norm linear = norm;
    linear.activation = Activation::Identity;
    linear.param = 1;
    Tensor before, slope;
    {
      const Unseen unseen;
      if (norm.slopes) {
        linear.affine = norm.affine.narrow(0, 0, 2);
        slope = norm.affine[2].narrow(0, 0, norm.slopes).to(*norm.dtypes[2]);
      }
      Stack stack = linear.operands(source, or_none(residual));
      norm.kernels->rebuild.callBoxed(stack);
      before = stack[0].toTensor();
    }
    const py::gil_scoped_acquire gil;
    const py::object found = norm.site->callbacks->attr("activation_backward")(
        grad, attached(before, kAbsorbed), attached(slope, kSlope), written,
        int64_t(norm.activation), norm.param);
    const auto [grad_before, grad_slope] = found.cast<std::pair<Tensor, MaybeTensor>>();
    results[kAbsorbed] = grad_before;
    if (wants(kSlope)) results[kSlope] = *grad_slope;
  }
};

inline NodePtr make_node() {
#if ABN_HAS_MATERIALIZER
  return c10::make_intrusive<NormBackward>();
#else
  return {new NormBackward, torch::autograd::deleteNode};
#endif
}

}  // namespace abnkit::engine
