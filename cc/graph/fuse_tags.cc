// The graph pass: swaps each tag, and the stock ops that feed it, for one of our ops.
// docs/design.md describes the tag. Tags come from files, so nothing about one is taken on trust.
#include <vector>

#include "cc/ops/attributes.h"
#include "cc/ops/devices.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/node_builder.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/util/xla_config_registry.h"

namespace tf_gelu {
namespace {

using tensorflow::Edge;
using tensorflow::Graph;
using tensorflow::GraphOptimizationPassOptions;
using tensorflow::Node;

struct Tag {
  const Signature* op;
  std::string form;
  bool for_xla = false;

  int results() const { return op->outputs + op->bias_gradient; }
};

std::optional<Tag> ReadTag(const Node& node) {
  Tag tag;
  std::string name;
  if (node.type_string() != "IdentityN" || !TryGetNodeAttr(node.attrs(), "_tf_gelu_op", &name) ||
      !TryGetNodeAttr(node.attrs(), "_tf_gelu_form", &tag.form)) {
    return std::nullopt;
  }
  const std::optional<Op> op = Find<Op>(kSignatures, name);
  if (!op || !Find<Form>(kFormNames, tag.form)) return std::nullopt;
  tag.op = &kSignatures[int(*op)];
  if (node.num_inputs() != tag.results() + tag.op->inputs + tag.op->bias) return std::nullopt;
  for (tensorflow::DataType type : node.input_types()) {
    if (type != node.input_type(0) || !Find<Type>(kDataTypes, type)) return std::nullopt;
  }
  TryGetNodeAttr(node.attrs(), "_tf_gelu_for_xla", &tag.for_xla);
  return tag;
}

bool HasKernels(const tensorflow::Device& device) {
  if (device.device_type() != tensorflow::DEVICE_GPU) {
    return device.device_type() == tensorflow::DEVICE_CPU;
  }
#ifdef TF_GELU_CUDA
  const std::string why(Gpu::Usable(device).message());
#else
  const std::string why = "This build has no CUDA kernels. Reinstall it with TF_GELU_CUDA=1.";
#endif
  if (!why.empty()) LOG_FIRST_N(WARNING, 1) << "tf_gelu runs stock ops on the GPU. " << why;
  return why.empty();
}

// Whether XLA will compile what it can on this device. One of our ops would split its clusters.
bool AutoClusters(const tensorflow::Device& device, const GraphOptimizationPassOptions& options) {
  if (!options.session_options) return false;
  const auto& optimizer = options.session_options->config.graph_options().optimizer_options();
  const auto level =
      tensorflow::xla_config_registry::GetGlobalJitLevel(optimizer.global_jit_level());
  if (std::max(level.general, level.single_gpu) <= tensorflow::OptimizerOptions::DEFAULT)
    return false;
  const char* flags = std::getenv("TF_XLA_FLAGS");
  return device.device_type() != tensorflow::DEVICE_CPU || optimizer.cpu_global_jit() ||
         (flags && absl::StrContains(flags, "--tf_xla_cpu_global_jit"));
}

// Removes `tag` and whatever only it needed. Grappler would, but it may be off.
void RemoveWithDeadInputs(Graph* graph, Node* tag) {
  for (std::vector<Node*> dead = {tag}; !dead.empty();) {
    Node* node = dead.back();
    dead.pop_back();
    std::vector<Node*> inputs;
    for (Node* input : node->in_nodes()) {
      if (!absl::c_linear_search(inputs, input)) inputs.push_back(input);
    }
    graph->RemoveNode(node);
    for (Node* input : inputs) {
      const bool unused =
          absl::c_all_of(input->out_edges(), [](auto e) { return e->dst()->IsSink(); });
      const bool removable =
          input->IsConstant() || (input->num_inputs() > 0 && !input->IsControlFlow());
      if (unused && removable && !input->op_def().is_stateful()) dead.push_back(input);
    }
  }
}

absl::Status Fuse(Graph* graph, Node* node, const Tag& tag) {
  std::vector<const Edge*> inputs;
  TF_RETURN_IF_ERROR(node->input_edges(&inputs));
  // The same name, so that a Session can still fetch the results.
  tensorflow::NodeBuilder builder(node->name(), tag.op->name);
  for (size_t i = tag.results(); i < inputs.size(); ++i) {
    builder.Input(inputs[i]->src(), inputs[i]->src_output());
  }
  for (const Edge* edge : node->in_edges()) {
    if (edge->IsControlEdge()) builder.ControlInput(edge->src());
  }
  Node* fused;
  TF_RETURN_IF_ERROR(builder.Attr("approximate", tag.form)
                         .Device(node->requested_device())
                         .AssignedDevice(node->assigned_device_name())
                         .Finalize(graph, &fused));

  for (const Edge* edge : std::vector(node->out_edges().begin(), node->out_edges().end())) {
    const int slot = edge->src_output();
    if (edge->IsControlEdge()) {
      graph->AddControlEdge(fused, edge->dst());
    } else if (slot < tag.results()) {
      TF_RETURN_IF_ERROR(graph->UpdateEdge(fused, slot, edge->dst(), edge->dst_input()));
    } else {
      TF_RETURN_IF_ERROR(graph->UpdateEdge(inputs[slot]->src(), inputs[slot]->src_output(),
                                           edge->dst(), edge->dst_input()));
    }
  }
  RemoveWithDeadInputs(graph, node);
  return absl::OkStatus();
}

class FuseTags : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const GraphOptimizationPassOptions& options) override {
    if (!options.graph || !options.device_set) return absl::OkStatus();
    Graph* graph = options.graph->get();
    bool changed = false;
    // By id, because fusing removes nodes.
    for (int id = 0, end = graph->num_node_ids(); id < end; ++id) {
      Node* node = graph->FindNodeId(id);
      const std::optional<Tag> tag = node ? ReadTag(*node) : std::nullopt;
      if (!tag) continue;
      const auto* device = options.device_set->FindDeviceByName(node->assigned_device_name());
      if (!device || !HasKernels(*device)) continue;
      if (tag->for_xla && AutoClusters(*device, options)) continue;
      TF_RETURN_IF_ERROR(Fuse(graph, node, *tag));
      changed = true;
    }
    if (changed) tensorflow::FixupSourceAndSinkEdges(graph);
    return absl::OkStatus();
  }
};

}  // namespace
}  // namespace tf_gelu

namespace tensorflow {
// Before Grappler, and again after it: in tf.data and Sessions it is Grappler that inlines calls.
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_PLACEMENT, 0, tf_gelu::FuseTags);
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0, tf_gelu::FuseTags);
}  // namespace tensorflow
