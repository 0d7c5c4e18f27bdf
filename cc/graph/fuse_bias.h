// The rewrites of gelu(x + bias) into BiasGelu, and of its gradients into BiasGeluGrad.
//
// They run after Grappler, which has by then moved a bias into the matrix product or convolution
// wherever that can take it. There it costs nothing, so only its gradient joins our op.
#pragma once

#include <numeric>

#include "cc/graph/analysis.h"
#include "cc/graph/match.h"

namespace tf_gelu::graph {

// Which input of `add` is a bias along the last axis of the other one, if any.
inline std::optional<int> BiasInput(const Node* add, Shapes& shapes) {
  if (Is(add, {"BiasAdd"})) return ChannelsLast(add) ? std::optional(1) : std::nullopt;
  for (int bias : {1, 0}) {
    const Shape x = shapes.Of(Input(add, 1 - bias));
    if (!x.empty() && shapes.Of(Input(add, bias)) == Shape{x.back()}) return bias;
  }
  return std::nullopt;
}

inline absl::Status FuseBias(Graph* graph, Node* add, Shapes& shapes) {
  const std::vector<const Edge*> uses = ElementUses({add});
  const auto takes_features = [&](const Edge* use) {
    return Is(use->dst(), {"Gelu", "GeluGrad"}) && SameDevice(use->dst(), add) &&
           use->dst_input() == use->dst()->num_inputs() - 1;
  };
  if (uses.empty() || !absl::c_all_of(uses, takes_features) || HasControlOutputs(add)) {
    return absl::OkStatus();
  }
  const std::optional<int> bias = BiasInput(add, shapes);
  if (!bias) return absl::OkStatus();
  for (const Edge* use : uses) {
    Node* gelu = use->dst();
    std::vector<Output> operands = Inputs(gelu);
    operands.back() = Input(add, 1 - *bias);
    operands.push_back(Input(add, *bias));
    const auto op = AddOp(graph, "Bias" + gelu->type_string(), FormOf(gelu), operands, gelu);
    if (!op.ok()) return op.status();
    CopyControlInputs(graph, {add, gelu}, *op);
    Replace(graph, gelu, {*op});
  }
  RemoveKeepingShape(graph, add, Input(add, 1 - *bias));
  return absl::OkStatus();
}

// Whether `sum` adds up all axes of its input but the last, and gives what a vector can stand for.
inline bool SumsRows(Node* sum, Shapes& shapes) {
  if (Is(sum, {"BiasAddGrad"})) return ChannelsLast(sum);
  std::vector<int64_t> rows(std::max<int>(1, shapes.Of(Input(sum, 0)).size()) - 1);
  absl::c_iota(rows, 0);
  bool keep_dims = true;
  TryGetNodeAttr(sum->attrs(), "keep_dims", &keep_dims);
  const auto reshapes = [](const Edge* use) { return Is(use->dst(), {"Reshape"}); };
  return !rows.empty() && Integers(Input(sum, 1)) == rows &&
         (!keep_dims || absl::c_all_of(Uses({sum}), reshapes));
}

// GeluGrad as a BiasGeluGrad whose bias is zero, or null if the length of that is not known.
inline absl::StatusOr<Node*> WithZeroBias(Graph* graph, Node* gradient, Shapes& shapes) {
  const Shape shape = shapes.Of({gradient});
  if (shape.empty() || shape.back() < 0) return nullptr;
  tensorflow::TensorProto zeros;  // with no values listed, all are zero
  zeros.set_dtype(gradient->output_type(0));
  zeros.mutable_tensor_shape()->add_dim()->set_size(shape.back());
  Node* bias = AddConstant(graph, zeros, Input(gradient, 1), gradient);
  const std::vector<Output> operands = {Input(gradient, 0), Input(gradient, 1), {bias}};
  const auto op = AddOp(graph, "BiasGeluGrad", FormOf(gradient), operands, gradient);
  if (!op.ok()) return op;
  CopyControlInputs(graph, {gradient}, *op);
  Replace(graph, gradient, {*op});
  return op;
}

inline absl::Status FuseBiasGradient(Graph* graph, Node* sum, Shapes& shapes) {
  absl::StatusOr<Node*> gradient = Input(sum, 0).node;
  if (!Is(*gradient, {"GeluGrad", "BiasGeluGrad"}) || Input(sum, 0).index != 0 ||
      !SameDevice(*gradient, sum) || !SumsRows(sum, shapes)) {
    return absl::OkStatus();
  }
  if (Is(*gradient, {"GeluGrad"})) gradient = WithZeroBias(graph, *gradient, shapes);
  if (!gradient.ok() || !*gradient) return gradient.status();
  // An Identity takes over whatever else the sum waited for, which may come after the gradient.
  const auto identity = AddNode(graph, {sum->name(), "Identity"}, {{*gradient, 1}}, sum);
  if (!identity.ok()) return identity.status();
  CopyControlInputs(graph, {sum}, *identity);
  if (Is(sum, {"Sum"})) graph->AddControlEdge(Input(sum, 1).node, *identity);
  Replace(graph, sum, {*identity});
  return absl::OkStatus();
}

inline absl::Status FuseBiases(Graph* graph, Shapes& shapes) {
  absl::Status status = ForEachNode(graph, [&](Node* node) {
    return Is(node, {"BiasAdd", "Add", "AddV2"}) ? FuseBias(graph, node, shapes) : absl::OkStatus();
  });
  status.Update(ForEachNode(graph, [&](Node* node) {
    return Is(node, {"BiasAddGrad", "Sum"}) ? FuseBiasGradient(graph, node, shapes)
                                            : absl::OkStatus();
  }));
  return status;
}

}  // namespace tf_gelu::graph
