// The dispatcher calls `see` for every op on a thread that has a tape, and for every op that is
// given a waiting tensor.
#pragma once

#include "recording.h"

namespace abnkit::engine {

// The parameter of the kernel for a stock activation, or nothing if there is no such kernel.
inline std::optional<double> activation_param(const Rule& rule, c10::ArrayRef<IValue> arguments) {
  const auto number = [&](size_t position) {
    const c10::Scalar scalar = arguments[position].toScalar();
    return scalar.isComplex() ? NAN : scalar.toDouble();
  };
  const auto only_if = [](bool holds, double param) {
    return holds && param >= 0 && std::isfinite(param) ? std::optional(param) : std::nullopt;
  };
  switch (rule.activation) {
    case Activation::LeakyRelu: return only_if(true, number(1));
    case Activation::Elu: return only_if(number(2) == 1 && number(3) == 1, number(1));
    case Activation::Relu6: return only_if(number(1) == 0 && number(2) == 6, 1);
    case Activation::Gelu: return only_if(arguments[1].toStringView() == "none", 1);
    default: return 1;
  }
}

inline Tensor try_to_absorb(Tape& tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  const Tensor& first = arguments[0].toTensor();
  const bool in_place = !rule.writes.empty();
  std::shared_ptr<Kernels> kernels;
  if (rule.role == Role::kPrelu && (Lock(), open_value(tape, first))) {
    kernels = kernels_on(tape, first.device(), true);
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Lock lock;
  sweep(tape);
  if (rule.role == Role::kActivation) {
    const auto param = activation_param(rule, arguments);
    return param ? absorb_activation(tape, first, in_place, rule.activation, *param) : Tensor();
  }
  const Tensor& second = arguments[1].toTensor();
  if (rule.role == Role::kPrelu)
    return kernels ? absorb_prelu(tape, first, second, kernels) : Tensor();
  if (!arguments[2].toScalar().equal(1) || !is_plain(first) || !is_plain(second)) return {};
  Tensor sum = absorb_addition(tape, first, second, in_place);
  // A sum has the layout of its first operand.
  if (sum.defined() || in_place || first.strides() != second.strides()) return sum;
  return absorb_addition(tape, second, first, false);
}

// Stock PyTorch takes any call that these leave, or says what is wrong with it.
inline Tensor try_sample_norm(Tape& tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  const Tensor& x = arguments[0].toTensor();
  if (!tape.site || !is_plain(x) || x.dim() < 2) return {};
  const bool is_group_norm = rule.role == Role::kGroupNorm;
  const NormCall norm{.site = tape.site,
                      .x = x,
                      .weight = or_undefined(arguments[1]),
                      .bias = or_undefined(arguments[2]),
                      .eps = arguments[7].toDouble()};
  for (const Tensor& tensor : {norm.weight, norm.bias}) {
    const bool mixes = x.itemsize() == 2 && tensor.defined() && tensor.scalar_type() == at::kFloat;
    if (tensor.defined() && tensor.dtype() != x.dtype() && !mixes) return {};
  }
  if (is_group_norm) {
    // `group_norm` has given the input the layout that the output is to have.
    const auto layout = x.suggest_memory_format();
    const bool is_whole = arguments[3].toInt() == x.size(0) && arguments[4].toInt() == x.size(1);
    if (!is_whole || !x.is_contiguous(layout)) return {};
    return run_group_norm(norm, arguments[6].toInt(), layout);
  }
  const bool tracks = or_undefined(arguments[3]).defined() || or_undefined(arguments[4]).defined();
  if (tracks || !arguments[5].toBool()) return {};
  return run_group_norm(norm, x.size(1), at::MemoryFormat::Contiguous);
}

inline Tensor call_python(py::handle function, c10::ArrayRef<IValue> arguments) {
  const py::gil_scoped_acquire gil;
  py::list given;
  for (const IValue& item : arguments) given.append(to_python(item));
  return function(*given).cast<MaybeTensor>().value_or(Tensor());
}

// Python may know the norm whose statistics these are, or may convert a norm that has been added.
inline Tensor try_stock_batch_norm(Tape& tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  if (!tape.on_stock_batch_norm) return {};
  const bool is_whole = rule.name == "batch_norm";
  if (is_whole && !arguments[5].toBool()) return {};
  return call_python(*tape.on_stock_batch_norm, arguments.slice(0, is_whole ? 8 : 0));
}

inline bool has_only_ordinary_tensors(c10::ArrayRef<IValue> arguments) {
  bool is_ordinary = true;
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    is_ordinary &= is_plain(tensor) && !is_dual(tensor);
  });
  return is_ordinary;
}

// Makes the two calls that PyTorch would make out of the engine's sight. The second has a recipe.
inline Tensor make_noise(const Rule& rule, c10::ArrayRef<IValue> arguments) {
  static const auto empty_like = find_op("aten::empty_like");
  static const auto empty = find_op("aten::empty", "memory_format");
  const bool is_like = rule.name.ends_with("_like");
  Stack stack = arguments.vec();
  if (!is_like) stack.emplace_back();
  (is_like ? empty_like : empty).callBoxed(stack);
  const Tensor& noise = stack[0].toTensor();
  return rule.name.starts_with("randn") ? noise.normal_() : noise.uniform_();
}

// Only a budget takes over these ops.
inline Tensor try_to_replace(Tape& tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  if (!tape.recorder || !at::GradMode::is_enabled() || !has_only_ordinary_tensors(arguments))
    return {};
  if (!may_record(tape, tape.recorder->device)) return {};
  if (rule.role == Role::kNoise) return make_noise(rule, arguments);
  return call_python(*tape.recorder->cross_entropy, arguments);
}

inline Tensor try_to_fuse(Tape& tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  switch (rule.role) {
    case Role::kNone: return {};
    case Role::kGroupNorm:
    case Role::kInstanceNorm: return try_sample_norm(tape, rule, arguments);
    case Role::kBatchNorm: return try_stock_batch_norm(tape, rule, arguments);
    case Role::kNoise:
    case Role::kCrossEntropy: return try_to_replace(tape, rule, arguments);
    default: return try_to_absorb(tape, rule, arguments);
  }
}

inline void finish_arguments(Tape* tape, const Rule& rule, c10::ArrayRef<IValue> arguments) {
  const Lock lock;
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    finish(find_value(tensor), rule.name);
    if (tape && !is_plain(tensor)) finish_all(*tape, rule.name);
    if (rule.kind == Kind::kExposing) expose(find_value(tensor), rule.name);
  });
  for (const IValue& item : arguments) {
    if (item.isStorage()) finish(find_value(item.toStorage().unsafeGetStorageImpl()), rule.name);
  }
}

// A tensor subclass wraps each result in an alias, which has to leave a norm's output open.
inline bool alias_open_value(Tape& tape, const c10::OperatorHandle& op, c10::DispatchKeySet rest,
                             Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Lock lock;
  const ValuePtr value = open_value(tape, stack->back().toTensor());
  if (!value) return false;
  const auto stage = value->stage;
  if (!stage->is_written && has_dispatch_modes()) write_output(*value, *stage, 0);
  Lowered lowered;
  lowered.add(value);
  op.redispatchBoxed(rest, stack);
  ++stage->aliases;
  if (!stage->is_written) add_key(*stage, stack->back().toTensor());
  return true;
}

inline void record(Tape& tape, const c10::OperatorHandle& op, const Rule& rule,
                   c10::DispatchKeySet rest, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  Recording recording(tape, op, rule);
  {
    const Lock lock;
    sweep(tape);
    recording.before(torch::jit::last(*stack, op.schema().arguments().size()));
  }
  {
    std::optional<HooksInstalled> hooks;
    if (at::GradMode::is_enabled() && tape.owns_hooks()) hooks.emplace(recording.saves);
    recording.run(rest, stack);
  }
  const Lock lock;
  recording.after(torch::jit::last(*stack, op.schema().returns().size()));
}

// An optimizer's step, or a look at the loss, does not start a new forward pass.
inline bool makes_node(const c10::OperatorHandle& op, const Rule& rule,
                       c10::ArrayRef<IValue> arguments) {
  bool needs_gradient = false;
  for_each_tensor(arguments,
                  [&](const Tensor& tensor) { needs_gradient |= tensor.requires_grad(); });
  const auto& results = op.schema().returns();
  return needs_gradient && rule.kind == Kind::kKnown && !results.empty() &&
         results[0].type()->kind() == c10::TensorType::Kind;
}

inline void see(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto rest = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  std::optional<Rule> spare;
  const Rule& rule = rule_for(op, spare);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  Tape* tape = active_tape();
  if (!tape && !tapes.empty() && !tapes.back()->is_open)
    tape = active_tape(makes_node(op, rule, arguments));
  if (!tape) {
    finish_arguments(tapes.empty() ? nullptr : tapes.back().get(), rule, arguments);
    return op.redispatchBoxed(rest, stack);
  }

  // Autocast casts the arguments and calls the op again, so it all comes back here.
  const DispatchKey next = rest.highestPriorityTypeId();
  if (next != DispatchKey::Undefined && c10::autocast_dispatch_keyset.has(next) &&
      op.hasKernelForDispatchKey(next)) {
    return op.redispatchBoxed(rest, stack);
  }
  if (Tensor out = try_to_fuse(*tape, rule, arguments); out.defined()) {
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(out));
    // `group_norm` does not look at the mean and the inverse deviation.
    if (rule.role == Role::kGroupNorm) stack->insert(stack->end(), 2, Tensor());
    return;
  }
  switch (rule.kind) {
    case Kind::kTransparent: return op.redispatchBoxed(rest, stack);
    case Kind::kComposite:
      // Some call no other op. `tolist`, for one, shows only as `resolve_conj`.
      finish_arguments(tape, rule, arguments);
      return op.redispatchBoxed(rest, stack);
    case Kind::kAlias:
      if (alias_open_value(*tape, op, rest, stack)) return;
      [[fallthrough]];
    case Kind::kView: {
      finish_arguments(tape, rule, arguments);
      const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
      return op.redispatchBoxed(rest, stack);
    }
    default: record(*tape, op, rule, rest, stack);
  }
}

}  // namespace abnkit::engine
