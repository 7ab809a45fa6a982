// Records one call of an op: what it reads and writes, and a recipe for each of its results.
#pragma once

#include "fusion.h"
#include "rules.h"
#include "saving.h"

namespace abnkit::engine {

// With no budget, this many cheap ops may follow a norm and still be run again.
constexpr int kMostCheapOps = 8;

inline py::object to_python(const IValue& item) {
  if (item.isTensor()) return py::cast(item.toTensor());
  if (item.isBool()) return py::cast(item.toBool());
  if (item.isInt()) return py::cast(item.toInt());
  if (item.isDouble()) return py::cast(item.toDouble());
  if (!item.isList()) return py::none();
  py::list items;
  for (const IValue& part : item.toListRef()) items.append(to_python(part));
  return std::move(items);
}

class Recording {
 public:
  Recording(Tape& tape, const c10::OperatorHandle& op, const Rule& rule)
      : tape_(tape), op_(op), rule_(rule), origin_{.op = rule.name}, first_step_(tape.step()) {}

  void before(c10::ArrayRef<IValue> arguments) {
    tape_.blanks += rule_.is_blank;
    bool is_opaque = rule_.kind == Kind::kForeign, follows_norm = false, is_unusual = false;
    for_each_tensor(arguments, [&](const Tensor& tensor) {
      is_opaque |= !is_plain(tensor);
      const ValuePtr value = find_value(tensor);
      finish(value, rule_.name);
      follows_norm |= value && value->links > 0;
      if (tape_.recorder) {
        is_unusual |= !is_plain(tensor) || is_dual(tensor);
        tape_.note_operand(tensor);
        tape_.note_read(tensor, value, origin_);
      }
      if (!is_number(tensor)) inputs_.push_back(tensor);
    });
    // A wrapper, or an extension's own state, may hold a waiting output out of the engine's sight.
    if (is_opaque) finish_all(tape_, rule_.name);
    may_replay_ =
        rule_.replay != Replay::kNever && !is_opaque && at::GradMode::is_enabled() &&
        (tape_.recorder || (rule_.is_cheap && (follows_norm || rule_.name == "_to_copy")));
    if (may_replay_ || tape_.recorder) arguments_ = arguments.vec();
    before_writes(arguments);
    if (tape_.recorder) {
      ++tape_.recorder->ops;
      tape_.recorder->opaque_ops += is_unusual;
      tape_.playback->meter->before_op();
    }
    if (rule_.kind != Kind::kKnown) return;
    for (const Tensor& tensor : inputs_) lowered_.add(find_value(tensor));
  }

  // Runs the op, without the lock.
  void run(c10::DispatchKeySet keys, Stack* stack) {
    const auto redispatch = [&] { op_.redispatchBoxed(keys, stack); };
    is_random_ = may_replay_ && tape_.recorder && tape_.recorder->may_draw && draws();
    if (!is_random_ || inputs_[0].is_meta()) return redispatch();
    draw_ = std::make_shared<Draw>(op_, *stack, inputs_[0].device(), redispatch);
  }

  void after(c10::ArrayRef<IValue> results) {
    lowered_.raise();
    if (tape_.recorder) workspace_ = tape_.playback->meter->after_op();
    if (is_random_ && rule_.replay == Replay::kFill) in_place_ = fill_recipe();
    // A write to a view makes more nodes after the one that saves.
    origin_.step = std::min(tape_.step(), first_step_ + 1);
    for (const Tensor& tensor : written_) {
      if (!find_value(tensor)) add(tensor, std::move(in_place_));
    }
    if (rule_.kind != Kind::kExposing) add_results(results);
    for (const auto& [saved, tensor] : std::exchange(saves, {})) {
      if (overwritten_ && is_plain(tensor) && !find_value(tensor) && !is_input(tensor) &&
          tensor.sizes() == inputs_[0].sizes()) {
        // This is the copy that autograd takes of what an op is about to overwrite.
        saved->tensor = Tensor();
        tape_.save(saved, *overwritten_, origin_.step);
        tape_.hand_over_now(saved.get());
        continue;
      }
      if (rule_.name == "class_losses" && tensor.is_same(inputs_[0])) {
        // Stock PyTorch does not save the logits, so the user may write to them before backward.
        saved->tensor = Tensor();
        saved->check = {};
        tape_.save(saved, *tape_.pin(tensor, Use::kNormOperand, SIZE_MAX), origin_.step);
        continue;
      }
      if (tape_.recorder && is_new(tensor)) add(tensor, nullptr);
      resolve_save(tape_, saved, tensor, origin_.step, rule_.fidelity);
    }
  }

  ~Recording() {
    for (const auto& [saved, tensor] : saves) hold_tensor(*saved, tensor);  // the op has failed
  }

  PendingSaves saves;

 private:
  // Whether the op draws random numbers in a way that `Draw` can repeat.
  bool draws() const {
    const bool is_attention = rule_.replay == Replay::kAttention;
    if (!is_attention && rule_.replay != Replay::kDropout && rule_.replay != Replay::kFill) {
      return false;
    }
    const Tensor& first = inputs_[0];
    if (!first.is_cpu() && !first.is_cuda() && !first.is_meta()) return false;
    if (rule_.replay != Replay::kFill) return !is_attention || has_dropout();
    const bool is_whole =
        first.nbytes() == first.storage().nbytes() && first.is_non_overlapping_and_dense();
    return is_whole && inputs_.size() == 1 && !first.requires_grad();
  }

  bool has_dropout() const {
    return arguments_[*op_.schema().argumentIndexWithName("dropout_p")].toDouble() > 0;
  }

  // Whether the op itself makes any of its results again.
  bool runs_again() const {
    return rule_.replay == Replay::kAgain || (rule_.replay == Replay::kDropout && is_random_);
  }

  void before_writes(c10::ArrayRef<IValue> arguments) {
    if (rule_.kind == Kind::kExposing) {
      for (const Tensor& tensor : inputs_) expose(find_value(tensor), rule_.name);
      return;
    }
    if (rule_.updates_statistics) {
      const bool is_norm = rule_.replay == Replay::kBatchNorm;
      if (is_norm && !arguments[5].toBool()) return;
      for_each_tensor(is_norm ? arguments.slice(3, 2) : arguments.slice(1),
                      [&](const Tensor& tensor) { before_write(tensor); });
    }
    if (may_replay_ && rule_.replay == Replay::kInPlace) prepare_in_place();
    for (const size_t argument : rule_.writes) {
      for_each_tensor(arguments.slice(argument, 1),
                      [&](const Tensor& tensor) { before_write(tensor); });
    }
  }

  void prepare_in_place() {
    const Tensor& target = inputs_[0];
    const ValuePtr old = find_value(target);
    if (!old || !(old->recipe || old->links > 0)) return;
    copied_ = tape_.copied;
    in_place_ = recipe_for(op_, arguments_, target);
    if (!in_place_) return;
    in_place_->in_place = true;
    overwritten_ = in_place_->inputs[0].ref;
    if (tape_.has_traced(*old)) origin_.overwrites = old->index;
  }

  void before_write(const Tensor& tensor) {
    ValuePtr value = find_value(tensor);
    if (!value || value->is_exposed) return;
    const bool is_borrowed = value->is_borrowed;
    const bool is_copied = retire(std::move(value), rule_.name, false);
    // A loop that fills a buffer slice by slice must not copy the whole of it each time.
    if (is_copied && tensor.nbytes() < tensor.storage().nbytes() && !in_place_) {
      mark_exposed(tape_, tensor.storage(), is_borrowed);
    } else if (!is_borrowed && is_plain(tensor)) {
      written_.push_back(tensor);
    }
  }

  bool is_input(const Tensor& tensor) const {
    return std::ranges::any_of(inputs_, [&](const Tensor& input) {
      return input.has_storage() && storage_of(input) == storage_of(tensor);
    });
  }

  bool is_new(const Tensor& tensor) const {
    if (!is_plain(tensor) || is_number(tensor) || find_value(tensor) || is_input(tensor))
      return false;
    // An extension may return memory that it goes on using.
    return rule_.kind == Kind::kKnown || count_owners(tensor.storage().getWeakStorageImpl()) == 1;
  }

  void add_results(c10::ArrayRef<IValue> results) {
    for_each_tensor(results, [&](const Tensor& tensor) {
      if (is_new(tensor)) made_.push_back(tensor);
    });
    // What cannot be replayed comes first, since the replays of the rest may read it.
    const auto is_replayed = [&](const Tensor& tensor) {
      if (!may_replay_ || tensor.nbytes() != tensor.storage().nbytes()) return false;
      if (!runs_again()) return tensor.is_same(results[0].toTensor());
      return 16 * tensor.nbytes() > made_[0].nbytes();  // statistics are not worth a replay
    };
    for (const Tensor& tensor : made_) {
      if (!is_replayed(tensor)) add(tensor, nullptr);
    }
    for (size_t position = 0; position < results.size(); ++position) {
      const Tensor tensor = or_undefined(results[position]);
      if (!is_new(tensor)) continue;
      copied_ = tape_.copied;
      auto recipe = result_recipe(tensor, results);
      if (recipe && runs_again()) recipe->result = position;
      add(tensor, std::move(recipe));
    }
  }

  std::unique_ptr<Recipe> result_recipe(const Tensor& result, c10::ArrayRef<IValue> results) {
    Stack arguments = arguments_;
    switch (rule_.replay) {
      case Replay::kBatchNorm:
        if (arguments[5].toBool()) arguments[3] = arguments[4] = IValue();
        break;
      case Replay::kAttention:
        if (has_dropout() && !is_random_) return nullptr;
        break;
      case Replay::kDropout: {
        if (is_random_) break;
        // Its mask is kept, and nothing is drawn again.
        static const auto scale_by_mask = find_op("aten::native_dropout_backward");
        const double chance = arguments[1].toDouble();
        const bool trains = arguments[2].toOptional<bool>().value_or(true);
        if (!trains || !(0 < chance && chance < 1)) return nullptr;
        return recipe_for(scale_by_mask, {arguments[0], results[1], 1 / (1 - chance)}, result);
      }
      default:
        if (is_cached_cast()) return nullptr;
    }
    return recipe_for(op_, std::move(arguments), result);
  }

  // The op overwrites all of its first argument, so the recipe needs no tensor.
  std::unique_ptr<Recipe> fill_recipe() {
    Stack arguments = arguments_;
    arguments[0] = IValue();
    copied_ = tape_.copied;
    auto recipe = recipe_for(op_, std::move(arguments), inputs_[0]);
    if (recipe) recipe->fills = inputs_[0].device();
    return recipe;
  }

  bool is_cached_cast() const {
    return rule_.name == "_to_copy" && inputs_[0].requires_grad() && is_parameter(inputs_[0]);
  }

  // With no budget, an op is run again only where that holds nothing large that would otherwise go.
  bool is_worth_replaying(const Stack& arguments, const Tensor& result) const {
    const auto is_remade = [](const ValuePtr& value) { return value && value->links > 0; };
    const ValuePtr first = find_value(inputs_[0]);
    if (rule_.name == "_to_copy" && !is_remade(first)) {
      // A widening cast, such as autocast's before a group norm, is larger than its input.
      return first && !first->is_borrowed && !first->is_exposed && result.is_floating_point() &&
             inputs_[0].is_floating_point() && first->bytes < result.nbytes();
    }
    bool is_worth_it = true;
    for_each_tensor(arguments, [&](const Tensor& tensor) {
      const ValuePtr value = find_value(tensor);
      const size_t bytes = value ? value->bytes : View::of(tensor).span();
      const bool is_saved =
          value && (value->saves > 0 || value->is_saved_outside || rule_.name.starts_with("mul") ||
                    rule_.replay == Replay::kDropout);
      if (is_remade(value)) {
        is_worth_it &= value->depth < kMostCheapOps && value->links < kLongestChain;
      } else {
        is_worth_it &= is_saved || is_number(tensor) || 8 * bytes <= result.nbytes();
      }
    });
    return is_worth_it;
  }

  std::unique_ptr<Recipe> recipe_for(const c10::OperatorHandle& op, Stack arguments,
                                     const Tensor& result) {
    if (inputs_.empty() || !may_record(tape_, result.device())) return nullptr;
    if (tape_.recorder ? result.device() != tape_.recorder->device
                       : !is_worth_replaying(arguments, result)) {
      return nullptr;
    }
    auto recipe = std::make_unique<Recipe>(op, std::move(arguments));
    recipe->draw = draw_;
    if (!rule_.is_cheap) recipe->flags = BackendFlags::current();
    for (size_t argument = 0; argument < recipe->arguments.size(); ++argument) {
      IValue& given = recipe->arguments[argument];
      if (given.isTensor() && !pin(*recipe, argument, -1, given, result)) return nullptr;
      if (!given.isTensorList() && !given.isOptionalTensorList()) continue;
      auto list = given.toList().copy();
      for (size_t item = 0; item < list.size(); ++item) {
        IValue part = list.get(item);
        if (part.isTensor() && !pin(*recipe, argument, item, part, result)) return nullptr;
        list.set(item, std::move(part));
      }
      given = std::move(list);
    }
    return recipe;
  }

  // Moves a tensor from the recipe's arguments to its inputs. False if the op cannot be replayed.
  bool pin(Recipe& recipe, size_t argument, int64_t item, IValue& given, const Tensor& result) {
    const Tensor& tensor = given.toTensor();
    if (!tensor.defined() || is_number(tensor)) return true;
    // A batch that comes from the host would have to be copied there in every step.
    if (tensor.device() != result.device() && tensor.nbytes() > kSmall) return false;
    const size_t worth = result.storage().nbytes() / (is_parameter(tensor) ? 4 : 1);
    auto ref = tape_.pin(tensor, Use::kOpArgument, std::max(worth, kSmall), !tape_.recorder);
    // A GPU assigns random numbers to elements by the input's alignment, which a copy would change.
    if (!ref || (draw_ && ref->view.offset != tensor.storage_offset())) return false;
    recipe.inputs.push_back({argument, item, std::move(*ref)});
    given = Tensor();
    return true;
  }

  void add(const Tensor& tensor, std::unique_ptr<Recipe> recipe) {
    const ValuePtr value = tape_.follow(tensor);
    value->step = origin_.step;
    value->is_cached = is_cached_cast();
    if (value->is_exposed) return;
    value->recipe = std::move(recipe);
    if (value->recipe && !tape_.recorder) inherit(*value);
    if (!tape_.recorder || tensor.device() != tape_.recorder->device) return;
    Origin origin = origin_;
    origin.copied = value->recipe ? tape_.copied - copied_ : 0;
    tape_.trace(
        value, std::move(origin), [&] { return description(tensor, *value); }, workspace_);
  }

  static void inherit(Value& value) {
    int remade = 0;
    for (const auto& input : value.recipe->inputs) {
      const Value& source = *input.ref.value;
      value.links = std::max(value.links, source.links);
      value.depth = std::max(value.depth, source.depth + 1);
      value.is_approximate |= source.is_approximate;
      remade += source.links > 0;
    }
    // Two rebuilt operands are a residual connection, which makes the chain longer.
    if (remade > 1) ++value.links;
  }

  py::tuple description(const Tensor& result, const Value& value) const {
    std::vector<Tensor> inputs, outputs{result};
    int64_t weights = 0, others = 0;
    for (const Tensor& tensor : inputs_) {
      if (!is_plain(tensor)) continue;
      inputs.push_back(tensor);
      const ValuePtr source = find_value(tensor);
      if (tensor.requires_grad() && (!source || source->is_borrowed)) weights += tensor.nbytes();
    }
    for (const Tensor& tensor : made_) {
      if (tensor.is_same(result)) continue;
      outputs.push_back(tensor);
      if (value.recipe && value.recipe->op == op_) others += tensor.nbytes();
    }
    py::list arguments;
    for (const IValue& argument : arguments_) arguments.append(to_python(argument));
    return py::make_tuple(rule_.name, arguments, inputs, outputs, weights, others, py::none());
  }

  Tape& tape_;
  const c10::OperatorHandle& op_;
  const Rule& rule_;
  Origin origin_;
  const int64_t first_step_;
  int64_t copied_ = 0;  // the tape's count before the latest recipe
  int64_t workspace_ = 0;
  bool may_replay_ = false, is_random_ = false;
  std::shared_ptr<const Draw> draw_;
  Stack arguments_;
  c10::SmallVector<Tensor, 4> inputs_, written_, made_;
  std::unique_ptr<Recipe> in_place_;
  std::optional<Ref> overwritten_;
  Lowered lowered_;
};

}  // namespace abnkit::engine
