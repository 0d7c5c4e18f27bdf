// Makes one op of a gradient and of the recomputed output that waits for it.
//
//   dx = GeluGrad(upstream, x)     become     dx, y = _GeluGradAndForward(upstream, x)
//   y  = Gelu(x), after dx
//
// That saves a pass over x and a launch. Nothing else needs the operands by then, so the results
// take over their buffers. recompute.h leaves this pattern, and so does tf_gelu/_core/captures.py.
#pragma once

#include "cc/graph/rewrite.h"

namespace tf_gelu::graph {

struct FuseForward {
  Node *forward, *gradient;

  static bool Considers(const Node* node) { return IsOurs(node) && AwaitedGradient(node); }

  static absl::StatusOr<FuseForward> Match(Facts&, Node* forward) {
    Node* gradient = AwaitedGradient(forward);
    // Where the product has taken the bias, fuse_bias.h gives the gradient one of zeros.
    const bool same_function =
        gradient->type_string() == forward->type_string() + "Grad" ||
        (Is(forward, {"Gelu"}) && Is(gradient, {"BiasGeluGrad"}) && IsZeros(Input(gradient, 2)));
    if (!same_function || FormOf(gradient) != FormOf(forward)) {
      return Refuse("the gradient that it waits for is that of another function");
    }
    return FuseForward{forward, gradient};
  }

  void Apply(Graph* graph, Facts&) const {
    const std::string both = AndForward(gradient->type_string());
    Node* op = AddOp(graph, both, FormOf(gradient), Inputs(gradient), gradient);
    CopyControlInputs(graph, {gradient}, op);
    for (int i = 0; i < gradient->num_outputs(); ++i) MoveUses(graph, {gradient, i}, {op, i});
    RemoveInFavorOf(graph, gradient, op);
    Bypass(graph, forward, {{op, op->num_outputs() - 1}});
  }

 private:
  static Node* AwaitedGradient(const Node* node) {
    for (const Edge* edge : node->in_edges()) {
      if (edge->IsControlEdge() && SharesOperands(edge->src(), node)) return edge->src();
    }
    return nullptr;
  }
};

}  // namespace tf_gelu::graph
