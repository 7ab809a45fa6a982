// One call of a norm, `activation(norm(x) + residual)`, and the kernels that compute it.
#pragma once

#include "../common/activations.h"
#include "tape.h"

namespace abnkit::engine {

// The ops of abnkit/ops/schemas.py and groups.py on one device.
struct Kernels {
  Kernels(const std::string& library, bool grouped, bool saves_sides)
      : grouped(grouped),
        saves_sides(saves_sides),
        statistics(find_op(library + (grouped ? "::group_forward" : "::statistics"))),
        write(find_op(library + (grouped ? "::group_write" : "::write"))),
        rebuild(find_op(library + (grouped ? "::group_rebuild" : "::rebuild"))),
        pack(find_op(library + (grouped ? "::group_pack" : "::pack"))),
        backward(find_op(library + (grouped ? "::group_backward" : "::backward"))),
        moments(find_op(library + "::moments")),
        unpack(find_op(library + "::unpack")) {}

  bool grouped, saves_sides;
  c10::OperatorHandle statistics, write, rebuild, pack, backward, moments, unpack;
};

// Python chooses a device's backend, and may check it on another thread. So call this unlocked.
inline std::shared_ptr<Kernels> kernels_on(Tape& tape, c10::Device device, bool grouped) {
  for (const auto& [known, kernels] : tape.kernels) {
    if (known == device && kernels->grouped == grouped) return kernels;
  }
  const Unseen unseen;
  const py::gil_scoped_acquire gil;
  auto kernels = kernels_for(device, grouped).cast<std::shared_ptr<Kernels>>();
  // The check at a backend's first use is no part of the step.
  if (tape.recorder) Lock(), tape.playback->meter->counter->forget_peak();
  return tape.kernels.emplace_back(device, std::move(kernels)).second;
}

// What the engine remembers of one norm module from step to step. Replicas share it.
struct Site {
  Object callbacks;  // a `Callbacks` of abnkit/functional/taped.py
  bool inverts = false;

  // An output may wait only once a step has shown that nothing reads it by pointer. The first of
  // these is for the norm's own output, and the second for its sum with a residual.
  enum class Waits { kUnknown, kYes, kNever };
  Waits waits[2] = {Waits::kUnknown, Waits::kUnknown};

  // What became of its latest call, for `summary`.
  struct Outcome {
    int64_t activation;
    bool is_prelu, adds, inverts;
    std::string reader;
  };
  std::optional<Outcome> outcome;
};

struct Norm {
  std::shared_ptr<Site> site;
  std::shared_ptr<Kernels> kernels;
  Tensor table;   // of a group norm, its `statistics`
  Tensor affine;  // only a group norm has it, or a BatchNorm that has taken in a PReLU
  bool training = true;
  double eps = 0;
  Activation activation = Activation::Identity;
  double param = 1;
  bool adds = false;
  Object exchange;  // joins the sums of all ranks in backward

  // Of the weight, the bias and a PReLU's slope. Backward reads their values from the tables.
  std::array<std::optional<at::ScalarType>, 3> dtypes;
  int64_t slopes = 0;

  bool is_activated() const { return activation != Activation::Identity; }
  int64_t table_bytes() const { return table.nbytes() + (affine.defined() ? affine.nbytes() : 0); }

  // The arguments that `rebuild`, `pack` and `write` begin with.
  Stack operands(IValue x, IValue residual) const {
    Stack stack{std::move(x), std::move(residual), table};
    if (affine.defined()) stack.emplace_back(affine);
    stack.emplace_back(int64_t(activation));
    stack.emplace_back(param);
    return stack;
  }

  std::unique_ptr<Recipe> recipe(const c10::OperatorHandle& op, const Ref& x,
                                 const std::optional<Ref>& residual) const {
    auto recipe = std::make_unique<Recipe>(op, operands({}, {}));
    recipe->inputs.push_back({0, -1, x});
    if (residual) recipe->inputs.push_back({1, -1, *residual});
    return recipe;
  }
};

}  // namespace abnkit::engine
