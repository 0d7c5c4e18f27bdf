// Hints, which carry Grappler's choice of layout past our element-wise ops.
//
//   y = Gelu(x)     is, while Grappler runs,     Select(x < x, y, y)
//
// The layout optimizer takes an op along only if a chain of ops that it knows leads back to a
// convolution. One of our ops would end that chain. The hint is y whatever Grappler does with it,
// and it links y to each operand by ops that Grappler knows.
#pragma once

#include "cc/graph/mixed_precision.h"
#include "cc/graph/rewrite.h"

namespace tf_gelu::graph {

// Marks a node whose outputs are equal to its last inputs.
inline constexpr char kHintAttribute[] = "_tf_gelu_layout_hint";

inline bool WorksInAnyLayout(const Node* node) {
  const std::optional<Op> op = Find<Op>(kSignatures, node->type_string());
  return op && !kSignatures[int(*op)].bias;
}

// The nodes that follow a convolution, a pooling or a batch normalization, and may share its
// layout.
struct AfterConvolutions {
  explicit AfterConvolutions(const Graph& graph) {
    Nodes convolutions;
    for (Node* node : graph.op_nodes()) {
      if (node->attrs().Find("data_format") && !Is(node, {"BiasAdd", "BiasAddGrad"})) {
        convolutions.push_back(node);
      }
    }
    const auto collect = [&](Node* node) { nodes.insert(node); };
    const auto keeps_layout = [](const Edge& edge) {
      return !edge.IsControlEdge() &&
             !Is(edge.dst(), {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Reshape"});
    };
    tensorflow::DFSFrom(graph, convolutions, collect, nullptr, {}, keeps_layout);
  }

  absl::flat_hash_set<const Node*> nodes;
};

struct AddLayoutHint {
  Node* op;

  static bool Considers(const Node* node) { return WorksInAnyLayout(node); }

  static absl::StatusOr<AddLayoutHint> Match(Facts& facts, Node* op) {
    const tensorflow::Device* device = LocalDevice(*op, facts.options);
    if (!device || !ChangesLayout(*device, facts.options)) {
      return Refuse("Grappler changes no layout on its device");
    }
    if (MixesPrecision(facts.options)) return Refuse("mixed precision could round the hint");
    if (!facts.Get<AfterConvolutions>().nodes.contains(op))
      return Refuse("it follows no convolution");
    return AddLayoutHint{op};
  }

  void Apply(Graph* graph, Facts&) const {
    const std::string name = op->name();
    // The counter starts again after Grappler, so this prefix differs from that of NameAfter.
    const auto new_name = [&] { return graph->NewName(name + "/layout"); };
    const auto add = [&](const char* type, const std::vector<Output>& inputs, bool is_hint = true) {
      NodeBuilder builder(new_name(), type);
      if (is_hint) builder.Attr(kHintAttribute, true);
      return Output{AddNode(graph, builder, inputs, op)};
    };
    const std::vector<const Edge*> uses(op->out_edges().begin(), op->out_edges().end());
    std::vector<NodeBuilder::NodeOut> results;
    for (int i = 0; i < op->num_outputs(); ++i) {
      Output y = {op, i};
      for (Output x : Inputs(op)) y = add("Select", {add("Less", {x, x}, false), y, y});
      // Grappler transposes Select only for images, and Maximum for volumes too.
      results.emplace_back(add("Maximum", {y, y}).node);
    }
    // The last hint takes over the name, so that a Session which feeds the results needs no
    // operands.
    op->set_name(new_name());
    NodeBuilder builder(name, "IdentityN");
    Node* last = AddNode(graph, builder.Input(results).Attr(kHintAttribute, true), {}, op);
    for (const Edge* use : uses) {
      if (!use->IsControlEdge()) MoveUse(graph, use, {last, use->src_output()});
    }
  }
};

struct RemoveLayoutHint {
  Node* hint;

  static bool Considers(const Node* node) {
    return Is(node, {"Select", "Maximum", "IdentityN"}) && node->attrs().Find(kHintAttribute);
  }

  static absl::StatusOr<RemoveLayoutHint> Match(Facts&, Node* hint) {
    return RemoveLayoutHint{hint};
  }

  void Apply(Graph* graph, Facts&) const {
    // These may have served the hint alone. Grappler adds transposes, and moves casts past them.
    Nodes helpers = {hint};
    for (size_t next = 0; next < helpers.size(); ++next) {
      for (Output input : Inputs(helpers[next])) {
        if (Is(input.node, {"Less", "Transpose", "Cast", "Const"}) &&
            !absl::c_linear_search(helpers, input.node)) {
          helpers.push_back(input.node);
        }
      }
    }
    const std::vector<Output> inputs = Inputs(hint);
    Bypass(graph, hint, {inputs.end() - hint->num_outputs(), inputs.end()});
    RemoveUnused(graph, {helpers.begin() + 1, helpers.end()});
  }
};

}  // namespace tf_gelu::graph
