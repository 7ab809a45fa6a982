// What the planner in Python knows of a forward pass, and how a later pass follows its plan.
#pragma once

#include "playback.h"

namespace abnkit::engine {

using Indices = c10::SmallVector<int64_t, 4>;

constexpr size_t kSmall = 1 << 15;  // bytes that are not worth saving

// This mirrors `Origin` of abnkit/remat/graph.py, which explains the fields.
struct Origin {
  std::string op;
  int64_t step = 0, size = 0;
  std::optional<Indices> sources;
  int64_t overwrites = -1;
  Indices reads, gradients;
  int64_t copied = 0;

  bool operator==(const Origin&) const = default;
};

// This mirrors `Graph`.
struct Trace {
  std::vector<Origin> origins;
  std::vector<Object> estimates;
  std::vector<std::pair<int64_t, int64_t>> saved;
  std::vector<int64_t> overwritten, escaped, outputs;
  std::vector<int64_t> fixed;  // these have given up their recipes: see `weigh_sources`
  int64_t untracked = 0;
  std::vector<std::pair<int64_t, int64_t>> lifetimes;

  bool operator==(const Trace& other) const {
    const auto fields = [](const Trace& trace) {
      return std::tie(trace.origins, trace.saved, trace.overwritten, trace.escaped, trace.outputs,
                      trace.fixed, trace.untracked);
    };
    return fields(*this) == fields(other);
  }
};

// An earlier pass. While this one runs the same ops, it keeps the same values.
struct Guide {
  enum Fit { kOtherOps, kTooLarge, kFits, kSame };

  std::shared_ptr<const Trace> trace;
  std::shared_ptr<const Schedule> schedule;  // null if what it keeps does not fit any more
  double growth;    // how many times larger a value may be before keeping them stops fitting
  bool is_settled;  // its steps have been measured
  Fit fit = kSame;
  size_t compared = 0;

  void compare(const std::vector<Origin>& origins) {
    for (; fit != kOtherOps && compared < origins.size(); ++compared) {
      fit = std::min(fit, fit_of(origins[compared]));
    }
  }

 private:
  Fit fit_of(const Origin& origin) const {
    if (compared >= trace->origins.size()) return kOtherOps;
    const Origin& known = trace->origins[compared];
    if (origin == known) return kSame;
    if (origin.op != known.op) return kOtherOps;
    return origin.size <= growth * known.size || origin.size < int64_t(kSmall) ? kFits : kTooLarge;
  }
};

// Writes the trace of a tape that has a budget.
struct Recorder {
  c10::Device device;
  bool may_borrow;  // false if a sharding tool may free the weights before backward
  bool may_draw;    // false during a graph capture, where a generator's state cannot be read
  Object estimate;
  Object cross_entropy;       // see abnkit/remat/cross_entropy.py
  std::vector<Guide> guides;  // it follows the first
  bool is_placed = false;     // `device` is a guess until a tensor needs a gradient
  int64_t ops = 0, opaque_ops = 0;
  std::shared_ptr<Trace> trace = std::make_shared<Trace>();

  bool is_settled() const {
    return !guides.empty() && guides[0].is_settled && guides[0].fit == Guide::kSame;
  }

  // The schedule that says which values to keep, if any does.
  const Schedule* schedule() const {
    return !guides.empty() && guides[0].fit >= Guide::kFits ? guides[0].schedule.get() : nullptr;
  }

  // `describe` gives the arguments of `OpPricer.estimate` in abnkit/remat/costs.py. It is called
  // only for an op that the guide has not seen at this size.
  template <class Describe>
  void add(Origin origin, const Describe& describe) {
    const size_t index = trace->origins.size();
    trace->origins.push_back(std::move(origin));
    const Trace* known = best_guide();
    if (known && known->origins[index] == trace->origins[index]) {
      trace->estimates.push_back(known->estimates[index]);
      return;
    }
    const Unseen unseen;
    const py::gil_scoped_acquire gil;
    const py::object like = known ? *known->estimates[index] : py::none();
    trace->estimates.push_back(keep((*estimate)(like, *describe())));
  }

 private:
  const Trace* best_guide() {
    if (guides.empty()) return nullptr;
    guides[0].compare(trace->origins);
    if (guides[0].fit != Guide::kSame) {
      for (Guide& guide : guides) guide.compare(trace->origins);
      const auto best = std::ranges::max_element(guides, {}, &Guide::fit);
      std::rotate(guides.begin(), best, best + 1);
    }
    return guides[0].fit == Guide::kOtherOps ? nullptr : guides[0].trace.get();
  }
};

}  // namespace abnkit::engine
