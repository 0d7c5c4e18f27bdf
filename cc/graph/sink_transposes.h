// The rewrite that lets our element-wise ops work in whichever layout Grappler has chosen.
//
// Grappler's layout optimizer moves convolutions between channels-last and channels-first, and
// transposes back and forth around any op that it does not know. Here op(transpose(x)) becomes
// transpose(op(x)), and the pairs of transposes cancel.
#pragma once

#include "absl/strings/match.h"
#include "cc/graph/analysis.h"
#include "cc/graph/layout_hints.h"

namespace tf_gelu::graph {

using Permutation = std::vector<int64_t>;

// The permutation of a transpose that Grappler has added on the device of `beside`, or none.
inline Permutation PermutationOf(const Node* node, const Node* beside) {
  const bool found = Is(node, {"Transpose"}) && absl::EndsWith(node->name(), "LayoutOptimizer") &&
                     SameDevice(node, beside);
  return found ? Integers(Input(node, 1)).value_or(Permutation{}) : Permutation{};
}

inline Permutation Inverse(const Permutation& permutation) {
  Permutation inverse;
  for (size_t axis = 0; axis < permutation.size(); ++axis) {
    inverse.push_back(absl::c_find(permutation, int64_t(axis)) - permutation.begin());
  }
  return inverse;
}

// Adds a transpose that is named like Grappler's, so that it can sink past a further op of ours.
inline Node* AddTranspose(Graph* graph, Output x, const Permutation& permutation, Node* beside) {
  tensorflow::TensorProto axes;
  axes.set_dtype(tensorflow::DT_INT32);
  axes.mutable_tensor_shape()->add_dim()->set_size(permutation.size());
  for (int64_t axis : permutation) axes.add_int_val(axis);
  const NodeBuilder transpose(NameAfter(graph, beside) + "-LayoutOptimizer", "Transpose");
  return *AddNode(graph, transpose, {x, {AddConstant(graph, axes, x, beside)}}, beside);
}

// Removes a transpose that undoes the one before it, and that one too if nothing else reads it.
inline void CancelPair(Graph* graph, Node* second) {
  const Permutation permutation = PermutationOf(second, second);
  if (permutation.empty()) return;
  Node* first = Input(second, 0).node;
  if (PermutationOf(first, second) != Inverse(permutation)) return;

  const Output x = Input(first, 0);
  Node *first_axes = Input(first, 1).node, *second_axes = Input(second, 1).node;
  for (Node* node : {first, first_axes, second_axes}) {
    for (const Edge* edge : node->in_edges()) {
      if (IsControlDependency(edge) && edge->src() != x.node && edge->src() != first) {
        graph->AddControlEdge(edge->src(), second);
      }
    }
  }
  Bypass(graph, second, {x});
  RemoveUnused(graph, {second_axes});
  if (!Uses({first}).empty()) return;
  RemoveKeepingShape(graph, first, x);
  RemoveUnused(graph, {first_axes});
}

// Whether sinking transposes by `permutation` past `op` leaves no more of them than there are now.
inline bool SinkingPays(Node* op, const Permutation& permutation) {
  const auto is_ours = [](const Edge* use) { return WorksInAnyLayout(use->dst()); };
  const auto undoes = [&](const Edge* use) {
    return PermutationOf(use->dst(), op) == Inverse(permutation);
  };
  int saved = 0;
  for (Output x : Inputs(op)) {
    saved += PermutationOf(x.node, op) != permutation ? -1 : absl::c_all_of(Uses(x), is_ours);
  }
  for (int i = 0; i < op->num_outputs(); ++i) {
    saved += absl::c_any_of(Uses({op, i}), undoes) - !absl::c_all_of(Uses({op, i}), undoes);
  }
  return saved >= 0;
}

inline void SinkTranspose(Graph* graph, Node* op) {
  Permutation permutation;
  for (Output operand : Inputs(op)) {
    if (permutation.empty()) permutation = PermutationOf(operand.node, op);
  }
  if (permutation.empty() || !SinkingPays(op, permutation)) return;

  for (int i = 0; i < op->num_inputs(); ++i) {
    Node* before = AddTranspose(graph, Input(op, i), Inverse(permutation), op);
    SetInput(graph, op, i, {before});
    CancelPair(graph, before);
  }
  for (int i = 0; i < op->num_outputs(); ++i) {
    const std::vector<const Edge*> uses = Uses({op, i});
    if (uses.empty()) continue;
    Node* after = AddTranspose(graph, {op, i}, permutation, op);
    Nodes readers;
    for (const Edge* use : uses) {
      if (use->dst_input() == 0) readers.push_back(use->dst());
      MoveUse(graph, use, {after});
    }
    for (Node* reader : readers) CancelPair(graph, reader);
  }
}

inline absl::Status SinkTransposes(Graph* graph) {
  // These are the pairs that stood around hints.
  absl::Status status = ForEachNode(graph, [&](Node* node) {
    CancelPair(graph, node);
    return absl::OkStatus();
  });
  tensorflow::FixupSourceAndSinkEdges(graph);
  Nodes order = TopologicalOrder(*graph);
  // Sinking removes transposes, so only our ops may stay in the list.
  order.erase(std::remove_if(order.begin(), order.end(), std::not_fn(WorksInAnyLayout)),
              order.end());
  for (Node* op : order) SinkTranspose(graph, op);
  return status;
}

}  // namespace tf_gelu::graph
