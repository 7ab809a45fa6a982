// What the planner in Python knows of a forward pass, and how a later pass follows its plan.
#pragma once

#include "playback.h"

namespace abnkit::engine {

using Indices = c10::SmallVector<int64_t, 4>;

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
  int64_t untracked = 0;

  bool operator==(const Trace& other) const {
    const auto fields = [](const Trace& trace) {
      return std::tie(trace.origins, trace.saved, trace.overwritten, trace.escaped, trace.outputs,
                      trace.untracked);
    };
    return fields(*this) == fields(other);
  }
};

// An earlier pass. While this one runs the same ops, it keeps the same values.
struct Guide {
  std::shared_ptr<const Trace> trace;
  std::shared_ptr<const Schedule> schedule;  // null if what it keeps does not fit any more
  double growth;  // how many times larger a value may be before keeping them stops fitting

  bool runs(size_t index, const Origin& origin) const {
    return index < trace->origins.size() && trace->origins[index].op == origin.op;
  }
};

// Writes the trace of a tape that has a budget.
class Recorder {
 public:
  Recorder(c10::Device device, bool may_borrow, Object pricer, std::vector<Guide> guides)
      : device(device),
        may_borrow(may_borrow),
        pricer_(std::move(pricer)),
        guides_(std::move(guides)) {}

  // Returns whether the guide keeps this value. `describe` gives the arguments of
  // `OpPricer.estimate` in abnkit/remat/costs.py, and is called only for an op that the guide has
  // not seen at this size.
  template <class Describe>
  bool add(Origin origin, const Describe& describe) {
    const size_t index = trace->origins.size();
    const Origin& added = trace->origins.emplace_back(std::move(origin));
    if (!guides_.empty() && !guides_[0].runs(index, added)) find_other_guide();
    const Guide* guide = guides_.empty() ? nullptr : &guides_[0];
    if (guide && guide->trace->origins[index] == added) {
      trace->estimates.push_back(guide->trace->estimates[index]);
    } else {
      const Unseen unseen;
      const py::gil_scoped_acquire gil;
      const py::object like = guide ? *guide->trace->estimates[index] : py::none();
      trace->estimates.push_back(keep(pricer_->attr("estimate")(like, *describe())));
    }
    if (!guide || !guide->schedule) return false;
    constexpr int64_t kNegligible = 1 << 15;
    fits_ &=
        added.size <= guide->growth * guide->trace->origins[index].size || added.size < kNegligible;
    return fits_ && guide->schedule->kept[index];
  }

  const c10::Device device;
  const bool may_borrow;  // false if a sharding tool may free the weights before backward
  const std::shared_ptr<Trace> trace = std::make_shared<Trace>();

 private:
  void find_other_guide() {
    std::erase_if(guides_, [&](const Guide& guide) {
      for (size_t index = 0; index < trace->origins.size(); ++index) {
        if (!guide.runs(index, trace->origins[index])) return true;
      }
      return false;
    });
  }

  Object pricer_;
  std::vector<Guide> guides_;  // it follows the first
  bool fits_ = true;
};

}  // namespace abnkit::engine
