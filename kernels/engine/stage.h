// A stage is the output of a norm that may still take in an addition or an activation.
//
// It is a real tensor with a real autograd node. If it waits, it has no memory yet, so a read that
// the engine does not see finds a null pointer and never garbage. It is finished, which writes it
// and gives it a recipe, when an activation closes it or anything else reads it.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "../binding/tensors.h"
#include "norm_node.h"

namespace abnkit::engine {

// An operand, with the memory that the kernel reads when it writes the output.
struct Operand {
  Ref ref;
  Storage memory;
  bool requires_grad;

  Tensor tensor() const { return ref.view.on(memory); }
};

struct Stage {
  Norm norm;
  Operand x;
  std::optional<Operand> residual;
  Tensor moments;  // of the batch, if inverting or synchronising needed them
  NodePtr node;    // null if it needs no gradient, or has been absorbed
  View view;
  std::optional<c10::Stream> stream;
  int64_t bits = 0, blanks = 0, copied = 0;
  int aliases = 0;
  bool has_recipe = false, grad_mode = false;
  bool is_written = false, is_absorbed = false;
  bool is_layer = false;  // one of abnkit's layers, which has its activation already
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> keyed;

  std::optional<Ref> residual_ref() const {
    return residual ? std::optional(residual->ref) : std::nullopt;
  }
};

struct KeySetOf : c10::TensorImpl {
  static c10::DispatchKeySet& get(c10::TensorImpl& tensor) { return tensor.*(&KeySetOf::key_set_); }
};

// A waiting tensor carries the engine's key, so that an op on another thread is seen too.
inline void add_key(Stage& stage, const Tensor& tensor) {
  KeySetOf::get(*tensor.unsafeGetTensorImpl()) = tensor.key_set().add(kKey);
  stage.keyed.emplace_back(tensor.getIntrusivePtr());
}

// Calls `run(out)` on the stream of the norm, with memory in `out`.
template <class Run>
void write_with(Value& value, Stage& stage, const Run& run) {
  const Storage storage = value.at_home();
  const auto reader = current_stream(storage.device());
  Lowered lowered;
  lowered.add(value.shared_from_this());
  lowered.add(stage.x.ref.value);
  if (stage.residual) lowered.add(stage.residual->ref.value);
  const c10::OptionalStreamGuard on_its_stream(stage.stream);
  const Unseen unseen;
  if (!storage.data() && !storage.device().is_meta()) {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(value.bytes));
  }
  run(stage.view.on(storage));
  stage.is_written = true;
  for (const auto& found : std::exchange(stage.keyed, {})) {
    if (const auto tensor = found.lock()) KeySetOf::get(*tensor) = tensor->key_set().remove(kKey);
  }
  if (reader == stage.stream) return;
  c10::Event written(storage.device_type());
  written.record(*stage.stream);
  written.block(*reader);
}

// Returns the sides or scales, and the codes.
inline std::pair<Tensor, Tensor> write_output(Value& value, Stage& stage, int64_t bits) {
  const IValue residual = stage.residual ? IValue(stage.residual->tensor()) : IValue();
  Stack stack = stage.norm.operands(stage.x.tensor(), residual);
  write_with(value, stage, [&](const Tensor& out) {
    stack.emplace_back(out);
    stack.emplace_back(bits);
    stage.norm.kernels->write.callBoxed(stack);
  });
  return {or_undefined(stack[0]), or_undefined(stack[1])};
}

// 8 in place of the input, 1 in place of the residual, or 0 for the tensors themselves.
inline int64_t bits_to_save(const Stage& stage) {
  const Norm& norm = stage.norm;
  const bool has_sides =
      norm.kernels->saves_sides && norm.adds && side_gives_slope(norm.activation);
  if (!(stage.bits || has_sides) || norm.slopes) return 0;
  const Tensor x = stage.x.tensor();
  if (!binding::can_pack(x)) return 0;
  if (!norm.affine.defined()) return stage.bits ? 8 : 1;
  // Each channels-last sample has to start an octet. Tiny ones are not worth a table each.
  const int64_t sample = x.numel() / x.size(0);
  const bool fills = sample >= kOctet * x.size(1) && (x.is_contiguous() || sample % kOctet == 0);
  return fills ? stage.bits : 0;
}

// A bare sum is left alone, since inverting it would hold a residual that nothing else needs.
inline bool can_invert(const Norm& norm) {
  return norm.site->inverts && !norm.affine.defined() && norm.activation <= Activation::Elu &&
         norm.param > 0 && (norm.is_activated() || !norm.adds);
}

// Notes whether the next step may let this output wait. An extension that reads it by a const
// pointer fires no barrier, but it makes a tensor for its result, or an edge to the output's node.
inline void learn(const Tape& tape, const Stage& stage, bool is_raw_access) {
  const bool has_edge = stage.node && size_t(stage.node.use_count()) > 2u + stage.aliases;
  Site::Waits& waits = stage.norm.site->waits[stage.norm.adds];
  if (is_raw_access || has_edge || tape.blanks != stage.blanks) waits = Site::Waits::kNever;
  if (waits == Site::Waits::kUnknown) waits = Site::Waits::kYes;
}

// Tries to join the nodes whose absorbed tensors were still alive.
inline void join_nodes(Tape& tape, bool is_last_chance = false) {
  std::erase_if(tape.unjoined, [&](const NodePtr& node) {
    if (!node->join() && !is_last_chance) return false;
    node->lean.reset();
    const Form& form = node->form;
    for (const auto& saved : {form.source, form.residual, form.kept})
      tape.hand_over_now(saved.get());
    return true;
  });
}

class Finisher {
 public:
  Finisher(const ValuePtr& value, Stage& stage)
      : value_(value), stage_(stage), norm_(stage.norm), tape_(value->tape.lock()) {}

  void run(const std::string& reader) {
    const bool may_be_lean = stage_.node && !stage_.node->is_hooked_below();
    const bool inverts = may_be_lean && can_invert(norm_) && invert();
    const int64_t bits = may_be_lean && !inverts ? bits_to_save(stage_) : 0;
    if (bits || !stage_.is_written) std::tie(kept_, codes_) = write_output(*value_, stage_, bits);
    if (!stage_.is_absorbed) {
      norm_.site->outcome = {int64_t(norm_.activation), norm_.slopes > 0, norm_.adds, inverts,
                             reader};
    }

    const int before = std::max(stage_.x.ref.value->links,
                                stage_.residual ? stage_.residual->ref.value->links : 0);
    const bool is_remade = stage_.has_recipe && (tape_->recorder || before < kLongestChain);
    if (is_remade) value_->links = inverts ? 1 : before + 1;
    // With no plan, nothing may refer to an input that a lean form is to replace.
    if (is_remade && (tape_->recorder || !(inverts || bits == 8))) {
      value_->recipe = norm_.recipe(norm_.kernels->rebuild, stage_.x.ref, stage_.residual_ref());
    }
    trace_output();
    if (!stage_.node) return;
    if (inverts || bits) stage_.node->lean = lean_form(inverts, bits, is_remade);
    tape_->unjoined.push_back(std::move(stage_.node));
    join_nodes(*tape_);
  }

 private:
  // Python knows how many channels there is room to keep. False if it cannot know now.
  bool invert() {
    const Tensor residual = stage_.residual ? stage_.residual->tensor() : Tensor();
    write_with(*value_, stage_, [&](const Tensor& out) {
      const py::gil_scoped_acquire gil;
      const py::tuple found = norm_.site->callbacks->attr("invert")(
          stage_.x.tensor(), residual, norm_.table, stage_.moments, out,
          std::tuple(norm_.training, norm_.eps, int64_t(norm_.activation), norm_.param));
      if (found.empty()) return;
      kept_ = found[0].cast<Tensor>();
      slots_ = found[1].cast<Tensor>();
      forecast_ = keep(found[2]);
    });
    return stage_.is_written = slots_.defined();
  }

  Form lean_form(bool inverts, int64_t bits, bool is_remade) {
    Ref source = stage_.x.ref;
    std::optional<Ref> residual = stage_.residual_ref();
    const Ref kept = private_ref(kept_);
    trace(kept.value, "kept");
    if (inverts) {
      source = {value_, stage_.view};
      if (!value_->recipe) value_->held = value_->at_home();
    } else if (bits == 8) {
      source = private_ref(codes_);
      if (tape_->recorder && is_remade) {
        source.value->recipe = norm_.recipe(norm_.kernels->pack, stage_.x.ref, residual);
        source.value->recipe->result = 1;
      }
      trace(source.value, "pack");
      if (residual && residual->value->stand_in) residual->value = residual->value->stand_in;
      if (is_remade) add_stand_in(source, residual, kept);
    }
    const bool has_slope = bits && (!norm_.is_activated() || side_gives_slope(norm_.activation));
    return {saved(source), residual && !has_slope ? saved(*residual) : nullptr, saved(kept), slots_,
            forecast_};
  }

  void add_stand_in(const Ref& codes, const std::optional<Ref>& residual, const Ref& scales) {
    const Unseen unseen;
    // The codes are normalised already, so `unpack` reads only the weight and bias of its table.
    const Tensor table = norm_.affine.defined() ? norm_.affine.repeat({2, 1}) : norm_.table;
    auto value = value_->stand_in = std::make_shared<Value>(value_->view, value_->bytes);
    value->recipe = std::make_unique<Recipe>(
        norm_.kernels->unpack,
        Stack{{}, {}, table, {}, int64_t(norm_.activation), norm_.param, stage_.view.dtype});
    value->recipe->inputs = {{0, -1, codes}, {3, -1, scales}};
    if (residual) value->recipe->inputs.push_back({1, -1, *residual});
    value->is_approximate = true;
    value->links = value_->links;
    value->step = value_->step;
    if (!is_traced()) return;
    Origin origin{.op = "unpack", .step = value_->step, .reads = {value_->index}};
    tape_->trace(value, std::move(origin), [&] { return description("unpack", *value); });
  }

  std::shared_ptr<Saved> saved(const Ref& ref) const {
    auto saved = std::make_shared<Saved>();
    tape_->save(saved, ref, value_->step);
    return saved;
  }

  bool is_traced() const {
    return tape_->recorder && tape_->recorder->device == norm_.table.device();
  }

  Origin origin_of(const char* op) const {
    Origin origin{.op = op, .step = value_->step};
    for (const Operand* operand : {&stage_.x, stage_.residual ? &*stage_.residual : nullptr}) {
      if (!operand || !tape_->has_traced(*operand->ref.value)) continue;
      const int64_t index = operand->ref.value->index;
      if (std::ranges::count(origin.reads, index)) continue;
      origin.reads.push_back(index);
      if (operand->requires_grad) origin.gradients.push_back(index);
    }
    return origin;
  }

  void trace(const ValuePtr& value, const char* op) {
    if (!is_traced()) return;
    tape_->trace(value, origin_of(op), [&] { return description(op, *value); });
  }

  // The planner also wants to know what the stock ops would have saved, for a share of their peak.
  void trace_output() {
    if (!is_traced()) return;
    Origin origin = origin_of("rebuild");
    origin.copied = stage_.copied + norm_.table_bytes();
    tape_->trace(value_, std::move(origin), [&] {
      const Value& x = *stage_.x.ref.value;
      const auto fused = py::make_tuple(norm_.slopes ? -1 : int64_t(norm_.activation),
                                        tape_->has_traced(x) ? x.index : -1, value_->index);
      return description("rebuild", *value_, stage_.node ? py::object(fused) : py::none());
    });
  }

  py::tuple description(const char* op, const Value& value, py::object fused = py::none()) const {
    std::vector<Tensor> inputs{stage_.x.tensor()};
    if (stage_.residual) inputs.push_back(stage_.residual->tensor());
    const Tensor out = value.view.on(value.held ? value.held : value_->at_home());
    return py::make_tuple(op, py::tuple(), inputs, std::vector{out}, 0, 0, fused);
  }

  const ValuePtr& value_;
  Stage& stage_;
  const Norm& norm_;
  const std::shared_ptr<Tape> tape_;
  Tensor kept_, codes_, slots_;
  Object forecast_;
};

// `reader` says what has come next, for `summary`.
inline void finish(const ValuePtr& value, const std::string& reader, bool is_raw_access = false) {
  if (!value || !value->stage) return;
  const Storage alive = value->at_home();
  const auto stage = std::move(value->stage);
  if (!alive) return;
  if (is_raw_access || !(stage->is_absorbed || stage->is_layer || stage->norm.is_activated())) {
    learn(*value->tape.lock(), *stage, is_raw_access);
  }
  try {
    Finisher(value, *stage).run(reader);
  } catch (...) {
    // If memory ran out, the next reader tries again, and does not find a null pointer.
    if (!stage->is_written) value->stage = stage;
    throw;
  }
}

inline void finish_all(Tape& tape, const std::string& reader) {
  for (size_t next = 0; next < tape.shared.size(); ++next)
    finish(ValuePtr(tape.shared[next]), reader);
}

}  // namespace abnkit::engine
