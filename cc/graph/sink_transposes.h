// The rewrite that lets our element-wise ops work in either layout.
//
// On a GPU, Grappler moves convolutions to channels-first, and transposes back and forth around any
// op that it does not know. Here op(transpose(x)) becomes transpose(op(x)), and the pair cancels.
#pragma once

#include "cc/graph/analysis.h"
#include "cc/graph/match.h"

namespace tf_gelu::graph {

using Permutation = std::optional<std::vector<int64_t>>;

inline Permutation PermutationOf(const Node* node, const Node* beside) {
  return Is(node, {"Transpose"}) && SameDevice(node, beside) ? Integers(Input(node, 1))
                                                             : std::nullopt;
}

inline bool AreInverse(const Permutation& first, const Permutation& second) {
  if (!first || !second || first->size() != second->size()) return false;
  for (size_t axis = 0; axis < first->size(); ++axis) {
    const size_t source = (*second)[axis];
    if (source >= first->size() || size_t((*first)[source]) != axis) return false;
  }
  return true;
}

inline absl::Status SinkTranspose(Graph* graph, Node* node) {
  const Permutation permutation = PermutationOf(Input(node, 0).node, node);
  Nodes originals = {node};
  std::vector<Output> operands;
  for (Output input : Inputs(node)) {
    if (!permutation || PermutationOf(input.node, node) != permutation) return absl::OkStatus();
    originals.insert(originals.end(), {input.node, Input(input.node, 1).node});
    operands.push_back(Input(input.node, 0));
  }
  const auto op =
      AddOp(graph, node->type_string(), FormOf(node), operands, node, graph->NewName(node->name()));
  if (!op.ok()) return op.status();
  CopyControlInputs(graph, originals, *op);

  const auto transposed =
      AddNode(graph, {node->name(), "Transpose"}, {{*op}, {originals[2]}}, node);
  if (!transposed.ok()) return transposed.status();
  Replace(graph, node, {*transposed});
  for (const Edge* use : Uses({*transposed})) {
    Node* back = use->dst();
    if (!AreInverse(permutation, PermutationOf(back, *op))) continue;
    const auto identity = AddNode(graph, {back->name(), "Identity"}, {{*op}}, back);
    if (!identity.ok()) return identity.status();
    CopyControlInputs(graph, {back, Input(back, 1).node}, *identity);
    Replace(graph, back, {*identity});
  }
  originals[0] = *transposed;
  RemoveUnused(graph, originals);
  return absl::OkStatus();
}

inline absl::Status SinkTransposes(Graph* graph) {
  return ForEachNode(graph, [&](Node* node) {
    return Is(node, {"Gelu", "GeluGrad", "Geglu"}) ? SinkTranspose(graph, node) : absl::OkStatus();
  });
}

}  // namespace tf_gelu::graph
