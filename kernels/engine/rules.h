// What each op writes, and how its results can be made again. An op that is not listed cannot be.
#pragma once

#include <set>
#include <string_view>

#include "../common/activations.h"
#include "tensors.h"

namespace abnkit::engine {

enum class Kind {
  kComposite,    // it calls other ops, which come to the engine in their turn
  kTransparent,  // a composite that reads its input only through those ops
  kAlias,
  kView,
  kKnown,     // its schema says what it writes
  kForeign,   // an extension's, so barriers stay up while it runs
  kExposing,  // its arguments may be written at any later time
};

enum class Replay { kNever, kAgain, kInPlace, kBatchNorm, kAttention, kDropout, kFill };

enum class Role {
  kNone,
  kAddition,
  kActivation,
  kPrelu,
  kGroupNorm,
  kInstanceNorm,
  kBatchNorm,
  kNoise,
  kCrossEntropy
};

// How true to forward the tensors must be that an op's backward reads.
enum class Fidelity {
  kAny,
  kUnpacked,  // 8 bits could put a value on the other side of an activation's kink
  kSameBits,  // it looks for its result among its input's values
};

struct Rule {
  std::string name;
  Kind kind = Kind::kKnown;
  Replay replay = Replay::kNever;
  Role role = Role::kNone;
  Activation activation = Activation::Identity;
  c10::SmallVector<size_t, 2> writes;  // the arguments that it writes to
  bool is_cheap = false;               // it is worth running again even with no budget
  bool is_blank = false;               // its result holds nothing yet
  bool updates_statistics = false;     // in training, with no word of it in its schema
  Fidelity fidelity = Fidelity::kAny;
};

using Names = std::set<std::string_view>;

// These are as cheap as the ops that PyTorch tags as pointwise.
inline const Names kCheap{"relu",       "gelu",      "silu",        "mish",          "elu",
                          "celu",       "hardswish", "hardsigmoid", "hardtanh",      "softplus",
                          "leaky_relu", "threshold", "clone",       "_prelu_kernel", "_to_copy"};

// Each of these gives the same result every time, but for rounding.
// clang-format off
inline const Names kDeterministic{
    "convolution", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_addmm_activation",
    "native_layer_norm", "native_group_norm", "_fused_rms_norm", "_weight_norm_interface",
    "_softmax", "_safe_softmax", "_log_softmax", "log_sigmoid_forward", "glu",
    "sum", "mean", "var", "std", "var_mean", "amax", "amin", "max", "min", "linalg_vector_norm",
    "logsumexp", "binary_cross_entropy_with_logits", "binary_cross_entropy", "mse_loss",
    "smooth_l1_loss", "huber_loss",
    "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d",
    "max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "upsample_linear1d",
    "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d", "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa", "grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler",
    "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d",
    "replication_pad1d", "replication_pad2d", "replication_pad3d",
    "copy", "cat", "stack", "repeat", "roll", "flip", "tril", "triu", "where", "masked_fill", "fill",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col", "col2im", "embedding", "index",
    "index_select", "gather", "_fft_r2c", "_fft_c2r", "_fft_c2c"};

inline const Names kComparing{
    "amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm", "norm",
    "dist", "_cdist_forward", "_pdist_forward", "renorm", "scatter_reduce", "index_reduce",
    "segment_reduce", "_foreach_max", "_foreach_norm"};

inline const Names kKinked{
    "relu", "leaky_relu", "elu", "hardtanh", "hardswish", "threshold", "_prelu_kernel", "clamp",
    "clamp_min", "abs"};

inline const Names kAttentions{
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"};

inline const Names kBlank{
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"};

inline const Names kTransparent{
    "relu6", "prelu", "dropout", "feature_dropout", "alpha_dropout", "to", "type_as"};

inline const std::pair<std::string_view, Activation> kActivations[]{
    {"relu", Activation::Relu}, {"leaky_relu", Activation::LeakyRelu}, {"elu", Activation::Elu},
    {"hardtanh", Activation::Relu6}, {"silu", Activation::Silu}, {"gelu", Activation::Gelu},
    {"hardswish", Activation::Hardswish}, {"mish", Activation::Mish}};
// clang-format on

inline const Names kBatchNorms{"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"};
inline const Names kRandomFills{"bernoulli_", "normal_", "uniform_", "exponential_"};
inline const Names kNoises{"rand", "randn", "rand_like", "randn_like"};
inline const Names kUnmarkedViews{"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes",
                                  "set_"};
inline const Names kExposing{"resize_", "resize_as_", "_lazy_clone", "record_stream"};

inline Kind kind_of(const c10::OperatorHandle& op, const Rule& rule, std::string_view base) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view library = *schema.operator_name().getNamespace();
  const bool is_aten = library == "aten";
  if (is_aten && rule.name == "alias") return Kind::kAlias;
  if (is_aten && kExposing.contains(rule.name)) return Kind::kExposing;
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return is_aten && kTransparent.contains(base) ? Kind::kTransparent : Kind::kComposite;
  }
  if (library == "profiler") return Kind::kTransparent;  // FSDP names its work with these
  // A collective's schema does not say what it writes, or when.
  if (library.find("c10d") != library.npos) return Kind::kExposing;
  if (!is_aten) return library.starts_with("abnkit") ? Kind::kKnown : Kind::kForeign;
  const bool returns_alias = !schema.returns().empty() && schema.returns()[0].alias_info();
  const bool is_view = (returns_alias && rule.writes.empty()) || op.hasTag(at::Tag::inplace_view);
  return is_view || kUnmarkedViews.contains(rule.name) ? Kind::kView : Kind::kKnown;
}

inline Rule make_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  Rule rule{schema.name().substr(schema.name().find("::") + 2)};
  for (size_t argument = 0; argument < schema.arguments().size(); ++argument) {
    const auto* alias = schema.arguments()[argument].alias_info();
    if (alias && alias->isWrite()) rule.writes.push_back(argument);
  }
  std::string_view base = rule.name;
  if (base.ends_with('_')) base.remove_suffix(1);
  rule.kind = kind_of(op, rule, base);
  if (!schema.name().starts_with("aten::")) return rule;

  const bool in_place = rule.writes.size() == 1 && rule.writes[0] == 0 && base != rule.name;
  if (kKinked.contains(base)) rule.fidelity = Fidelity::kUnpacked;
  if (kComparing.contains(base)) rule.fidelity = Fidelity::kSameBits;
  rule.updates_statistics = kBatchNorms.contains(base) || base.starts_with("batch_norm_gather") ||
                            base.starts_with("batch_norm_update");
  if (!in_place && !rule.writes.empty()) return rule;

  rule.is_blank = kBlank.contains(base);
  rule.is_cheap = (op.hasTag(at::Tag::pointwise) || kCheap.contains(base)) &&
                  !op.hasTag(at::Tag::nondeterministic_seeded);
  if (rule.is_cheap || kDeterministic.contains(base)) {
    rule.replay = in_place ? Replay::kInPlace : Replay::kAgain;
  }
  if (kBatchNorms.contains(base)) rule.replay = Replay::kBatchNorm;
  if (kAttentions.contains(base)) rule.replay = Replay::kAttention;
  if (rule.name == "native_dropout") rule.replay = Replay::kDropout, rule.is_cheap = true;
  if (kRandomFills.contains(rule.name)) rule.replay = Replay::kFill;

  for (const auto& [name, activation] : kActivations) {
    if (base == name) rule.role = Role::kActivation, rule.activation = activation;
  }
  if (base == "add" && schema.overload_name() == "Tensor") rule.role = Role::kAddition;
  if (base == "prelu") rule.role = Role::kPrelu;
  if (base == "native_group_norm") rule.role = Role::kGroupNorm;
  if (base == "instance_norm") rule.role = Role::kInstanceNorm;
  if (base == "batch_norm" || base == "batch_norm_stats") rule.role = Role::kBatchNorm;
  if (kNoises.contains(base) && schema.overload_name().empty()) rule.role = Role::kNoise;
  if (base == "cross_entropy_loss") rule.role = Role::kCrossEntropy;
  return rule;
}

// Only PyTorch's own ops are remembered, since another library's may be unloaded.
inline const Rule& rule_for(const c10::OperatorHandle& op, std::optional<Rule>& spare) {
  thread_local std::unordered_map<c10::OperatorHandle, Rule> rules;
  if (const auto found = rules.find(op); found != rules.end()) return found->second;
  if (!op.schema().name().starts_with("aten::")) return spare.emplace(make_rule(op));
  return rules[op] = make_rule(op);
}

}  // namespace abnkit::engine
