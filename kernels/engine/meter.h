// Reads a step's counter at the moments that the planner knows, for one forward pass and its
// backward.
#pragma once

#include "counter.h"

namespace abnkit::engine {

// This mirrors `Readings` of abnkit/remat/corrections.py, which explains the fields.
struct Readings {
  std::vector<std::pair<int64_t, int64_t>> forward;
  int64_t first = 0;
  std::vector<int64_t> held;
  std::optional<int64_t> end;
  int64_t loss = 0;
  std::vector<std::array<int64_t, 4>> backward;
  int64_t peak = 0;
};

// Every method needs the lock. The passes of a step share its counter, so what a later one takes
// counts for an earlier one too, at the moment where that is waiting.
class Meter {
 public:
  explicit Meter(std::shared_ptr<Counter> given) : counter(std::move(given)) {
    counter->take_turn();
    counter->find_cleared_gradients();
    counter->update();
    counter->is_in_forward = true;
    counter->peaks.push_back(&highest_);
    highest_ = counter->level();
  }

  ~Meter() {
    const Lock lock;
    std::erase(counter->peaks, &highest_);
  }

  Meter(const Meter&) = delete;

  // What has only been freed since the last op belongs to that op's moment.
  void before_op() {
    const int64_t peak = take_peak();
    if (peak > level_after_op_) forward_peak_ = std::max(forward_peak_, peak);
  }

  // Returns the bytes that the op needed only while it ran.
  int64_t after_op() {
    const int64_t peak = take_peak();
    forward_peak_ = std::max(forward_peak_, peak);
    return peak - (level_after_op_ = counter->level());
  }

  void add_value(int64_t workspace) {
    readings.forward.emplace_back(std::max(std::exchange(forward_peak_, 0), take_peak()),
                                  workspace);
    level_after_op_ = counter->level();
  }

  void end_forward() {
    counter->is_in_forward = false;
    take_peak();
    if (counter->is_valid) readings.end = counter->level();
  }

  // The loss begins once the values that the plan keeps are there.
  void begin_loss() { take_peak(); }

  void begin_backward() { counter->find_cleared_gradients(); }

  // Calls `replay` as backward comes to a step.
  template <class Replay>
  void begin_step(int64_t step, const Replay& replay) {
    counter->take_turn();
    end_step(step);
    replay();
    if (!counter->is_valid) return;
    const int64_t replay_peak = take_peak(), level = counter->level();
    readings.backward.push_back({step, replay_peak, level, level});
  }

  void end_step(int64_t next) {
    counter->find_new_gradients(first_node_ + next);
    int64_t& peak = readings.backward.empty() ? readings.loss : readings.backward.back()[3];
    peak = std::max(peak, take_peak());
  }

  const std::shared_ptr<Counter> counter;
  Readings readings;

 private:
  // Returns the highest count since the last call.
  int64_t take_peak() {
    counter->update();
    const int64_t peak = std::exchange(highest_, counter->level());
    readings.peak = std::max(readings.peak, peak);
    return peak;
  }

  const uint64_t first_node_ = at::sequence_number::peek();
  int64_t highest_ = 0, forward_peak_ = 0, level_after_op_ = 0;
};

}  // namespace abnkit::engine
