// Begins and ends a tape.
#pragma once

#include "fusion.h"

namespace abnkit::engine {

// Whether the engine's key was included and excluded before each of this thread's tapes began.
inline thread_local std::vector<std::pair<bool, bool>> keys_before;

// Starts a forward pass under a budget. A tape has another after each backward pass inside it.
// Returns whether it continues a step: an earlier pass is still waiting for some of its backward.
inline bool start_recording(Tape& tape, Recorder recorder, Object end_forward, Object resume) {
  const Lock lock;
  std::weak_ptr<Counter> earlier;
  if (tape.playback->meter) earlier = tape.playback->meter->counter;
  tape.playback = std::make_shared<Playback>();
  const std::shared_ptr<Counter> counter = earlier.lock();
  tape.playback->is_planned = true;
  tape.playback->meter.emplace(counter ? counter : std::make_shared<Counter>(recorder.device));
  if (!recorder.is_settled()) tape.playback->meter->counter->be_thorough();
  tape.playback->end_forward = std::move(end_forward);
  tape.recorder = std::move(recorder);
  tape.resume = std::move(resume);
  tape.first_node = at::sequence_number::peek();
  tape.is_open = true;
  return counter != nullptr;
}

// A data loader may fork its workers inside `recompute`, and they must not record their ops.
inline void stand_aside_in_child() {
  Lock::reset();
  c10::impl::tls_set_dispatch_key_included(kKey, false);
}

inline void begin(const std::shared_ptr<Tape>& tape) {
  tapes.push_back(tape);
  keys_before.emplace_back(c10::impl::tls_is_dispatch_key_included(kKey),
                           c10::impl::tls_is_dispatch_key_excluded(kKey));
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kKey, false);
}

// Other code still holds this value when forward ends, and may go on holding it.
inline void let_escape(Tape& tape, Value& value, const std::vector<Tensor>& returned) {
  Trace* trace = tape.recorder ? tape.recorder->trace.get() : nullptr;
  const Storage storage = value.at_home();
  if (trace && value.is_exposed && !value.is_borrowed) trace->untracked += storage.nbytes();
  if (value.is_cached || !storage) return;
  // A tripwire would keep the memory of a storage that is freed later, and a materializer does not.
  if (ABN_HAS_MATERIALIZER && !trace && (value.recipe || value.stand_in)) return;
  release_readers(value, storage, false);
  if (trace && tape.has_traced(value)) {
    trace->escaped.push_back(value.index);
    const auto is_it = [&](const Tensor& tensor) { return tensor.storage().is_alias_of(storage); };
    if (std::ranges::any_of(returned, is_it)) trace->outputs.push_back(value.index);
    value.held = storage;
    value.recipe = nullptr;
  }
  if (value.recipe) value.leave_home();
}

inline void list_saves(const Tape& tape) {
  Trace& trace = *tape.recorder->trace;
  for (const auto& [step, saves] : tape.playback->saves) {
    for (const auto& found : saves) {
      const auto saved = found.lock();
      if (saved && saved->ref.value && tape.has_traced(*saved->ref.value)) {
        trace.saved.emplace_back(step, saved->ref.value->index);
      }
    }
  }
  std::ranges::sort(trace.saved);
  trace.saved.erase(std::unique(trace.saved.begin(), trace.saved.end()), trace.saved.end());
}

// Ends the forward pass, on any thread. `returned` are the plain tensors that it returns and that
// need a gradient.
inline void seal(Tape& tape, const std::vector<Tensor>& returned) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Lock lock;
  Playback& playback = *tape.playback;
  const auto close = c10::make_scope_exit([&] {
    tape.is_open = false;
    for (const ValuePtr& value : std::exchange(tape.shared, {})) value->stage = nullptr;
    tape.unjoined.clear();
    tape.borrowed.clear();
    tape.sources.clear();
    tape.frontier.clear();
    playback.end_forward = nullptr;
    if (playback.meter) playback.meter->end_forward();
  });
  sweep(tape);
  finish_all(tape, "the end of forward");
  join_nodes(tape, true);
  sweep(tape);
  for (const ValuePtr& value : tape.shared) let_escape(tape, *value, returned);
  // A later tape must not take a weight that has no barrier to be unchanged.
  for (const auto& found : tape.borrowed) {
    if (const ValuePtr value = found.lock(); value && !value->barrier.is_up()) value->leave_home();
  }
  if (!tape.recorder) return;
  list_saves(tape);
  for (const auto& found : playback.values) {
    if (const ValuePtr value = found.lock(); value && value->held)
      playback.meter->readings.held.push_back(value->index);
  }
}

// Takes the tape off its thread.
inline void leave(Tape& tape) {
  TORCH_CHECK(!tapes.empty() && tapes.back().get() == &tape,
              "abnkit.recompute() must end on the thread that began it, and innermost first");
  tape.on_stock_batch_norm = tape.resume = nullptr;
  tapes.pop_back();
  c10::impl::tls_set_dispatch_key_included(kKey, keys_before.back().first);
  c10::impl::tls_set_dispatch_key_excluded(kKey, keys_before.back().second);
  keys_before.pop_back();
}

// Holds what the schedule keeps, and nothing else. Without this, backward makes what it lacks.
inline void follow(Tape& tape, const std::shared_ptr<const Schedule>& schedule, Object report) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Lock lock;
  Playback& playback = *tape.playback;
  TORCH_CHECK(schedule->kept.size() == playback.values.size(),
              "abnkit: the plan is another step's");
  std::vector<ValuePtr> kept;
  std::vector<Value*> targets;
  for (size_t index = 0; index < playback.values.size(); ++index) {
    const ValuePtr value = playback.value_at(index);
    if (value && schedule->kept[index]) {
      targets.push_back(kept.emplace_back(value).get());
    } else if (value && value->recipe) {
      value->drop();
    }
  }
  make(targets);
  for (const ValuePtr& value : kept) {
    if (!value->held && !value->handed) value->held = value->at_home();
    if (!schedule->replayed[value->index]) value->recipe = nullptr;
    if (tape.outer) hand_over(*value, *tape.outer);
  }
  playback.schedule = schedule;
  playback.report = std::move(report);
  playback.meter->begin_loss();
}

}  // namespace abnkit::engine
