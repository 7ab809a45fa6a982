// Runs a norm, and lets its output take in the addition and the activation that come next.
#pragma once

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "sweep.h"

namespace abnkit::engine {

inline bool is_operand(const Tensor& tensor, const Tensor& x) {
  const at::ScalarType dtype = tensor.scalar_type();
  const bool is_float =
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
  return is_float && is_plain(tensor) && tensor.device() == x.device() && !is_dual(tensor);
}

inline bool is_per_channel(const Tensor& tensor, const Tensor& x) {
  return !tensor.defined() ||
         (is_operand(tensor, x) && tensor.dim() == 1 && tensor.size(0) == x.size(1));
}

inline std::optional<Operand> pin_operand(Tape& tape, const Tensor& tensor, size_t worth) {
  finish(find_value(tensor), "another norm");
  std::optional<Ref> ref = tape.pin(tensor, Use::kNormOperand, worth);
  if (!ref) return std::nullopt;
  Storage memory = ref->value->home ? tensor.storage() : ref->value->held;
  return Operand{std::move(*ref), std::move(memory), tensor.requires_grad()};
}

// Makes the stage's output, or makes it the new content of `overwritten`. Ops call this below the
// engine's key, with the lock held.
inline Tensor emit(Tape& tape, std::shared_ptr<Stage> stage, torch::autograd::edge_list edges,
                   const Tensor& overwritten = {}) {
  const Norm& norm = stage->norm;
  const c10::Device device = norm.table.device();
  const bool is_final = stage->is_layer || norm.is_activated();
  // A dispatch mode may look at any tensor, and at a point where the engine sees nothing.
  const bool waits = !is_final && !stage->is_written && !device.is_meta() &&
                     norm.site->waits[norm.adds] == Site::Waits::kYes && !has_dispatch_modes();
  Tensor out = overwritten;
  if (!out.defined() && waits) {
    out = stage->view.on(Storage(Storage::use_byte_size_t(), stage->view.span(), {nullptr, device},
                                 norm.table.storage().allocator(), true));
  } else if (!out.defined()) {
    const Unseen unseen;
    out = at::empty_strided(stage->view.sizes, stage->view.strides,
                            norm.table.options().dtype(stage->view.dtype));
  }
  stage->is_written = false;
  stage->stream = current_stream(device);
  stage->blanks = tape.blanks;
  if (overwritten.defined()) torch::autograd::impl::bump_version(out);

  const bool needs_node = stage->grad_mode && std::ranges::any_of(edges, &Edge::is_valid);
  stage->node = needs_node ? make_node() : nullptr;
  stage->has_recipe = tape.recorder ? stage->grad_mode : needs_node;
  const ValuePtr value = tape.follow(out);
  if (NormBackward* node = stage->node.get()) {
    node->norm = norm;
    node->set_next_edges(std::move(edges));
    tape.save(node->form.source = std::make_shared<Saved>(), stage->x.ref, value->step);
    if (stage->residual && norm.is_activated()) {
      tape.save(node->form.residual = std::make_shared<Saved>(), stage->residual->ref, value->step);
    }
    const Edge edge(stage->node, node->add_input_metadata(out));
    if (overwritten.defined()) {
      torch::autograd::impl::rebase_history(out, edge);
    } else {
      torch::autograd::impl::set_gradient_edge(out, edge);
    }
  }
  value->stage = stage;
  if (is_final) {
    finish(value, "");
    return out;
  }
  norm.site->outcome = {0, false, norm.adds, false, "nothing that reads it"};
  stage->x.ref.value->dependents.push_back(value);
  if (stage->residual) stage->residual->ref.value->dependents.push_back(value);
  if (waits) {
    if (!overwritten.defined()) add_key(*stage, out);
  } else {
    write_output(*value, *stage, 0);
  }
  return out;
}

// The arguments that all kinds of norm have. Any but `x` may be undefined.
struct NormCall {
  std::shared_ptr<Site> site;
  Tensor x, residual, weight, bias;
  double eps;
  std::optional<std::pair<int64_t, double>> activation;  // only one of abnkit's layers has it

  bool is_ordinary() const {
    if (!is_operand(x, x) || x.dim() < 2 || x.numel() == 0) return false;
    if (residual.defined() && !(is_operand(residual, x) && residual.sizes() == x.sizes())) {
      return false;
    }
    return is_per_channel(weight, x) && is_per_channel(bias, x);
  }

  // Returns the input in `layout`, or else in its own if that is dense, and where the output is to
  // lie. A later view may rely on that.
  std::pair<Tensor, View> arranged(std::optional<at::MemoryFormat> given) const {
    if (!given && (x.is_contiguous() || binding::is_interleaved(x))) {
      return {x, {c10::DimVector(x.sizes()), c10::DimVector(x.strides()), 0, x.scalar_type()}};
    }
    const at::MemoryFormat layout = given.value_or(x.suggest_memory_format());
    View view{c10::DimVector(x.sizes()), c10::DimVector(x.dim()), 0, x.scalar_type()};
    const bool is_planar = layout == at::MemoryFormat::Contiguous;
    int64_t stride = is_planar ? 1 : x.size(1);
    for (int64_t dim = x.dim() - 1; dim >= 0; --dim) {
      view.strides[dim] = is_planar || dim != 1 ? std::exchange(stride, stride * x.size(dim)) : 1;
    }
    return {x.contiguous(layout), std::move(view)};
  }

  // `take_statistics(stage, x)` fills in the stage's tables.
  template <class TakeStatistics>
  Tensor run(Tape& tape, std::optional<at::MemoryFormat> layout, bool grouped,
             const TakeStatistics& take_statistics) const {
    auto stage = std::make_shared<Stage>();
    Norm& norm = stage->norm;
    norm.kernels = kernels_on(tape, x.device(), grouped);
    Tensor input;
    std::tie(input, stage->view) = arranged(layout);

    const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
    const Lock lock;
    sweep(tape);
    for (const Tensor& tensor : {x, weight, bias}) tape.note_operand(tensor);
    const int64_t copied = tape.copied;
    stage->x = *pin_operand(tape, input, SIZE_MAX);
    if (residual.defined()) stage->residual = pin_operand(tape, residual, SIZE_MAX);
    stage->copied = tape.copied - copied;
    stage->bits = tape.bits;
    stage->grad_mode = at::GradMode::is_enabled();
    stage->is_layer = activation.has_value();
    norm.site = site;
    norm.eps = eps;
    norm.adds = residual.defined();
    if (activation)
      norm.activation = Activation(activation->first), norm.param = activation->second;
    if (weight.defined()) norm.dtypes[0] = weight.scalar_type();
    if (bias.defined()) norm.dtypes[1] = bias.scalar_type();
    {
      Lowered lowered;
      lowered.add(stage->x.ref.value);
      for (const Tensor& tensor : {weight, bias}) finish(find_value(tensor), "another norm");
      const Unseen quiet;
      take_statistics(*stage, stage->x.tensor());
    }
    const Tensor none;
    return emit(tape, std::move(stage),
                torch::autograd::collect_next_edges(input, residual, weight, bias, none, none));
  }
};

// The rest of the arguments of the `statistics` op.
struct BatchStatistics {
  Tensor mean, var, batches, skipped, moments;
  bool training;
  std::optional<double> momentum;
  Object exchange;

  bool suit(const Tensor& x) const {
    const auto is_wide = [&](const Tensor& tensor) {
      return tensor.defined() && is_per_channel(tensor, x) && tensor.itemsize() >= 4;
    };
    const auto is_counter = [&](const Tensor& tensor, int64_t numel) {
      return !tensor.defined() || (is_plain(tensor) && tensor.device() == x.device() &&
                                   tensor.scalar_type() == at::kLong && tensor.numel() == numel);
    };
    if (training && !moments.defined() && x.numel() == x.size(1)) return false;
    if (!is_counter(batches, 1) || !is_counter(skipped, x.size(1) + 1)) return false;
    if (!mean.defined() && !var.defined()) return training;
    return is_wide(mean) && is_wide(var) && (momentum || !training || batches.defined());
  }
};

// These two return an undefined tensor, with nothing written, for a call that they do not take.
inline Tensor run_batch_norm(const NormCall& norm, const BatchStatistics& given) {
  Tape* tape = active_tape();
  const Tensor& x = norm.x;
  if (!tape || !norm.is_ordinary() || !given.suit(x) || !may_record(*tape, x.device())) return {};
  return norm.run(*tape, std::nullopt, false, [&](Stage& stage, const Tensor& input) {
    const Kernels& kernels = *stage.norm.kernels;
    stage.moments = given.moments;
    if (norm.site->inverts && given.training && stage.grad_mode && !stage.moments.defined()) {
      stage.moments = call(kernels.moments, input)[0].toTensor();
    }
    stage.norm.table = call(kernels.statistics, input, or_none(norm.weight), or_none(norm.bias),
                            or_none(stage.moments), or_none(given.mean), or_none(given.var),
                            or_none(given.batches), or_none(given.skipped), given.training,
                            given.momentum, norm.eps)[0]
                           .toTensor();
    stage.norm.training = given.training;
    stage.norm.exchange = given.exchange;
  });
}

inline Tensor run_group_norm(const NormCall& norm, int64_t groups,
                             std::optional<at::MemoryFormat> layout) {
  Tape* tape = active_tape();
  const Tensor& x = norm.x;
  if (!tape || !norm.is_ordinary() || !may_record(*tape, x.device())) return {};
  const bool divides = groups > 0 && x.size(1) % groups == 0 && x.numel() > x.size(0) * groups;
  if (!divides || !(norm.eps > 0 && std::isfinite(norm.eps))) return {};
  return norm.run(*tape, layout, true, [&](Stage& stage, const Tensor& input) {
    const Stack tables = call(stage.norm.kernels->statistics, input, IValue(), or_none(norm.weight),
                              or_none(norm.bias), IValue(), groups, norm.eps, 0, 1.0, false);
    stage.norm.table = tables[1].toTensor();
    stage.norm.affine = tables[2].toTensor();
  });
}

// The value of `tensor`, if that is the whole output of a norm that can still take in an op.
inline ValuePtr open_value(Tape& tape, const Tensor& tensor) {
  ValuePtr value = is_plain(tensor) ? find_value(tensor) : nullptr;
  const Stage* stage = value ? value->stage.get() : nullptr;
  if (!stage || stage->is_absorbed || value->tape.lock().get() != &tape) return nullptr;
  if (stage->grad_mode != at::GradMode::is_enabled() || is_dual(tensor)) return nullptr;
  if (View::of(tensor) != stage->view || !may_record(tape, tensor.device())) return nullptr;
  const Tensor base = tensor.is_view() ? Tensor(tensor._base()) : tensor;
  const bool has_its_node =
      stage->node ? tensor.grad_fn() && base.grad_fn() == stage->node : !tensor.requires_grad();
  return has_its_node && base.storage().is_alias_of(tensor.storage()) ? value : nullptr;
}

// Makes the next stage of `tensor`, whose value is open. `extend(stage, edges)` says what is new.
template <class Extend>
Tensor absorb(Tape& tape, ValuePtr value, const Tensor& tensor, bool in_place,
              const Extend& extend) {
  Stage& old = *value->stage;
  learn(tape, old, false);
  auto stage = std::make_shared<Stage>(old);
  // Writing to an alias is writing to its base, from which autograd then derives the alias anew.
  const Tensor target = in_place && tensor.is_view() ? Tensor(tensor._base()) : tensor;
  torch::autograd::edge_list edges(kSlots);
  if (old.node) {
    edges = old.node->next_edges();
    edges[kAbsorbed] = torch::autograd::impl::gradient_edge(target);
  }
  stage->node = old.node = nullptr;
  old.is_absorbed = true;
  extend(*stage, edges);
  if (!in_place) {
    stage->is_written = false;
    stage->keyed.clear();
    stage->aliases = 0;
    return emit(tape, std::move(stage), std::move(edges));
  }
  std::erase(tape.shared, value);
  value->stage = nullptr;
  value->leave_home();
  emit(tape, std::move(stage), std::move(edges), target);
  tensor.grad_fn();  // an alias lets go of its old node
  return tensor;
}

inline Tensor absorb_activation(Tape& tape, const Tensor& tensor, bool in_place,
                                Activation activation, double param) {
  ValuePtr value = open_value(tape, tensor);
  if (!value) return {};
  Tensor out = absorb(tape, std::move(value), tensor, in_place, [&](Stage& stage, auto&) {
    stage.norm.activation = activation;
    stage.norm.param = param;
  });
  // Such a stock activation saves its output, and takes its slope from whatever is written there.
  const bool saves_output =
      activation == Activation::Relu ||
      (in_place && (activation == Activation::LeakyRelu || activation == Activation::Elu));
  const Tensor base = out.is_view() ? Tensor(out._base()) : out;
  if (auto* node = saves_output ? static_cast<NormBackward*>(base.grad_fn().get()) : nullptr) {
    node->output = std::make_shared<Saved>();
    node->output->ref.view = View::of(out);
    node->output->check = VersionCheck(out);
    find_value(out)->readers.push_back(node->output);
  }
  return out;
}

// A BatchNorm takes in a PReLU as a group norm whose statistics the whole batch shares.
inline Tensor absorb_prelu(Tape& tape, const Tensor& tensor, const Tensor& slope,
                           std::shared_ptr<Kernels> kernels) {
  ValuePtr value = open_value(tape, tensor);
  if (!value || value->stage->norm.exchange || !is_operand(slope, tensor)) return {};
  const bool fits = slope.dim() == 1 && (slope.numel() == 1 || slope.numel() == tensor.size(1));
  if (!fits || slope.dtype() != tensor.dtype()) return {};
  if (value->stage->grad_mode && slope.requires_grad() && !value->stage->node) return {};
  finish(find_value(slope), "prelu");
  return absorb(tape, std::move(value), tensor, false, [&](Stage& stage, auto& edges) {
    Norm& norm = stage.norm;
    edges[kSlope] = torch::autograd::impl::gradient_edge(slope);
    const Unseen unseen;
    if (!norm.affine.defined()) {
      norm.affine = norm.table.narrow(0, 2, 2);
      norm.table = norm.table.narrow(0, 0, 2).unsqueeze(1);
    }
    norm.affine = at::cat({norm.affine, slope.to(at::kDouble).expand({1, tensor.size(1)})});
    norm.kernels = std::move(kernels);
    norm.activation = Activation::LeakyRelu;
    norm.dtypes[2] = slope.scalar_type();
    norm.slopes = slope.numel();
  });
}

inline Tensor absorb_addition(Tape& tape, const Tensor& tensor, const Tensor& other,
                              bool in_place) {
  ValuePtr value = open_value(tape, tensor);
  if (!value || value->stage->norm.adds || !is_operand(other, tensor)) return {};
  if (other.sizes() != tensor.sizes() || other.dtype() != tensor.dtype()) return {};
  const Stage& old = *value->stage;
  if (other.is_alias_of(tensor) || is_parameter(other)) return {};
  if (old.grad_mode && other.requires_grad() && !old.node) return {};
  // A node that came since may synchronise too, and every rank must exchange in the same order.
  if (old.norm.exchange && tape.step() > value->step + old.aliases) return {};
  finish(find_value(other), "an addition, as its residual");
  std::optional<Operand> residual = pin_operand(tape, other, 0);
  if (!residual) return {};
  return absorb(tape, std::move(value), tensor, in_place, [&](Stage& stage, auto& edges) {
    stage.norm.adds = true;
    stage.residual = std::move(residual);
    edges[kResidual] = torch::autograd::impl::gradient_edge(other);
  });
}

// Gives a recipe to the output of a BatchNorm that ran outside the engine.
inline void declare_output(Tape& tape, const Tensor& out, const NormCall& given,
                           const Tensor& table) {
  if (!is_plain(out) || !given.is_ordinary() || !may_record(tape, out.device())) return;
  auto stage = std::make_shared<Stage>();
  stage->norm = {.site = given.site,
                 .kernels = kernels_on(tape, out.device(), false),
                 .table = table,
                 .activation = Activation(given.activation->first),
                 .param = given.activation->second,
                 .adds = given.residual.defined()};
  const Lock lock;
  if (ValuePtr old = find_value(out)) retire(std::move(old), "", false);
  stage->x = *pin_operand(tape, given.x, SIZE_MAX);
  if (stage->norm.adds) stage->residual = pin_operand(tape, given.residual, SIZE_MAX);
  stage->view = View::of(out);
  stage->is_written = stage->is_layer = stage->has_recipe = true;
  const ValuePtr value = tape.follow(out);
  value->stage = std::move(stage);
  finish(value, "its replicas share their statistics");
}

}  // namespace abnkit::engine
