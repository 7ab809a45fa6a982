// What autograd saves in place of a tensor, and how backward gets the tensor back.
//
// A step is the number of an autograd node, counted from the start of its tape. Backward runs the
// steps in descending order. In any other order the results are the same, and only cost more.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "meter.h"
#include "replay.h"

namespace abnkit::engine {

// A chain of residuals is made whole for its last link, and each link that is held for its own
// readers adds a tensor to the peak. A longer chain holds every second link, and makes the others
// twice. So does any chain beside 8-bit inputs, where the links make most of the peak.
constexpr int kMostLinksHeld = 6;
constexpr int kLongestChain = 2 * kMostLinksHeld;

// This mirrors `Schedule` of abnkit/remat/graph.py. It knows values by their indices.
struct Schedule {
  using Indices = std::vector<int64_t>;
  struct Phase {
    int64_t step;
    std::vector<std::pair<int64_t, Indices>> replays;
    Indices drops;
  };
  std::vector<bool> kept, replayed;
  std::vector<Phase> phases;
};

struct Playback;

// It has a value, or else the tensor itself, or what the outer hooks made of it.
struct Saved {
  std::shared_ptr<Playback> playback;
  int64_t step = 0;
  Ref ref;
  Tensor tensor;
  std::optional<Handed> handed;
  VersionCheck check;
  Storage ready;  // the value, if the schedule has already dropped it

  ~Saved() {
    if (!ref.value) return;
    const Lock lock;
    forget_value();
  }

  void forget_value();
  Tensor get();
};

// One for each forward pass. It refers to values weakly: they live as long as the graph needs them.
struct Playback : std::enable_shared_from_this<Playback> {
  bool has_run = false;  // a backward pass has, since the tape last looked

  // The rest of these are set only under a budget.
  bool is_planned = false;
  std::vector<std::weak_ptr<Value>> values;                              // by index
  ska::flat_hash_map<int64_t, std::vector<std::weak_ptr<Saved>>> saves;  // by step
  std::shared_ptr<const Schedule> schedule;
  std::optional<Meter> meter;
  Object end_forward;  // makes the plan, for a backward pass that starts before the tape has ended
  Object report;       // gets the meter's readings when backward ends
  const int outer_task = torch::autograd::get_current_graph_task_id();

  // With `create_graph`, the backward pass is still a part of forward.
  void end_forward_if_open() {
    const int task = torch::autograd::get_current_graph_task_id();
    if (!end_forward || task == -1 || task == outer_task || at::GradMode::is_enabled()) return;
    const py::gil_scoped_acquire gil;
    (*std::exchange(end_forward, nullptr))();
  }

  // Backward has come to this step, since it asks for something that the step saved.
  void arrive(int64_t step) {
    end_forward_if_open();
    const int task = torch::autograd::get_current_graph_task_id();
    if (task == -1 || !schedule || (task == planned_task_ && step == step_)) return;
    if (std::exchange(planned_task_, task) != task) begin_backward();
    step_ = step;
    meter->begin_step(step, [&] { follow_schedule(task, step); });
  }

  Storage fetch(Saved& saved) {
    Value& value = *saved.ref.value;
    const int task = torch::autograd::get_current_graph_task_id();
    if (saved.ready) return std::exchange(saved.ready, {});
    if (task != -1 && !schedule) return fetch_and_share(value, task, saved.step);
    if (is_available(value)) return memory_of(value);
    make(&value);
    return std::exchange(value.held, {});
  }

  ValuePtr value_at(int64_t index) const { return values[index].lock(); }

 private:
  // With no plan, a value that has been made again waits for the rest of its readers.
  Storage fetch_and_share(Value& value, int task, int64_t step) {
    has_run = true;
    drop_shared_above(step);
    if (is_available(value)) {
      Storage storage = memory_of(value);
      if (value.handed && !value.held && value.saves > 1) value.held = storage, share(value, task);
      return storage;
    }
    const bool thins = value.is_approximate || value.links > kMostLinksHeld;
    const auto keeps = [&](Value& link) {
      const bool is_kept = link.saves > 0 && !(thins && link.links % 2 && link.links < value.links);
      if (is_kept) share(link, task);
      return is_kept;
    };
    make(&value, keeps);
    if (value.saves == 1 && value.weak_from_this().use_count() == 1) {
      return std::exchange(value.held, {});
    }
    share(value, task);
    return value.held;
  }

  void share(Value& value, int task) {
    shared_.push_back(value.weak_from_this());
    if (std::exchange(task_, task) == task) return;
    torch::autograd::Engine::get_default_engine().queue_callback([self = weak_from_this()] {
      const Lock lock;
      if (const auto playback = self.lock()) playback->drop_shared_above(-1);
    });
  }

  // A graph that is retained frees nothing, so this drops what backward has passed.
  void drop_shared_above(int64_t step) {
    std::erase_if(shared_, [&](const std::weak_ptr<Value>& found) {
      const ValuePtr value = found.lock();
      if (value && value->step <= step) return false;
      if (value && (value->recipe || value->handed)) value->held = {};
      return true;
    });
  }

  void begin_backward() {
    meter->begin_backward();
    torch::autograd::Engine::get_default_engine().queue_callback([self = shared_from_this()] {
      auto readings = [&] {
        const Lock lock;
        self->meter->end_step(0);
        return self->meter->readings;
      }();
      const py::gil_scoped_acquire gil;
      (*self->report)(std::move(readings));
    });
  }

  void follow_schedule(int task, int64_t step) {
    if (std::exchange(task_, task) != task && next_phase_ > 0) rewind();
    const auto& phases = schedule->phases;
    while (next_phase_ < phases.size() && phases[next_phase_].step >= step) {
      const Schedule::Phase& phase = phases[next_phase_++];
      for (const auto& [index, spent] : phase.replays) {
        if (const ValuePtr value = value_at(index)) replay(*value, spent);
        drop(spent);
      }
      if (phase.step == step) hand_out(phase);
      drop(phase.drops);
    }
  }

  void replay(Value& value, const Schedule::Indices& spent) {
    if (is_available(value)) return;
    const auto& inputs = value.recipe->inputs;
    const auto is_ready = [](const Recipe::Input& input) { return is_available(*input.ref.value); };
    if (!std::ranges::all_of(inputs, is_ready)) return make(&value);
    remake(value, !inputs.empty() && std::ranges::count(spent, inputs[0].ref.value->index));
  }

  // Makes autograd the only owner of what this step is the last to need.
  void hand_out(const Schedule::Phase& phase) {
    for (const auto& found : saves[phase.step]) {
      const auto saved = found.lock();
      const Value* value = saved ? saved->ref.value.get() : nullptr;
      if (value && is_available(*value) && std::ranges::count(phase.drops, value->index)) {
        saved->ready = memory_of(*value);
      }
    }
  }

  void drop(const Schedule::Indices& indices) {
    for (const int64_t index : indices) {
      if (const ValuePtr value = value_at(index); value && value->recipe) value->drop();
    }
  }

  // Prepares for another backward pass through a graph that was retained.
  void rewind() {
    next_phase_ = 0;
    std::vector<Value*> kept;
    for (size_t index = 0; index < values.size(); ++index) {
      const ValuePtr value = value_at(index);
      if (!value || !schedule->replayed[index]) continue;
      if (schedule->kept[index]) {
        kept.push_back(value.get());
      } else {
        value->drop();
      }
    }
    make(kept);
  }

  std::vector<std::weak_ptr<Value>> shared_;
  int task_ = -1, planned_task_ = -1;
  int64_t step_ = -1;
  size_t next_phase_ = 0;
};

inline void Saved::forget_value() {
  Value& value = *ref.value;
  const bool is_spare = !playback->is_planned && (value.recipe || value.handed);
  if (--value.saves == 0 && is_spare) value.held = {};
  ref.value = nullptr;
  ready = {};
}

inline Tensor Saved::get() {
  if (playback && playback->is_planned) {
    const Lock lock;
    playback->arrive(step);
  }
  if (handed) return handed->get();
  const Lock lock;
  TORCH_CHECK(
      !check.is_modified(),
      "one of the variables needed for gradient computation has been modified by an inplace "
      "operation: a tensor of shape ",
      tensor.defined() && !tensor.is_nested() ? tensor.sizes() : ref.view.sizes,
      ". Hint: torch.autograd.set_detect_anomaly(True) shows the operation that needed it.");
  return ref.value ? ref.view.on(playback->fetch(*this)) : tensor;
}

}  // namespace abnkit::engine
