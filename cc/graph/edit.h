// Changing a graph, for all rewrites.
//
// A rewrite must keep every ordering, side effect and deadness of the graph. (A node is dead in the
// branch of a condition that is not taken, and so is any node that has a dead input.) So a new
// node gets the control edges of all the nodes that it stands for.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "cc/graph/match.h"
#include "tensorflow/core/graph/node_builder.h"

namespace tf_gelu::graph {

using tensorflow::NodeBuilder;

// A new name. TensorFlow numbers its own nodes in the same way but by other counters, so the prefix
// must not be the name of a node.
inline std::string NameAfter(Graph* graph, const Node* node) {
  return graph->NewName(node->name() + "/tf_gelu");
}

// Adds a node on the device of `beside`.
inline Node* AddNode(Graph* graph, NodeBuilder builder, const std::vector<Output>& inputs,
                     const Node* beside) {
  for (const Output& input : inputs) builder.Input(input.node, input.index);
  builder.Device(beside->requested_device()).AssignedDevice(beside->assigned_device_name());
  Node* node = nullptr;
  Require(builder.Finalize(graph, &node));
  return node;
}

// Adds one of our ops, with the name of the node that it is about to replace.
inline Node* AddOp(Graph* graph, const std::string& op, const std::string& form,
                   const std::vector<Output>& operands, const Node* replaced) {
  NodeBuilder builder(replaced->name(), op);
  return AddNode(graph, builder.Attr("approximate", form), operands, replaced);
}

// Broadcasts a tensor to the shape of another. That copies nothing if they already agree.
inline Output AddBroadcast(Graph* graph, Output tensor, Output like, const Node* beside) {
  NodeBuilder shape(NameAfter(graph, beside), "Shape");
  Node* target = AddNode(graph, shape.Attr("out_type", tensorflow::DT_INT64), {like}, beside);
  return {AddNode(graph, {NameAfter(graph, beside), "BroadcastTo"}, {tensor, {target}}, beside)};
}

inline void SetInput(Graph* graph, Node* node, int index, Output to) {
  Require(graph->UpdateEdge(to.node, to.index, node, index));
}

inline void MoveUse(Graph* graph, const Edge* use, Output to) {
  SetInput(graph, use->dst(), use->dst_input(), to);
}

// Makes the readers of `from` read `to`.
inline void MoveUses(Graph* graph, Output from, Output to) {
  for (const Edge* use : Uses(from)) MoveUse(graph, use, to);
}

// Makes `node` wait for all that any of `originals` waits for, other than the originals themselves.
inline void CopyControlInputs(Graph* graph, const Nodes& originals, Node* node) {
  const absl::flat_hash_set<Node*> inside(originals.begin(), originals.end());
  for (Node* original : originals) {
    for (const Edge* edge : original->in_edges()) {
      if (IsControlDependency(edge) && !inside.contains(edge->src())) {
        graph->AddControlEdge(edge->src(), node);
      }
    }
  }
}

// Removes `original`, whose outputs have no readers left. What waited for it waits for `successor`.
inline void RemoveInFavorOf(Graph* graph, Node* original, Node* successor) {
  for (const Edge* edge : Uses({original, Graph::kControlSlot})) {
    if (edge->dst()->IsOp() && edge->dst() != successor) {
      graph->AddControlEdge(successor, edge->dst());
    }
  }
  graph->RemoveNode(original);
}

// Removes a node with one output. Its readers read `successor`.
inline void Replace(Graph* graph, Node* original, Output successor) {
  MoveUses(graph, {original}, successor);
  RemoveInFavorOf(graph, original, successor.node);
}

// Makes `node` wait for a tensor, and be dead if that is.
inline void WaitFor(Graph* graph, Output tensor, Node* node) {
  if (tensor.node->IsSwitch()) {  // a control edge could not tell its two branches apart
    const NodeBuilder identity(NameAfter(graph, tensor.node), "Identity");
    tensor.node = AddNode(graph, identity, {tensor}, tensor.node);
  }
  graph->AddControlEdge(tensor.node, node);
}

// Adds a constant. It waits for `tensor`, which puts it into the same loop.
inline Node* AddConstant(Graph* graph, const tensorflow::TensorProto& value, Output tensor,
                         const Node* beside) {
  NodeBuilder builder(NameAfter(graph, beside), "Const");
  Node* constant =
      AddNode(graph, builder.Attr("dtype", value.dtype()).Attr("value", value), {}, beside);
  WaitFor(graph, tensor, constant);
  return constant;
}

inline Node* AddIntegers(Graph* graph, const std::vector<int64_t>& vector, Output tensor,
                         const Node* beside) {
  tensorflow::TensorProto value;
  value.set_dtype(tensorflow::DT_INT32);
  value.mutable_tensor_shape()->add_dim()->set_size(vector.size());
  for (int64_t element : vector) value.add_int_val(element);
  return AddConstant(graph, value, tensor, beside);
}

// Removes a node whose outputs are equal to `tensors`. If it waits for anything besides, an
// Identity does so in its place.
inline void Bypass(Graph* graph, Node* original, std::vector<Output> tensors) {
  const bool waits = absl::c_any_of(original->in_edges(), IsControlDependency);
  for (int i = 0; i < original->num_outputs(); ++i) {
    if (i > 0 && Uses({original, i}).empty()) continue;
    if (waits || tensors[i].node->IsSwitch()) {
      const NodeBuilder identity(NameAfter(graph, original), "Identity");
      tensors[i] = {AddNode(graph, identity, {tensors[i]}, original)};
      CopyControlInputs(graph, {original}, tensors[i].node);
    }
    MoveUses(graph, {original, i}, tensors[i]);
  }
  RemoveInFavorOf(graph, original, tensors[0].node);
}

// Removes a node that others only wait for or take the shape of. They wait for its inputs instead,
// and read a tensor of the same shape.
inline void RemoveKeepingShape(Graph* graph, Node* original, Output same_shape) {
  for (Node* user : Nodes(original->out_nodes().begin(), original->out_nodes().end())) {
    if (!user->IsOp()) continue;
    CopyControlInputs(graph, {original}, user);
    for (Output input : Inputs(original)) WaitFor(graph, input, user);
  }
  MoveUses(graph, {original}, same_shape);
  graph->RemoveNode(original);
}

// One of our ops, and the nodes that it stands for.
struct Fusion {
  std::string op, form;
  std::vector<Output> operands;
  Nodes results;  // the op's outputs take their places, in order
  Nodes inner;    // each comes after those that read it
  Output shaped;  // a tensor with the shape of the inner nodes
};

// Finishes a fusion. An inner node stays if others still read its elements.
inline Node* Fuse(Graph* graph, const Fusion& fusion) {
  Node* op = AddOp(graph, fusion.op, fusion.form, fusion.operands, fusion.results[0]);
  Nodes originals = fusion.results;
  originals.insert(originals.end(), fusion.inner.begin(), fusion.inner.end());
  CopyControlInputs(graph, originals, op);
  for (size_t i = 0; i < fusion.results.size(); ++i)
    Replace(graph, fusion.results[i], {op, int(i)});
  for (Node* node : fusion.inner) {
    if (ElementUses({node}).empty()) RemoveKeepingShape(graph, node, fusion.shaped);
  }
  return op;
}

// Removes those of `nodes` that nothing reads or waits for, or only others that it removes.
inline void RemoveUnused(Graph* graph, const Nodes& nodes) {
  absl::flat_hash_set<Node*> remaining(nodes.begin(), nodes.end());
  for (Nodes pending = nodes; !pending.empty();) {
    Node* node = pending.back();
    pending.pop_back();
    if (!remaining.contains(node)) continue;
    if (absl::c_any_of(node->out_edges(), [](const Edge* e) { return e->dst()->IsOp(); })) continue;
    for (Node* input : node->in_nodes()) pending.push_back(input);
    remaining.erase(node);
    graph->RemoveNode(node);
  }
}

}  // namespace tf_gelu::graph
