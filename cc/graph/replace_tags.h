// The rewrite that puts one of our ops in the place of a tag and of the stock ops that feed it.
#pragma once

#include <optional>

#include "cc/graph/match.h"
#include "cc/graph/placement.h"
#include "cc/graph/tag.h"

namespace tf_gelu::graph {

// Whether a formula could contain this node. A tag whose stock ops have state or other inputs does
// more than our op would, and a change of layout means that another tool has rewritten the graph.
inline bool CouldBeInFormula(const Node& node) {
  return (node.num_inputs() > 0 || node.IsConstant()) && !node.op_def().is_stateful() &&
         !node.IsControlFlow() && !Is(&node, {"Transpose"}) && ChannelsLast(&node);
}

// The nodes that compute a tag's results from its operands, if they are a formula of these alone.
inline std::optional<Nodes> StockOps(const Tag& tag) {
  constexpr size_t kMostNodes = 1000;  // far above any formula; keeps the pass linear in the graph
  Nodes nodes;
  absl::flat_hash_set<Node*> seen;
  for (std::vector<Output> pending = tag.results; !pending.empty();) {
    const Output tensor = pending.back();
    pending.pop_back();
    if (absl::c_linear_search(tag.operands, tensor) || !seen.insert(tensor.node).second) continue;
    if (!CouldBeInFormula(*tensor.node) || nodes.size() == kMostNodes) return std::nullopt;
    nodes.push_back(tensor.node);
    for (Output input : Inputs(tensor.node)) pending.push_back(input);
  }
  return nodes;
}

// The op takes the tag's name, so that a Session can still fetch and feed the results.
inline absl::Status ReplaceTag(Graph* graph, const Tag& tag, Nodes stock_ops) {
  const absl::StatusOr<Node*> op = AddOp(graph, tag.op, tag.form, tag.operands, tag.node);
  if (!op.ok()) return op.status();
  stock_ops.push_back(tag.node);
  CopyControlInputs(graph, stock_ops, *op);
  const int results = tag.results.size();
  for (int i = 0; i < tag.node->num_outputs(); ++i) {
    MoveUses(graph, {tag.node, i}, i < results ? Output{*op, i} : tag.operands[i - results]);
  }
  RemoveInFavorOf(graph, tag.node, *op);
  return absl::OkStatus();
}

// Unless `fetches_known`, any node may yet be fetched, and TensorFlow prunes the graph afterwards.
inline absl::Status ReplaceTags(Graph* graph, const PassOptions& options, bool fetches_known) {
  return ForEachNode(graph, [&](Node* node) {
    const std::optional<Tag> tag = ReadTag(node);
    const tensorflow::Device* device = tag ? LocalDevice(*node, options) : nullptr;
    if (!device || AutoClusters(*device, options) || !HasKernels(*device)) {
      return absl::OkStatus();
    }
    const std::optional<Nodes> stock_ops = StockOps(*tag);
    if (!stock_ops) return absl::OkStatus();
    const absl::Status status = ReplaceTag(graph, *tag, *stock_ops);
    if (fetches_known) RemoveUnused(graph, *stock_ops);
    return status;
  });
}

}  // namespace tf_gelu::graph
