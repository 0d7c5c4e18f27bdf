// The rewrite of gelu(gate) * value into Geglu, and of its gradients into GegluGrad.
#pragma once

#include "cc/graph/analysis.h"
#include "cc/graph/match.h"

namespace tf_gelu::graph {

// The other factor, if `use` feeds a Mul on the device of its source.
inline std::optional<Output> OtherFactor(const Edge* use) {
  if (!Is(use->dst(), {"Mul"}) || !SameDevice(use->dst(), use->src())) return std::nullopt;
  const Output other = Input(use->dst(), 1 - use->dst_input());
  return other.node == use->src() ? std::nullopt : std::optional(other);
}

// The nodes of `gradient` = GeluGrad(upstream * value, gate), last first, or none if it is not
// that. Where TensorFlow could not rule out broadcasting, a Sum and a Reshape follow the product.
inline Nodes MatchGateGradient(Node* gradient, const Node* gelu, Output upstream, Output value) {
  if (!Is(gradient, {"GeluGrad"}) || Input(gradient, 1) != Input(gelu, 0) ||
      FormOf(gradient) != FormOf(gelu) || !SameDevice(gradient, gelu)) {
    return {};
  }
  Nodes chain = {gradient};
  for (const char* op : {"Reshape", "Sum", "Mul"}) {
    Node* input = Input(chain.back(), 0).node;
    if (Is(input, {op}) && ElementUses({input}).size() == 1) chain.push_back(input);
  }
  const bool matches = Is(chain.back(), {"Mul"}) && SameDevice(chain.back(), gelu) &&
                       absl::c_is_permutation(Inputs(chain.back()), std::vector{upstream, value});
  return matches ? chain : Nodes{};
}

// Makes one op of the gate's gradient and of `value_gradient`, which is upstream * gelu(gate).
inline absl::Status FuseGateGradients(Graph* graph, Node* gelu, Output value, Output upstream,
                                      Node* value_gradient, NodeNumbers& depths, Shapes& shapes) {
  const Output gate = Input(gelu, 0);
  Nodes chain;
  for (const Edge* use : Uses(gate)) {
    if (chain.empty()) chain = MatchGateGradient(use->dst(), gelu, upstream, value);
  }
  // The new op takes the depth of value_gradient. All its inputs must come before that, and all its
  // readers after, or it might depend on itself.
  const int depth = depths.Of(value_gradient);
  if (chain.empty() || depths.Of(chain[0]) < depth) return absl::OkStatus();
  for (const Node* node : chain) {
    for (Node* input : node->in_nodes()) {
      if (depths.Of(input) >= depth && !absl::c_linear_search(chain, input))
        return absl::OkStatus();
    }
  }

  if (!shapes.Equal(upstream, gate)) {  // Mul would broadcast it. This copies nothing if it fits.
    const auto shape = AddNode(graph, {NameAfter(graph, gelu), "Shape"}, {gate}, gelu);
    if (!shape.ok()) return shape.status();
    const NodeBuilder broadcast(NameAfter(graph, gelu), "BroadcastTo");
    const auto fitted = AddNode(graph, broadcast, {upstream, {*shape}}, gelu);
    if (!fitted.ok()) return fitted.status();
    upstream = {*fitted};
  }
  const auto op = AddOp(graph, "GegluGrad", FormOf(gelu), {upstream, gate, value}, chain[0]);
  if (!op.ok()) return op.status();
  depths.Set(*op, depth);
  CopyControlInputs(graph, chain, *op);
  CopyControlInputs(graph, {gelu, value_gradient}, *op);
  Replace(graph, chain[0], {*op, 0});
  Replace(graph, value_gradient, {*op, 1});
  for (size_t i = 1; i < chain.size(); ++i) RemoveKeepingShape(graph, chain[i], gate);
  return absl::OkStatus();
}

inline absl::Status FuseGates(Graph* graph, Shapes& shapes) {
  NodeNumbers depths(Dependencies(*graph).depths(), *graph);
  return ForEachNode(graph, [&](Node* gelu) {
    if (!Is(gelu, {"Gelu"})) return absl::OkStatus();
    // In training there are two products: the forward one, and then the gradient of the value.
    std::vector<const Edge*> uses = ElementUses({gelu});
    if (uses.empty() || uses.size() > 2) return absl::OkStatus();
    absl::c_sort(uses, [&](auto a, auto b) { return depths.Of(a->dst()) < depths.Of(b->dst()); });
    Node* product = uses[0]->dst();
    const std::optional<Output> value = OtherFactor(uses[0]);
    if (!value || !shapes.Equal(*value, Input(gelu, 0))) return absl::OkStatus();
    if (uses.size() == 2) {
      const std::optional<Output> upstream = OtherFactor(uses[1]);
      if (!upstream || depths.Of(upstream->node) < depths.Of(product)) return absl::OkStatus();
      const absl::Status status =
          FuseGateGradients(graph, gelu, *value, *upstream, uses[1]->dst(), depths, shapes);
      if (!status.ok() || ElementUses({gelu}).size() != 1) return status;
    }
    const auto op = AddOp(graph, "Geglu", FormOf(gelu), {Input(gelu, 0), *value}, product);
    if (!op.ok()) return op.status();
    depths.Set(*op, depths.Of(product));
    CopyControlInputs(graph, {gelu, product}, *op);
    Replace(graph, product, {*op});
    RemoveKeepingShape(graph, gelu, Input(gelu, 0));
    return absl::OkStatus();
  });
}

}  // namespace tf_gelu::graph
