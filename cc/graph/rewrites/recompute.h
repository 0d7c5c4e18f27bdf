// Keeps one tensor per GELU for the backward pass, and not two.
//
//   y  = Gelu(x)                             y  = Gelu(x)
//   dx = GeluGrad(upstream, x)    become     dx = GeluGrad(upstream, x)
//   dw = MatMul(y, ...)                      dw = MatMul(Gelu(x), ...), after dx
//
// The gradient needs x, and the gradient of the next layer's weights needs y. So y is freed after
// the forward pass, and computed again once the gradient has run. Nothing else needs x by then, so
// the second y takes over its buffer.
#pragma once

#include <limits>

#include "cc/graph/rewrite.h"

namespace tf_gelu::graph {

// For each node, the least depth of a gradient op that depends on it. A node is made to wait only
// for a gradient of lesser depth than that, so no number of such waits can form a cycle.
struct FirstGradient : NodeNumbers {
  explicit FirstGradient(const Graph& graph) : NodeNumbers(Numbers(graph), graph) {}

  static std::vector<int> Numbers(const Graph& graph) {
    const Dependencies dependencies(graph);
    std::vector<int> depths(dependencies.depths().size(), std::numeric_limits<int>::max());
    for (const Node* node : graph.op_nodes()) {
      if (IsGradient(node)) depths[node->id()] = dependencies.depths()[node->id()];
    }
    return dependencies.LeastDownstream(depths);
  }
};

struct Recompute {
  Node *forward, *gradient;
  std::vector<const Edge*> late = {};  // the uses of y, and of views of it, in the backward pass
  absl::flat_hash_map<Node*, int> view_inputs = {};  // the input of each view that leads back to y

  static bool Considers(const Node* node) { return IsOurs(node) && !IsGradient(node); }

  static absl::StatusOr<Recompute> Match(Facts& facts, Node* forward) {
    Recompute match{forward, GradientOf(forward, facts)};
    if (!match.gradient)
      return Refuse(
          "its graph does not compute its gradient. In training, put the tape inside the "
          "tf.function");
    facts.Get<FirstGradient>();  // like the depths, this must be taken before the first edit
    TF_RETURN_IF_ERROR(facts.Get<ReadingLater>().status);
    TF_RETURN_IF_ERROR(match.FindLateUses(forward, facts));
    if (match.late.empty()) return Refuse("the backward pass does not read its output");
    if (!facts.Get<Waits>().Covers(match.gradient, forward)) {
      return Refuse("its gradient would have to wait for something new");
    }
    return match;
  }

  void Apply(Graph* graph, Facts&) const {
    absl::flat_hash_map<Node*, Node*> copies = {{forward, Copy(graph, forward)}};
    // The backward pass goes on only after the copy. Running ahead, it would allocate the next
    // gradient while x is still waiting for the weight gradient.
    Nodes readers;
    for (const Edge* use : Uses({gradient})) {
      if (!use->dst()->IsControlFlow()) readers.push_back(use->dst());
    }
    Order(graph, gradient, {copies[forward]});
    Order(graph, copies[forward], readers);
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
    const std::vector<Output> operands = Inputs(node);
    for (const Edge* use : Uses(operands[0])) {
      Node* gradient = use->dst();
      if (Is(gradient, {"GeluGrad", "BiasGeluGrad", "GegluGrad"}) && SameDevice(gradient, node) &&
          facts.Get<Depths>().Of(gradient) > facts.Get<Depths>().Of(node)) {
        const std::vector<Output> inputs = Inputs(gradient);
        if (absl::c_search(inputs, operands) == inputs.begin() + 1) return gradient;
      }
    }
    return nullptr;
  }

  // Refuses if one of them cannot wait for the gradient, since the first y would then stay anyway.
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
      if (facts.Get<FirstGradient>().Of(reader) <= depths.Of(gradient)) {
        return Refuse("the backward pass needs its output before its gradient");
      }
      if (!facts.Get<Waits>().Covers(reader, gradient)) {
        return Refuse(
            "a reader of its output would have to wait for a feed, a queue or other state");
      }
      late.push_back(use);
    }
    return absl::OkStatus();
  }

  // Makes `later` wait for `first`. Unlike a plain control edge, a ControlTrigger passes no
  // deadness on.
  static void Order(Graph* graph, Node* first, const Nodes& later) {
    NodeBuilder builder(NameAfter(graph, first), "ControlTrigger");
    Node* trigger = AddNode(graph, builder.ControlInput(first), {}, first);
    for (Node* node : later) graph->AddControlEdge(trigger, node);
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
