// Keeps one tensor per GELU for the backward pass, and not two.
//
//   y  = Gelu(x)                             y  = Gelu(x)
//   dx = GeluGrad(upstream, x)    become     dx = GeluGrad(upstream, x)
//   dw = MatMul(y, ...)                      dw = MatMul(Gelu(x), ...), after dx
//
// The gradient needs x, and the gradient of the next layer's weights needs y. So y is freed after
// the forward pass, and computed again once the gradient has run. fuse_forward.h then makes one op
// of the two. Where the gradient itself needs y, as it does through a normalization, the second y
// comes just before the first node that reads it.
#pragma once

#include <limits>

#include "cc/graph/rewrite.h"

namespace tf_gelu::graph {

// An order of the nodes in which each gradient op of ours comes as early as it can: by the least
// depth of such an op that depends on the node, and then by the node's own depth. A node is made to
// wait only for an earlier one, so no number of such waits can form a cycle.
class BackwardOrder {
 public:
  explicit BackwardOrder(const Dependencies& dependencies)
      : depths_(dependencies), first_gradient_(FirstGradients(dependencies)) {}

  bool operator()(const Node* a, const Node* b) const {
    return std::pair(first_gradient_.Of(a), depths_.Of(a)) <
           std::pair(first_gradient_.Of(b), depths_.Of(b));
  }

 private:
  std::vector<int> FirstGradients(const Dependencies& dependencies) const {
    std::vector<int> depths(dependencies.graph().num_node_ids(), std::numeric_limits<int>::max());
    for (const Node* node : dependencies.nodes()) {
      if (IsGradient(node)) depths[node->id()] = depths_.Of(node);
    }
    return dependencies.LeastDownstream(depths);
  }

  const Depths depths_;
  const NodeNumbers first_gradient_;
};

struct Recompute {
  Node *forward, *gradient;
  Output start = {};                   // what the second y waits for
  std::vector<const Edge*> late = {};  // the uses of y, and of views of it, in the backward pass
  absl::flat_hash_map<Node*, int> view_inputs = {};  // the input of each view that leads back to y

  static bool Considers(const Node* node) { return IsOurs(node) && !IsGradient(node); }

  static absl::StatusOr<Recompute> Match(Facts& facts, Node* forward) {
    Recompute match{forward, GradientOf(forward, facts)};
    if (!match.gradient) return Refuse("its graph does not compute its gradient");
    TF_RETURN_IF_ERROR(facts.Get<ReadingLater>().status);
    TF_RETURN_IF_ERROR(match.FindLateUses(forward, facts));
    if (match.late.empty()) return Refuse("the backward pass does not read its output");
    TF_RETURN_IF_ERROR(match.ChooseStart(facts));
    return match;
  }

  void Apply(Graph* graph, Facts&) const {
    absl::flat_hash_map<Node*, Node*> copies = {{forward, Copy(graph, forward)}};
    WaitFor(graph, start, copies[forward]);
    for (const Edge* use : late) MoveUse(graph, use, {CopyViews(graph, use->src(), copies)});
    Nodes originals;
    for (const auto& [original, copy] : copies) originals.push_back(original);
    RemoveUnused(graph, originals);
  }

 private:
  // The ops that Keras puts between layers, a constant factor, and the Select of dropout, whose
  // gradient keeps its mask anyway. They are cheap, so they are computed again too.
  static bool IsView(const Edge* use) {
    const Node* op = use->dst();
    const int index = use->dst_input();
    if (Is(op, {"Mul", "RealDiv"})) return Input(op, 1 - index).node->IsConstant();
    if (Is(op, {"SelectV2"})) return index == 1 && Input(op, 2).node->IsConstant();
    return index == 0 &&
           Is(op, {"Identity", "Reshape", "ExpandDims", "Squeeze", "Cast", "Transpose"});
  }

  // A gradient op that keeps all the operands of `node` alive, and runs after it.
  static Node* GradientOf(const Node* node, Facts& facts) {
    for (const Edge* use : Uses(Input(node, 0))) {
      Node* gradient = use->dst();
      if (SharesOperands(gradient, node) &&
          facts.Get<Depths>().Of(gradient) > facts.Get<Depths>().Of(node)) {
        return gradient;
      }
    }
    return nullptr;
  }

  // Refuses if the first y would stay in memory anyway.
  absl::Status FindLateUses(Node* tensor, Facts& facts) {
    const Depths& depths = facts.Get<Depths>();
    const int turning_point = (depths.Of(forward) + depths.Of(gradient)) / 2;
    for (const Edge* use : Uses({tensor})) {
      Node* reader = use->dst();
      if (reader->IsRetval() || reader->IsControlFlow() || reader->op_def().is_stateful()) {
        return Refuse("its output is returned or stored, or goes into a cond or a loop");
      }
      if (depths.Of(reader) <= turning_point) {
        if (!IsView(use)) continue;
        view_inputs[reader] = use->dst_input();
        TF_RETURN_IF_ERROR(FindLateUses(reader, facts));
        continue;
      }
      if (!SameDevice(reader, forward)) return Refuse("another device reads its output");
      late.push_back(use);
    }
    return absl::OkStatus();
  }

  // The gradient if it comes before all the late readers, or else the last input of the first one.
  absl::Status ChooseStart(Facts& facts) {
    const BackwardOrder& before = facts.Get<BackwardOrder>();
    const Node* first = late[0]->dst();
    for (const Edge* use : late) first = std::min<const Node*>(first, use->dst(), std::ref(before));
    start = {gradient};
    if (!before(gradient, first)) {
      const Depths& depths = facts.Get<Depths>();
      start = LastInput(first, depths);
      if (!LayerLeadsTo(start.node, depths) || !before(start.node, first)) {
        return Refuse("the backward pass reads its output before any other layer has run");
      }
    }
    Waits& waits = facts.Get<Waits>();
    if (!absl::c_all_of(late, [&](auto use) { return waits.Covers(use->dst(), start.node); })) {
      return Refuse("a reader of its output would have to wait for a feed, a queue or a branch");
    }
    return absl::OkStatus();
  }

  static Output LastInput(const Node* node, const Depths& depths) {
    const Edge* last = *absl::c_max_element(node->in_edges(), [&](auto a, auto b) {
      return depths.Of(a->src()) < depths.Of(b->src());
    });
    return {last->src(), last->src_output()};
  }

  // Whether a layer lies between y and `node`. Otherwise y would be freed only briefly.
  bool LayerLeadsTo(const Node* node, const Depths& depths) const {
    while (depths.Of(node) > depths.Of(forward) && !node->IsControlFlow()) {
      if (IsLayer(node)) return true;
      node = LastInput(node, depths).node;
    }
    return false;
  }

  static Node* Copy(Graph* graph, const Node* node) {
    Node* copy = graph->CopyNode(node);
    copy->set_name(NameAfter(graph, node));
    for (const Edge* edge : node->in_edges()) {
      graph->AddEdge(edge->src(), edge->src_output(), copy, edge->dst_input());
    }
    return copy;
  }

  // The copy of a view, and with it of the views between that and the op that was copied first.
  Node* CopyViews(Graph* graph, Node* view, absl::flat_hash_map<Node*, Node*>& copies) const {
    if (!copies.contains(view)) {
      Node* copy = Copy(graph, view);
      const int index = view_inputs.at(view);
      SetInput(graph, copy, index, {CopyViews(graph, Input(view, index).node, copies)});
      copies[view] = copy;
    }
    return copies[view];
  }
};

}  // namespace tf_gelu::graph
