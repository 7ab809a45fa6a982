// A value is one version of one storage. It is held in memory, or has a recipe, or both.
#pragma once

#include <ATen/Context.h>
#include <c10/util/flat_hash_map.h>

#include "barrier.h"
#include "random.h"

namespace abnkit::engine {

struct Saved;
struct Stage;
struct Tape;
struct Value;
using ValuePtr = std::shared_ptr<Value>;

// A tensor as it was when the reference was made, whatever is written to its storage later.
struct Ref {
  ValuePtr value;
  View view;
};

// The switches by which a convolution or a matrix product chooses its algorithm.
struct BackendFlags {
  bool mkldnn, cudnn, benchmark, deterministic;
  at::Float32Precision convolution, product;

  static BackendFlags current() {
    const at::Context& context = at::globalContext();
    return {context.userEnabledMkldnn(),
            context.userEnabledCuDNN(),
            context.benchmarkCuDNN(),
            context.deterministicCuDNN(),
            context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV),
            context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)};
  }

  void apply() const {
    at::Context& context = at::globalContext();
    const BackendFlags old = current();
    context.setUserEnabledMkldnn(mkldnn);
    context.setUserEnabledCuDNN(cudnn);
    context.setBenchmarkCuDNN(benchmark);
    context.setDeterministicCuDNN(deterministic);
    if (convolution != old.convolution) {
      context.setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV, convolution);
    }
    if (product != old.product) {
      context.setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL, product);
    }
  }

  bool operator==(const BackendFlags&) const = default;
};

// An op that makes a value again. Each of `inputs` goes to its place among the arguments.
struct Recipe {
  struct Input {
    size_t argument;
    int64_t item;  // its place in a list, or -1
    Ref ref;
  };

  Recipe(c10::OperatorHandle op, Stack arguments) : op(op), arguments(std::move(arguments)) {}

  c10::OperatorHandle op;
  Stack arguments;
  c10::SmallVector<Input, 2> inputs;
  size_t result = 0;
  bool in_place = false;             // it writes to its first input
  std::optional<c10::Device> fills;  // its first argument is a new tensor on this device
  std::optional<BackendFlags> flags;
  std::shared_ptr<const Draw> draw;  // of a random op
};

// The user's saved-tensor hooks. Only the innermost hooks apply, so the engine calls these itself.
struct OuterHooks {
  Object pack, unpack;
};

// A tensor that has been left with the outer hooks, which may count it or offload it.
class Handed {
 public:
  Handed(const Tensor& tensor, const OuterHooks& hooks) : unpack_(hooks.unpack) {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
    const py::gil_scoped_acquire gil;
    packed_ = keep((*hooks.pack)(tensor));
  }

  Tensor get() const {
    const py::gil_scoped_acquire gil;
    return (*unpack_)(packed_ ? *packed_ : py::none()).cast<Tensor>();
  }

 private:
  Object packed_, unpack_;
};

// The present value of each storage that the engine follows. A value's `home` keeps the address of
// a freed storage from being used again.
inline auto& present_values = *new ska::flat_hash_map<StorageImpl*, Value*>;

struct Value : std::enable_shared_from_this<Value> {
  explicit Value(View view, size_t bytes) : view(std::move(view)), bytes(bytes) {}
  ~Value();

  static inline uint64_t count = 0;
  const uint64_t serial = ++count;  // a value is younger than its recipe's inputs
  View view;                        // it covers the storage
  size_t bytes;

  // The storage that holds it in forward, until that is written to or freed.
  std::optional<c10::weak_intrusive_ptr<StorageImpl>> home;
  Barrier barrier;
  bool is_exposed = false;   // other code has a pointer to it, and may write at any time
  bool is_borrowed = false;  // a weight, buffer or input, which no op on the tape made
  bool is_cached = false;    // autocast holds it, and lets no other code have it
  VersionCheck unguarded;    // of a borrowed weight that has no barrier

  std::unique_ptr<Recipe> recipe;
  Storage held;
  std::optional<Handed> handed;
  bool is_handed_over = false;  // the outer hooks have all that it needs
  ValuePtr stand_in;            // what backward reads in its place, made from 8 bits
  bool is_approximate = false;

  std::shared_ptr<Stage> stage;                  // of a norm whose output is not final
  std::vector<std::weak_ptr<Value>> dependents;  // norms' outputs that may still read its home
  std::vector<std::weak_ptr<Saved>> readers;     // these would see a later write in stock PyTorch
  c10::SmallVector<std::weak_ptr<Value>, 2> users;  // under a budget, their recipes read it
  bool is_saved_outside = false;  // the outer hooks have been given its tensor itself
  bool has_paid = false;          // it has made a source worth holding: see `weigh_sources`
  int saves = 0;                  // how often autograd's graph refers to it

  std::weak_ptr<Tape> tape;
  int64_t step = 0;    // of the autograd node that was made last before it
  int64_t index = -1;  // in its tape's trace, under a budget
  int links = 0;       // the norms in the longest chain that its recipe has to run
  int depth = 0;       // the other ops that have followed the last of those

  Storage at_home() const { return home ? Storage(home->lock()) : Storage(); }

  bool holds_home() const {
    return held && home && held.unsafeGetStorageImpl() == home->_unsafe_get_target();
  }

  // Whether any code but the engine can still reach its storage.
  bool is_shared() const { return home && count_owners(*home) > size_t(holds_home()); }

  void move_into(const Storage& storage) {
    home.emplace(storage.getWeakStorageImpl());
    present_values[storage.unsafeGetStorageImpl()] = this;
  }

  void leave_home() {
    if (!home) return;
    barrier.lower(at_home().unsafeGetStorageImpl());
    present_values.erase(home->_unsafe_get_target());
    home.reset();
  }

  void drop() {
    held = {};
    handed.reset();
  }
};

// A recipe's inputs are freed in a loop, since a long chain of them would overflow the stack.
inline Value::~Value() {
  const Lock lock;
  leave_home();
  static auto& waiting = *new std::vector<std::unique_ptr<Recipe>>;
  static bool is_freeing = false;
  if (recipe) waiting.push_back(std::move(recipe));
  if (std::exchange(is_freeing, true)) return;
  while (!waiting.empty()) {
    const auto next = std::move(waiting.back());
    waiting.pop_back();
  }
  is_freeing = false;
}

inline ValuePtr find_value(StorageImpl* storage) {
  const auto found = present_values.find(storage);
  if (found == present_values.end()) return nullptr;
  ValuePtr value = found->second->weak_from_this().lock();
  if (!value) found->second->leave_home();  // another thread is about to destroy it
  return value;
}

inline ValuePtr find_value(const Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? find_value(storage_of(tensor)) : nullptr;
}

// A value in a storage that only the engine has, so it needs no barrier.
inline Ref private_ref(const Tensor& tensor) {
  auto value = std::make_shared<Value>(View::of(tensor), tensor.storage().nbytes());
  value->held = tensor.storage();
  return {value, value->view};
}

// Kernels take mutable pointers to what they only read, so barriers are down while a pure op runs.
class Lowered {
 public:
  void add(const ValuePtr& value) {
    if (!value || !value->barrier.is_up()) return;
    if (Storage storage = value->at_home()) {
      value->barrier.lower(storage.unsafeGetStorageImpl());
      values_.emplace_back(value, std::move(storage));
    }
  }

  void raise() {
    for (const auto& [value, storage] : values_) {
      if (value->home) value->barrier.raise(storage.unsafeGetStorageImpl());
    }
    values_.clear();
  }

  ~Lowered() {
    if (values_.empty()) return;
    const Lock lock;
    raise();
  }

 private:
  c10::SmallVector<std::pair<ValuePtr, Storage>, 4> values_;
};

// Leaves the outer hooks with every tensor that it takes to make `value`, each of them once.
inline void hand_over(Value& value, const OuterHooks& hooks) {
  if (std::exchange(value.is_handed_over, true)) return;
  if (value.held) {
    Lowered lowered;
    lowered.add(value.shared_from_this());
    value.handed.emplace(value.view.on(value.held), hooks);
    value.held = {};
  } else if (value.recipe) {
    for (const auto& input : value.recipe->inputs) hand_over(*input.ref.value, hooks);
  }
}

}  // namespace abnkit::engine
