// Moves a bias into the GELU after it, and the bias's gradient into the GELU's.
//
//   y  = Gelu(x + bias)                             y      = BiasGelu(x, bias)
//   dx = GeluGrad(upstream, x + bias)    become     dx, db = BiasGeluGrad(upstream, x, bias)
//   db = the sum of the rows of dx
//
// This runs after Grappler, which has by then moved a bias into the matrix product or convolution
// wherever that can take it. There it costs nothing, so only its gradient joins our op.
#pragma once

#include <numeric>

#include "cc/graph/rewrite.h"

namespace tf_gelu::graph {

// The gradient keeps partial sums of a bias in float64. That pays only if they fit in the cache.
inline bool HasRowsForABias(const std::optional<Shape>& shape) {
  constexpr int64_t kLongestBias = 1 << 16;
  return shape && shape->size() > 1 && shape->back() >= 0 && shape->back() <= kLongestBias;
}

struct FuseBias {
  Node* add;
  Output x, bias;

  static bool Considers(const Node* node) { return Is(node, {"Gelu", "GeluGrad"}); }

  static absl::StatusOr<FuseBias> Match(Facts& facts, Node* gelu) {
    Node* add = Input(gelu, gelu->num_inputs() - 1).node;
    if (absl::StrContains(add->type_string(), "Fused")) {
      return Refuse("the product before it has taken the bias, which then costs nothing");
    }
    if (!Is(add, {"BiasAdd", "Add", "AddV2"})) return Refuse("no bias is added just before it");
    const auto takes_features = [&](const Edge* use) {
      return Considers(use->dst()) && use->dst_input() == use->dst()->num_inputs() - 1;
    };
    const std::vector<const Edge*> uses = ElementUses({add});
    if (!absl::c_all_of(uses, takes_features) || HasControlOutputs(add)) {
      return Refuse("something else reads the sum");
    }
    for (const Edge* use : uses) {
      if (!SameDevice(use->dst(), add)) return Refuse("the sum is on another device");
    }
    TF_RETURN_IF_ERROR(facts.Get<ReadingLater>().status);
    const Shapes& shapes = facts.Get<Shapes>();
    for (int i : {1, 0}) {
      const FuseBias match{add, Input(add, 1 - i), Input(add, i)};
      const std::optional<Shape> x = shapes.Of(match.x);
      // BiasAdd insists on the very shapes that our op does.
      if (Is(add, {"BiasAdd"}) ? i == 1 && ChannelsLast(add) && HasRowsForABias(shapes.Of({add}))
                               : HasRowsForABias(x) && shapes.Of(match.bias) == Shape{x->back()}) {
        return match;
      }
    }
    return Refuse("what is added is not known to be a short vector along the last axis");
  }

  void Apply(Graph* graph, Facts&) const {
    for (const Edge* use : ElementUses({add})) {
      Node* gelu = use->dst();
      std::vector<Output> operands = Inputs(gelu);
      operands.back() = x;
      operands.push_back(bias);
      Fuse(graph, {"Bias" + gelu->type_string(), FormOf(gelu), operands, {gelu}, {add}, x});
    }
  }
};

struct FuseBiasGradient {
  Node* sum;

  static bool Considers(const Node* node) {
    return Is(node, {"BiasAddGrad", "Sum"}) && Input(node, 0).index == 0 &&
           Is(Input(node, 0).node, {"GeluGrad", "BiasGeluGrad"});
  }

  static absl::StatusOr<FuseBiasGradient> Match(Facts& facts, Node* sum) {
    if (!SameDevice(Input(sum, 0).node, sum)) return Refuse("the sum is on another device");
    const std::optional<Shape> shape = facts.Get<Shapes>().Of(Input(sum, 0));
    if (!HasRowsForABias(shape) || !SumsRows(sum, shape->size())) {
      return Refuse("the sum is not known to be over the rows, and to give a short vector");
    }
    return FuseBiasGradient{sum};
  }

  void Apply(Graph* graph, Facts& facts) const {
    Node* gradient = Input(sum, 0).node;
    if (Is(gradient, {"GeluGrad"})) {
      tensorflow::TensorProto zeros;  // with no values listed, all are zero
      zeros.set_dtype(gradient->output_type(0));
      zeros.mutable_tensor_shape()->add_dim()->set_size(facts.Get<Shapes>().Of({gradient})->back());
      const Output x = Input(gradient, 1), bias = {AddConstant(graph, zeros, x, gradient)};
      gradient = Fuse(
          graph,
          {"BiasGeluGrad", FormOf(gradient), {Input(gradient, 0), x, bias}, {gradient}, {}, x});
    }
    // An Identity takes over whatever else the sum waited for, which may come after the gradient.
    Node* identity = AddNode(graph, {sum->name(), "Identity"}, {{gradient, 1}}, sum);
    CopyControlInputs(graph, {sum}, identity);
    if (Is(sum, {"Sum"})) graph->AddControlEdge(Input(sum, 1).node, identity);
    Replace(graph, sum, {identity});
  }

 private:
  // Whether `sum` adds up all axes but the last, and gives what a vector can stand for.
  static bool SumsRows(Node* sum, size_t rank) {
    if (Is(sum, {"BiasAddGrad"})) return ChannelsLast(sum);
    std::vector<int64_t> rows(rank - 1);
    absl::c_iota(rows, 0);
    bool keep_dims = true;
    TryGetNodeAttr(sum->attrs(), "keep_dims", &keep_dims);
    const auto reshapes = [](const Edge* use) { return Is(use->dst(), {"Reshape"}); };
    return Integers(Input(sum, 1)) == rows && (!keep_dims || absl::c_all_of(Uses({sum}), reshapes));
  }
};

}  // namespace tf_gelu::graph
