// A tape is the state of one forward pass on one thread.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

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

constexpr size_t kSmall = 1 << 15;  // bytes that are always worth a copy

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
  const std::shared_ptr<Playback> playback = std::make_shared<Playback>();

  std::vector<ValuePtr> shared;                // values whose storage other code may still hold
  std::vector<std::weak_ptr<Value>> borrowed;  // weights, buffers and inputs
  std::vector<NodePtr> unjoined;               // see `NormBackward::join`
  std::vector<std::pair<c10::Device, std::shared_ptr<Kernels>>> kernels;
  int64_t blanks = 0;  // how many uninitialised tensors have been made, as an extension would
  int64_t copied = 0;  // bytes that recipes own
  bool is_open = true;

  const size_t hooks = count_hooks();
  const int task = torch::autograd::get_current_graph_task_id();
  const uint64_t first_node = at::sequence_number::peek();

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
    ValuePtr value = find_value(tensor);
    if (!value) value = borrow(tensor, use);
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
    return Ref{private_ref(flat.on(tensor.storage()).clone()).value, std::move(view)};
  }

  // Makes autograd's `saved` refer to a value.
  void save(const std::shared_ptr<Saved>& saved, Ref ref, int64_t step) {
    saved->playback = playback;
    saved->step = step;
    saved->ref = std::move(ref);
    ++saved->ref.value->saves;
    if (recorder) playback->saves[step].push_back(saved);
  }

  // Under a budget, the outer hooks get nothing until the plan says what is kept.
  void hand_over_now(const Saved* saved) {
    if (saved && saved->ref.value && outer && !recorder) hand_over(*saved->ref.value, *outer);
  }

  bool has_traced(const Value& value) const {
    return value.index >= 0 && !value.tape.owner_before(weak_from_this()) &&
           !weak_from_this().owner_before(value.tape);
  }

  // Adds a value to the trace, once it has its recipe.
  template <class Describe>
  void trace(const ValuePtr& value, Origin origin, const Describe& describe) {
    origin.size = value->bytes;
    if (value->recipe) {
      Indices& sources = origin.sources.emplace();
      for (const auto& input : value->recipe->inputs) {
        if (has_traced(*input.ref.value)) sources.push_back(input.ref.value->index);
      }
      std::ranges::sort(sources);
      sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    }
    value->tape = weak_from_this();
    value->index = playback->values.size();
    playback->values.push_back(value);
    const bool is_kept = recorder->add(std::move(origin), describe);
    if (is_kept && value->recipe && !value->held) value->held = value->at_home();
  }

  // Lists the traced values among an op's inputs in `origin`.
  void note_read(const Tensor& tensor, const ValuePtr& value, Origin& origin) const {
    if (!value || !has_traced(*value) || std::ranges::count(origin.reads, value->index)) return;
    origin.reads.push_back(value->index);
    if (tensor.requires_grad()) origin.gradients.push_back(value->index);
  }

 private:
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
    if (!is_activation && !(recorder && recorder->may_borrow)) return nullptr;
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

inline bool has_dispatch_modes() { return c10::impl::TorchDispatchModeTLS::any_modes_set(); }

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
// began after the tape did.
inline Tape* active_tape() {
  if (tapes.empty()) return nullptr;
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const bool sees = keys.included_.has(kKey) && !keys.excluded_.has(kKey) && !is_tracing(keys);
  Tape* tape = tapes.back().get();
  return sees && tape->task == torch::autograd::get_current_graph_task_id() ? tape : nullptr;
}

}  // namespace abnkit::engine
