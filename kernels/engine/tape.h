// A tape is the state of one forward pass on one thread.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>

#include "trace.h"

namespace abnkit::engine {

struct Kernels;
struct NormBackward;
struct Site;

#if ABN_HAS_MATERIALIZER
using NodePtr = c10::intrusive_ptr<NormBackward>;
#else
using NodePtr = std::shared_ptr<NormBackward>;
#endif

inline size_t count_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

// Why a tensor is pinned decides what is done if no op on the tape made it.
enum class Use { kNormOperand, kOpArgument };

struct Tape : std::enable_shared_from_this<Tape> {
  int64_t bits = 0;
  int exclusions = 0;          // how many excluded modules are running
  std::shared_ptr<Site> site;  // of the group or instance norm whose forward is running
  Object on_stock_batch_norm;  // see `StockNorms` in abnkit/rewrite/forwards.py
  std::optional<OuterHooks> outer;
  std::optional<Recorder> recorder;  // only under a budget
  Object resume;  // starts the next forward pass, once a backward pass has ended this one
  std::shared_ptr<Playback> playback = std::make_shared<Playback>();

  std::vector<ValuePtr> shared;                // values whose storage other code may still hold
  std::vector<std::weak_ptr<Value>> borrowed;  // weights, buffers and inputs
  std::vector<NodePtr> unjoined;               // see `NormBackward::join`
  std::vector<std::weak_ptr<Value>> sources, frontier;  // see `weigh_sources`
  std::vector<std::pair<c10::Device, std::shared_ptr<Kernels>>> kernels;
  int64_t blanks = 0;  // how many uninitialised tensors have been made, as an extension would
  int64_t copied = 0;  // bytes that recipes own
  bool is_open = true;

  const size_t hooks = count_hooks();
  const int task = torch::autograd::get_current_graph_task_id();
  uint64_t first_node = at::sequence_number::peek();

  int64_t step() const { return at::sequence_number::peek() - first_node; }

  // False under hooks that the model has installed since, such as a checkpoint's. Those take over.
  bool owns_hooks() const {
    return count_hooks() == hooks && at::SavedTensorDefaultHooks::is_enabled();
  }

  // Nothing would make a reader on another stream wait for a value that is made again.
  bool owns_stream(c10::Device device) {
    const auto stream = current_stream(device);
    if (!stream) return true;
    const auto found = std::ranges::find(streams_, device, &c10::Stream::device);
    if (found != streams_.end()) return *found == *stream;
    streams_.push_back(*stream);
    return true;
  }

  // Starts to follow the storage of a tensor that an op has just made or written.
  ValuePtr follow(const Tensor& tensor) {
    const size_t bytes = tensor.storage().nbytes();
    auto value = std::make_shared<Value>(whole_view(tensor), bytes);
    value->move_into(tensor.storage());
    value->is_exposed = !tensor.storage().resizable() || !value->barrier.raise(storage_of(tensor));
    value->tape = weak_from_this();
    value->step = step();
    return shared.emplace_back(std::move(value));
  }

  // A reference to the tensor as it is now. Where that takes a copy of over `worth` bytes, there is
  // none. With `roughly`, a stand-in made from 8 bits will do.
  std::optional<Ref> pin(const Tensor& tensor, Use use, size_t worth, bool roughly = false) {
    ValuePtr value;
    if (!is_parameter(tensor) || may_borrow_weight(tensor)) {
      value = find_value(tensor);
      if (!value) value = borrow(tensor, use);
    }
    View view = View::of(tensor);
    if (value && !value->is_exposed) {
      if (roughly && value->stand_in) value = value->stand_in;
      if (!value->recipe && !value->handed && !value->held) value->held = tensor.storage();
      return Ref{std::move(value), std::move(view)};
    }
    const size_t span = view.span();
    if (span > worth) return std::nullopt;
    // The copy has the same strides, by which an op chooses its algorithm and its result's layout.
    const Unseen unseen;
    const View flat = View::flat(span, view.dtype, std::exchange(view.offset, 0));
    copied += span;
    value = private_ref(flat.on(tensor.storage()).clone()).value;
    if (use == Use::kOpArgument && !is_parameter(tensor)) note_source(value);
    return Ref{std::move(value), std::move(view)};
  }

  // Notes a value that only recipes keep alive.
  void note_source(const ValuePtr& value) {
    if (!recorder || value->bytes <= kSmall) return;
    sources.push_back(value);
    frontier.push_back(value);
  }

  // Notes a tensor that an op reads. The budget is for the first GPU on which one needs a gradient,
  // or else for the CPU.
  void note_operand(const Tensor& tensor) {
    if (!recorder || !tensor.defined() || !tensor.requires_grad()) return;
    const bool may_move = !std::exchange(recorder->is_placed, true) || recorder->device.is_cpu();
    if (may_move && tensor.device() != recorder->device) {
      playback->meter->end_forward();
      playback->meter.emplace(std::make_shared<Counter>(recorder->device = tensor.device()));
      playback->meter->readings.forward.resize(playback->values.size());
    }
    playback->meter->counter->add_weight(tensor);
  }

  void note_save(const std::shared_ptr<Saved>& saved, int64_t step) {
    saved->playback = playback;
    saved->step = step;
    if (recorder) playback->saves[step].push_back(saved);
  }

  // Makes autograd's `saved` refer to a value.
  void save(const std::shared_ptr<Saved>& saved, Ref ref, int64_t step) {
    note_save(saved, step);
    saved->ref = std::move(ref);
    ++saved->ref.value->saves;
  }

  // Under a budget, the outer hooks get nothing until the plan says what is kept.
  void hand_over_now(const Saved* saved) {
    if (saved && saved->ref.value && outer && !recorder) hand_over(*saved->ref.value, *outer);
  }

  bool has_traced(const Value& value) const {
    if (size_t(value.index) >= playback->values.size()) return false;
    const std::weak_ptr<Value>& listed = playback->values[value.index];
    return !listed.owner_before(value.weak_from_this()) &&
           !value.weak_from_this().owner_before(listed);
  }

  // Adds a value to the trace, once it has its recipe.
  template <class Describe>
  void trace(const ValuePtr& value, Origin origin, const Describe& describe,
             int64_t workspace = 0) {
    origin.size = value->bytes;
    if (value->recipe) {
      Indices& sources = origin.sources.emplace();
      for (const auto& input : value->recipe->inputs) {
        if (has_traced(*input.ref.value)) sources.push_back(input.ref.value->index);
        if (!input.ref.value->is_borrowed) input.ref.value->users.push_back(value);
      }
      std::ranges::sort(sources);
      sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    }
    value->tape = weak_from_this();
    value->index = playback->values.size();
    playback->values.push_back(value);
    playback->meter->add_value(workspace);
    const Schedule* followed = recorder->schedule();
    recorder->add(std::move(origin), describe);
    if (!recorder->is_settled()) playback->meter->counter->be_thorough();
    const Schedule* schedule = recorder->schedule();
    if (followed && schedule != followed) change_schedule(schedule);
    const bool is_kept = schedule && schedule->kept[value->index];
    if (is_kept && value->recipe && !value->held) value->held = value->at_home();
  }

  // Lists the traced values among an op's inputs in `origin`.
  void note_read(const Tensor& tensor, const ValuePtr& value, Origin& origin) const {
    if (!value || !has_traced(*value) || std::ranges::count(origin.reads, value->index)) return;
    origin.reads.push_back(value->index);
    if (tensor.requires_grad()) origin.gradients.push_back(value->index);
  }

 private:
  // The pass has taken another path, or has grown too large for what it has kept so far.
  void change_schedule(const Schedule* schedule) {
    for (size_t index = 0; index + 1 < playback->values.size(); ++index) {
      const ValuePtr value = playback->value_at(index);
      if (value && value->recipe && !(schedule && schedule->kept[index])) value->held = {};
    }
    playback->meter->readings.first = playback->values.size();
  }

  // The first kind of FSDP has a class of parameter of its own. No barrier sees either kind free
  // one.
  bool may_borrow_weight(const Tensor& tensor) const {
    return recorder && recorder->may_borrow &&
           parameter_type(tensor) == reinterpret_cast<PyTypeObject*>(parameter_class.ptr());
  }

  static View whole_view(const Tensor& tensor) {
    const size_t bytes = tensor.storage().nbytes();
    if (tensor.nbytes() == bytes && tensor.is_non_overlapping_and_dense()) return View::of(tensor);
    return View::flat(bytes, bytes % tensor.itemsize() ? at::kByte : tensor.scalar_type());
  }

  // Null where the tensor has to be copied. Memory that torch does not own can change unseen.
  ValuePtr borrow(const Tensor& tensor, Use use) {
    const bool is_weight = is_parameter(tensor);
    const bool is_activation = use == Use::kNormOperand && !is_weight;
    if (!tensor.storage().resizable()) return nullptr;
    if (!is_activation && !recorder) return nullptr;
    if (!kGuardsParameters && !is_activation && tensor.nbytes() <= kSmall) return nullptr;
    auto value = std::make_shared<Value>(whole_view(tensor), tensor.storage().nbytes());
    if (is_weight && !kGuardsParameters) {
      value->unguarded = VersionCheck(tensor);
    } else if (!value->barrier.raise(storage_of(tensor))) {
      return nullptr;
    }
    value->move_into(tensor.storage());
    value->is_borrowed = true;
    value->is_handed_over = is_weight;
    value->tape = weak_from_this();
    borrowed.push_back(value);
    return value;
  }

  c10::SmallVector<c10::Stream, 1> streams_;
};

// This thread's tapes, the innermost last.
inline thread_local std::vector<std::shared_ptr<Tape>> tapes;

// Whether a compiler, a tracer or a function transform is at work.
inline bool is_tracing(const c10::impl::LocalDispatchKeySet& keys) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Mode = c10::impl::TorchDispatchModeKey;
  if (keys.included_.has(DispatchKey::Python) &&
      (Modes::get_mode(Mode::FAKE) || Modes::get_mode(Mode::PROXY))) {
    return true;
  }
  return keys.included_.has(DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         keys.included_.has(DispatchKey::FuncTorchDynamicLayerBackMode) ||
         keys.included_.has(DispatchKey::Tracer) ||
         at::SavedTensorDefaultHooks::get_tls_state().is_tracing;
}

// The tape that sees this thread's ops now. There is none inside an op, or in a backward pass that
// began after the tape did. After such a pass, it waits for an op that `resumes` it.
inline Tape* active_tape(bool resumes = false) {
  if (tapes.empty()) return nullptr;
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const bool sees = keys.included_.has(kKey) && !keys.excluded_.has(kKey) && !is_tracing(keys);
  Tape* tape = tapes.back().get();
  if (!sees || tape->task != torch::autograd::get_current_graph_task_id()) return nullptr;
  if (!tape->is_open && resumes && at::GradMode::is_enabled() && tape->owns_hooks()) {
    const py::gil_scoped_acquire gil;
    (*Object(tape->resume))();
  }
  return tape->is_open ? tape : nullptr;
}

// Whether a norm or an op on this device may leave a recipe now.
inline bool may_record(Tape& tape, c10::Device device) {
  return !tape.exclusions && tape.owns_hooks() && tape.owns_stream(device);
}

}  // namespace abnkit::engine
