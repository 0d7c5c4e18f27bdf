// The rewrite that lets our element-wise ops work in whichever layout Grappler has chosen.
//
// Grappler's layout optimizer moves convolutions between channels-last and channels-first, and
// transposes back and forth around any op that it does not know. Here op(transpose(x)) becomes
// transpose(op(x)), and the pairs of transposes cancel.
#pragma once

#include "absl/strings/match.h"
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
  const NodeBuilder transpose(graph->NewName(beside->name()) + "-LayoutOptimizer", "Transpose");
  return *AddNode(graph, transpose, {x, {AddConstant(graph, axes, x, beside)}}, beside);
}

// Removes a transpose whose elements nothing reads any more.
inline void RemoveIfUnread(Graph* graph, Node* transpose) {
  if (!Uses({transpose}).empty()) return;
  Node* axes = Input(transpose, 1).node;
  RemoveKeepingShape(graph, transpose, Input(transpose, 0));
  RemoveUnused(graph, {axes});
}

inline void SinkTranspose(Graph* graph, Node* op) {
  Permutation permutation;
  for (Output operand : Inputs(op)) {
    if (permutation.empty()) permutation = PermutationOf(operand.node, op);
  }
  if (permutation.empty()) return;

  for (int i = 0; i < op->num_inputs(); ++i) {
    const Output operand = Input(op, i);
    if (PermutationOf(operand.node, op) == permutation) {
      CopyControlInputs(graph, {operand.node, Input(operand.node, 1).node}, op);
      SetInput(graph, op, i, Input(operand.node, 0));
      RemoveIfUnread(graph, operand.node);
    } else {
      SetInput(graph, op, i, {AddTranspose(graph, operand, Inverse(permutation), op)});
    }
  }
  for (int i = 0; i < op->num_outputs(); ++i) {
    Node* transposed = nullptr;
    for (const Edge* use : Uses({op, i})) {
      Node* reader = use->dst();
      if (PermutationOf(reader, op) == Inverse(permutation)) {
        Node* axes = Input(reader, 1).node;
        for (Node* awaited : axes->in_nodes()) {
          if (awaited != op && awaited->IsOp()) graph->AddControlEdge(awaited, reader);
        }
        Bypass(graph, reader, {{op, i}});
        RemoveUnused(graph, {axes});
      } else {
        if (!transposed) transposed = AddTranspose(graph, {op, i}, permutation, op);
        MoveUse(graph, use, {transposed});
      }
    }
  }
}

inline absl::Status SinkTransposes(Graph* graph) {
  return ForEachNode(graph, [&](Node* node) {
    if (WorksInAnyLayout(node)) SinkTranspose(graph, node);
    return absl::OkStatus();
  });
}

}  // namespace tf_gelu::graph
