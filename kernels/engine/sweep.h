// Frees what forward no longer needs.
#pragma once

#include "writes.h"

namespace abnkit::engine {

// Moves the tape's frontier on, past the values that are neither in use nor saved.
inline std::vector<ValuePtr> advance_frontier(Tape& tape) {
  std::vector<ValuePtr> frontier;
  ska::flat_hash_set<Value*> seen;
  for (auto waiting = std::exchange(tape.frontier, {}); !waiting.empty();) {
    const ValuePtr value = waiting.back().lock();
    waiting.pop_back();
    if (!value || !seen.insert(value.get()).second) continue;
    if (!value->home && !value->saves) {
      waiting.insert(waiting.end(), value->users.begin(), value->users.end());
    } else if (value->recipe) {
      frontier.push_back(value);
    }
  }
  return frontier;
}

// Stock PyTorch frees a value that autograd has not saved. If it cannot be made again, the recipes
// that read it keep it alive. That is worth it once they stand for more saved bytes than it has.
// If all that they lead to is smaller, the tape holds that instead, and gives up its recipes.
inline void weigh_sources(Tape& tape) {
  size_t cost = 0, whole = 0, saved = 0;
  for (const auto& found : tape.sources) {
    if (const ValuePtr source = found.lock()) cost += source->bytes;
  }
  const std::vector<ValuePtr> frontier = advance_frontier(tape);
  bool is_approximate = false;  // only backward may make a value from 8 bits
  for (const ValuePtr& value : frontier) {
    whole += value->bytes;
    if (value->saves && !value->has_paid) saved += value->bytes;
    is_approximate |= value->is_approximate;
  }
  if (saved > cost || is_approximate) {
    for (const ValuePtr& value : frontier) value->has_paid |= value->saves > 0;
  } else if (whole > cost) {
    tape.frontier.assign(frontier.begin(), frontier.end());
    return;
  } else {
    for (const ValuePtr& value : frontier) {
      make(value.get());
      value->held = memory_of(*value);
      value->recipe = nullptr;
      tape.recorder->trace->fixed.push_back(value->index);
    }
  }
  tape.sources.clear();
}

// A loop may run inside one `recompute` and collect outputs, which must not keep their inputs
// alive.
inline void drop_spent_recipes(Tape& tape) {
  for (const ValuePtr& value : tape.shared) {
    if (value->stage || value->saves || !value->is_shared()) continue;
    if (value->recipe) value->held = value->at_home();
    value->recipe = nullptr;
    value->stand_in = nullptr;
    value->links = 0;
  }
}

// Frees what no other code holds any more. Every op begins with this, before it allocates.
inline void sweep(Tape& tape) {
  join_nodes(tape);
  if (!tape.recorder && std::exchange(tape.playback->has_run, false)) drop_spent_recipes(tape);
  // A later value may be the last to need an earlier one.
  for (size_t next = tape.shared.size(); next-- > 0;) {
    if (tape.shared[next]->is_shared()) continue;
    const ValuePtr value = std::move(tape.shared[next]);
    tape.shared.erase(tape.shared.begin() + next);
    value->stage = nullptr;
    value->leave_home();
    if (tape.has_traced(*value)) {
      tape.recorder->trace->lifetimes.emplace_back(value->index, tape.playback->values.size() - 1);
    }
    if (!value->recipe && !value->saves && !value->is_cached && value.use_count() > 1) {
      tape.note_source(value);
    }
  }
  if (!tape.sources.empty()) weigh_sources(tape);
}

}  // namespace abnkit::engine
