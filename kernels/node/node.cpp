// The autograd node of an ordinary call, so that it crosses from Python once and backward not at
// all. It runs any native backend's `forward` and `backward`. Whatever is out of the ordinary it
// leaves to abnkit/functional/autograd.py, which also words the errors.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstring>

#include "ordinary.h"

namespace abnkit {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeDType = std::optional<at::ScalarType>;

// The signatures of abnkit/ops/schemas.py.
using ForwardOp = std::tuple<Tensor, Tensor, Tensor>(
    const Tensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
    const Tensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
    bool, std::optional<double>, double, int64_t, double, std::optional<double>,
    std::optional<int64_t>, int64_t);
using BackwardOp = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>(
    const Tensor&, const Tensor&, const MaybeTensor&, const Tensor&, const MaybeTensor&,
    const MaybeTensor&, int64_t, double, const MaybeTensor&, bool, std::array<bool, 2>, MaybeDType,
    MaybeDType);

struct Kernels {
  c10::TypedOperatorHandle<ForwardOp> forward;
  c10::TypedOperatorHandle<BackwardOp> backward;
};

// Never moved, since other threads may be reading.
std::array<std::optional<Kernels>, 64> backends;
std::atomic<int64_t> attached{0};

c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

int64_t attach(const std::string& library) {
  const int64_t number = attached++;
  backends.at(number) = Kernels{find_op(library + "::forward").typed<ForwardOp>(),
                                find_op(library + "::backward").typed<BackwardOp>()};
  return number;
}

// With no look at the arguments, which may be batched.
c10::Stack call_python(const char* name, c10::Stack stack) {
  find_op(name).callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return stack;
}

struct Call {
  int64_t backend;
  Statistics running;
  bool training;
  std::optional<double> momentum;
  double eps;
  int64_t activation;
  double param;
  std::optional<double> keep_limit;
  std::optional<int64_t> capacity;
  bool overwrite;
  int64_t bits;
  bool saves_residual;
  Tensor table, kept, slots;  // the op's results
  AutogradContext* context;
};

MaybeTensor only_if(bool is_needed, const Tensor& tensor) {
  return is_needed ? MaybeTensor(tensor) : std::nullopt;
}

int64_t version_of(const MaybeTensor& tensor) {
  return tensor && !tensor->is_inference() ? tensor->_version() : 0;
}

// The small things that backward needs. Saved-tensor hooks would cost more than they could save.
struct State {
  int64_t backend, activation;
  double param;
  bool training, adds;
  Tensor table;
  MaybeTensor weight, bias, kept, slots;
  int64_t versions;  // of weight and bias, which only rise

  // Compiled autograd follows only the tensors and numbers at the top, and is keyed by the rest.
  void store(AutogradContext* ctx) const {
    auto& data = ctx->saved_data;
    data.reserve(8);
    data["settings"] = c10::ivalue::Tuple::create(backend, activation, param, training, adds);
    data["table"] = table;
    data["versions"] = versions;
    if (weight) data["weight"] = *weight;
    if (bias) data["bias"] = *bias;
    if (kept) data["kept"] = *kept;
    if (slots) data["slots"] = *slots;
  }

  static State load(const AutogradContext* ctx) {
    const auto& data = ctx->saved_data;
    const auto& settings = data.at("settings").toTupleRef().elements();
    const auto maybe = [&](const char* name) {
      const auto found = data.find(name);
      return found == data.end() ? std::nullopt : MaybeTensor(found->second.toTensor());
    };
    return {settings[0].toInt(),
            settings[1].toInt(),
            settings[2].toDouble(),
            settings[3].toBool(),
            settings[4].toBool(),
            *maybe("table"),
            maybe("weight"),
            maybe("bias"),
            maybe("kept"),
            maybe("slots"),
            data.at("versions").toInt()};
  }
};

struct ActivatedBatchNorm : torch::autograd::Function<ActivatedBatchNorm> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const MaybeTensor& residual,
                        const MaybeTensor& weight, const MaybeTensor& bias, Call* call) {
    call->context = ctx;
    const bool inverts = call->keep_limit.has_value();
    const Statistics& running = call->running;
    Tensor out;
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      out = call->overwrite ? x : x.new_empty_strided(x.sizes(), x.strides());
      std::tie(call->table, call->kept, call->slots) = backends[call->backend]->forward.call(
          x, residual, weight, bias, std::nullopt, out, running.mean, running.var, running.batches,
          running.skipped, call->training, call->momentum, call->eps, call->activation, call->param,
          call->keep_limit, call->capacity, call->bits);
    }
    if (call->overwrite) ctx->mark_dirty({x});
    ctx->save_for_backward({inverts ? out : x, call->saves_residual ? residual.value() : Tensor()});
    State{call->backend,
          call->activation,
          call->param,
          call->training,
          residual.has_value(),
          call->table,
          weight,
          bias,
          only_if(inverts || call->bits, call->kept),
          only_if(inverts, call->slots),
          version_of(weight) + version_of(bias)}
        .store(ctx);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = saved_unmodified(ctx);
    const State state = State::load(ctx);
    if (version_of(state.weight) + version_of(state.bias) != state.versions) raise_modified();
    if (!torch::autograd::get_current_graph_task_keep_graph()) ctx->saved_data.clear();

    const Tensor &grad = grads[0], &source = saved[0];
    const MaybeTensor residual = only_if(saved[1].defined(), saved[1]);
    std::array<bool, 4> wanted{true, state.adds, state.weight.has_value(), state.bias.has_value()};
    size_t edge = 0;
    for (bool& is_wanted : wanted) is_wanted = is_wanted && ctx->needs_input_grad(edge++);

    if (at::GradMode::is_enabled() || !is_plain(grad) || !is_dense(source)) {
      const c10::Stack results = call_python("abnkit_node::backward_in_python",
                                             {grad, source, residual, state.weight, state.bias,
                                              state.table, state.kept, state.slots, wanted});
      variable_list gradients(5);
      for (size_t i = 0; i < 4; ++i)
        gradients[i] = results[i].toOptional<Tensor>().value_or(Tensor());
      return gradients;
    }
    const auto dtype_if = [](bool is_wanted, const MaybeTensor& tensor) {
      return is_wanted ? MaybeDType(tensor->scalar_type()) : std::nullopt;
    };
    // With no activation, the residual's gradient is the output's.
    const bool passes_on = wanted[1] && !residual && state.activation == 0;
    const at::AutoDispatchBelowADInplaceOrView below;
    auto [grad_x, grad_residual, grad_weight, grad_bias] = backends[state.backend]->backward.call(
        grad, source, residual, state.table, state.kept, state.slots, state.activation, state.param,
        std::nullopt, state.training, {wanted[0], wanted[1] && !passes_on},
        dtype_if(wanted[2], state.weight), dtype_if(wanted[3], state.bias));
    if (passes_on) grad_residual = grad;
    return {grad_x.value_or(Tensor()), grad_residual.value_or(Tensor()),
            grad_weight.value_or(Tensor()), grad_bias.value_or(Tensor()), Tensor()};
  }

  static variable_list saved_unmodified(AutogradContext* ctx) {
    try {
      return ctx->get_saved_variables();
    } catch (const std::exception& error) {
      if (std::strstr(error.what(), "modified by an inplace operation")) raise_modified();
      throw;
    }
  }

  static void raise_modified() { call_python("abnkit_node::raise_modified", {}); }
};

// Returns the output and the slots, or nothing if the call is not an ordinary one.
std::tuple<MaybeTensor, MaybeTensor> layer(
    int64_t backend, const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
    const MaybeTensor& bias, const MaybeTensor& mean, const MaybeTensor& var,
    const MaybeTensor& batches, const MaybeTensor& skipped, bool training,
    std::optional<double> momentum, double eps, int64_t activation, double param,
    std::optional<double> keep_limit, std::optional<int64_t> capacity, bool overwrite, int64_t bits,
    bool saves_residual) {
  TORCH_CHECK(backends.at(backend), "abnkit: no such backend is attached");
  const Statistics running{mean, var, batches, skipped};
  if (!is_ordinary(x, residual, weight, bias, running, training, momentum.has_value())) return {};
  Call call{backend, running,    training, momentum,  eps,  activation,
            param,   keep_limit, capacity, overwrite, bits, saves_residual};
  const Tensor out = ActivatedBatchNorm::apply(x, residual, weight, bias, &call);
  // Compiled autograd refuses a node that still lists what it overwrote.
  if (overwrite && at::GradMode::is_enabled() && out.grad_fn()) call.context->mark_dirty({});
  return {out, only_if(keep_limit.has_value(), call.slots)};
}

}  // namespace abnkit

TORCH_LIBRARY(abnkit_node, library) {
  library.def("attach(str library) -> int", TORCH_FN(abnkit::attach));
  library.def(
      "layer(int backend, Tensor(a!) x, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor(b!)? mean, Tensor(c!)? var, Tensor(d!)? batches, Tensor(e!)? skipped, bool training, "
      "float? momentum, float eps, int activation, float param, float? keep_limit, int? capacity, "
      "bool overwrite, int bits, bool saves_residual) -> (Tensor?, Tensor?)",
      TORCH_FN(abnkit::layer));
  // abnkit/functional/native.py implements these.
  library.def(
      "backward_in_python(Tensor grad, Tensor source, Tensor? residual, Tensor? weight, "
      "Tensor? bias, Tensor table, Tensor? kept, Tensor? slots, bool[4] wanted) "
      "-> (Tensor?, Tensor?, Tensor?, Tensor?)");
  library.def("raise_modified() -> ()");
}
