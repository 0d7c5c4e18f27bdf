// Keeps one tensor per GELU for the backward pass, and not two.
//
//   y  = Gelu(x)                             y  = Gelu(x)
//   dx = GeluGrad(upstream, x)    become     dx = GeluGrad(upstream, x)
//   dw = MatMul(y, ...)                      dw = MatMul(Gelu(x), ...), after dx
//
// The gradient needs x, and the gradient of the next layer's weights needs y. So y is freed after
// the forward pass, and computed again once the gradient has run.
// Where the gradient itself needs y, as it does through a normalization, the second y
// comes just before the first node that reads it.
//
// docs/design.md states the rule. tf_gelu/_recompute/rule.py applies the same one under XLA, and
// tests/test_recompute_rule.py holds the two to the same decisions.
#pragma once

#include <limits>

#include "cc/graph/in_place.h"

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

class Recompute {
 public:
  static bool Considers(const Node* node) { return IsOurs(node) && !IsGradient(node); }

  static absl::StatusOr<Recompute> Match(Facts& facts, Node* forward) {
    Recompute match(facts, forward);
    TF_RETURN_IF_ERROR(match.FindGradient());
    TF_RETURN_IF_ERROR(match.FindLateUses());
    if (match.late_.empty()) return Refuse("the backward pass does not read its output");
    for (const Edge* use : match.late_) match.MarkForCopying(use->src());
    TF_RETURN_IF_ERROR(facts.Get<InPlaceWrites>().Spare(match.ReadAgain()));
    TF_RETURN_IF_ERROR(match.ChooseStart());
    if (match.Kept() >= match.Freed())
      return Refuse("that might keep more in memory than it frees");
    return match;
  }

  void Apply(Graph* graph, Facts&) const {
    absl::flat_hash_map<Node*, Node*> copies;
    for (Node* node : copied_) {
      Node* copy = copies[node] = graph->CopyNode(node);
      copy->set_name(NameAfter(graph, node));
      for (const Edge* edge : node->in_edges()) {
        const auto source = copies.find(edge->src());
        const bool recomputed = source != copies.end() && !edge->IsControlEdge();
        graph->AddEdge(recomputed ? source->second : edge->src(), edge->src_output(), copy,
                       edge->dst_input());
      }
    }
    WaitFor(graph, start_, copies[forward_]);
    for (const Edge* use : late_) MoveUse(graph, use, {copies[use->src()]});
    RemoveUnused(graph, copied_);
  }

  // For explain(). If the size of y is unknown, it is minus the bytes for each element.
  int64_t FreedBytes() const {
    return Freed() * facts_.Get<Shapes>().Elements({forward_}).value_or(-1);
  }

 private:
  Recompute(Facts& facts, Node* forward)
      : facts_(facts), depths_(facts.Get<Depths>()), forward_(forward), copied_({forward}) {}

  // The cheap ops, which are computed again along with a GELU.
  static constexpr size_t kMostCheapOps = 16;
  static bool SharesBuffer(const Node* node) {
    return Is(node,
              {"Identity", "StopGradient", "EnsureShape", "Reshape", "ExpandDims", "Squeeze"});
  }
  static bool IsElementwise(const Node* node) {
    return Is(node, {"Mul", "RealDiv", "Sub", "Select", "SelectV2"});
  }
  static bool IsCheap(const Edge* use) {
    const Node* op = use->dst();
    if (Is(op, {"Select", "SelectV2"})) return use->dst_input() > 0;
    if (use->dst_input() > 0) return Is(op, {"Mul"});
    return SharesBuffer(op) || IsElementwise(op) || Is(op, {"Cast", "Transpose"});
  }

  static bool KeepsItsInput(const Node* node) {
    return node->IsRetval() || node->IsControlFlow() || RunsAFunction(node) ||
           node->op_def().is_stateful() ||
           Is(node, {"TensorListPushBack", "TensorListSetItem", "OptionalFromValue"});
  }

  // The nodes beyond the middle of the GELU and its gradient count as the backward pass.
  bool IsLate(const Node* node) const {
    return depths_.Of(node) > (depths_.Of(forward_) + depths_.Of(gradient_)) / 2;
  }

  // Finds the first gradient op after the GELU that keeps all of its operands in memory.
  absl::Status FindGradient() {
    for (const Edge* use : Uses(Input(forward_, 0))) {
      Node* reader = use->dst();
      if (Is(reader, {"GeluGradGrad"})) return Refuse("a second derivative reads it again");
      if (SharesOperands(reader, forward_) && depths_.Of(reader) > depths_.Of(forward_) &&
          (!gradient_ || depths_.Of(reader) < depths_.Of(gradient_))) {
        gradient_ = reader;
      }
    }
    return gradient_ ? absl::OkStatus() : Refuse("its graph does not compute its gradient");
  }

  // Follows y through cheap ops, to the edges by which the backward pass reads any of them.
  absl::Status FindLateUses() {
    for (size_t next = 0; next <= cheap_.size(); ++next) {
      for (const Edge* use : Uses({next ? cheap_[next - 1] : forward_})) {
        Node* reader = use->dst();
        if (KeepsItsInput(reader)) {
          return Refuse("its output is returned or stored, or goes into a cond or a loop");
        }
        if (!depths_.Has(reader)) return Refuse("recomputing another GELU needs its output");
        if (IsLate(reader)) {
          if (!SameDevice(reader, forward_)) return Refuse("another device reads its output");
          late_.push_back(use);
        } else if (IsCheap(use) && cheap_.size() < kMostCheapOps && !Contains(cheap_, reader)) {
          cheap_.push_back(reader);
        }
      }
    }
    return absl::OkStatus();
  }

  // Adds a cheap op to those that are copied, after the cheap ops that it reads.
  void MarkForCopying(Node* node) {
    if (!Contains(cheap_, node) || Contains(copied_, node)) return;
    for (Output input : Inputs(node)) MarkForCopying(input.node);
    copied_.push_back(node);
  }

  std::vector<Output> ReadAgain() const {
    std::vector<Output> tensors;
    for (Node* node : copied_) {
      tensors.push_back({node});
      for (Output input : Inputs(node)) tensors.push_back(input);
    }
    return tensors;
  }

  // The second y waits for the GELU's gradient, unless that needs y itself, as it does through a
  // normalization. Then it waits for the last input of y's first reader.
  absl::Status ChooseStart() {
    const BackwardOrder& before = facts_.Get<BackwardOrder>();
    const Node* first = late_[0]->dst();
    for (const Edge* use : late_)
      first = std::min<const Node*>(first, use->dst(), std::ref(before));
    start_ = {gradient_};
    if (!before(gradient_, first)) {
      start_ = LastInput(first);
      // With no layer in between, y would be freed only for a moment.
      if (!IsLayer(PathToLayer(start_.node).back()) || !before(start_.node, first)) {
        return Refuse("the backward pass reads its output before any other layer has run");
      }
    }
    Waits& waits = facts_.Get<Waits>();
    if (!absl::c_all_of(late_, [&](auto use) { return waits.Covers(use->dst(), start_.node); })) {
      return Refuse("a reader of its output would have to wait for a feed, a queue or a branch");
    }
    return absl::OkStatus();
  }

  // The deepest input of a node, which is likely to be the last that it has to wait for.
  Output LastInput(const Node* node) const {
    const Edge* last = *absl::c_max_element(node->in_edges(), [&](auto a, auto b) {
      return depths_.Of(a->src()) < depths_.Of(b->src());
    });
    return {last->src(), last->src_output()};
  }

  // Goes back from `node` by last inputs, as far as a layer or the depth of the GELU.
  Nodes PathToLayer(Node* node) const {
    Nodes path;
    for (; depths_.Of(node) > depths_.Of(forward_); node = LastInput(node).node) {
      path.push_back(node);
      if (IsLayer(node) || node->IsControlFlow()) break;
    }
    return path.empty() ? Nodes{forward_} : path;
  }

  // The two sides of the balance are in bytes per element of y.

  double Freed() const {
    absl::flat_hash_set<Node*> buffers;
    double freed = 0;
    for (const Edge* use : late_) {
      Node* node = use->src();
      while (SharesBuffer(node)) node = Input(node, 0).node;
      if (buffers.insert(node).second) freed += ElementSize({node});
    }
    return freed;
  }

  // The tensors that stay in memory for longer than they did.
  double Kept() const {
    absl::flat_hash_map<std::pair<Node*, int>, double> kept;
    const auto is_late = [&](const Edge* use) { return IsLate(use->dst()); };
    // The other operands of the copied ops are kept, unless the backward pass reads them anyway.
    for (Node* node : copied_) {
      for (Output x : Inputs(node)) {
        if (!Contains(copied_, x.node) && !x.node->IsConstant() &&
            absl::c_none_of(ElementUses(x), is_late)) {
          kept[{x.node, x.index}] = Size(x, node);
        }
      }
    }
    // A reader that has to wait holds on to the gradients that it reads. That costs nothing for
    // those on the way through the last layer to the start, which are there at that time anyway.
    Nodes on_the_way = PathToLayer(start_.node);
    on_the_way.push_back(LastInput(on_the_way.back()).node);
    for (const Edge* use : late_) {
      if (DependsOn(use->dst(), start_.node, depths_)) continue;
      for (Output x : Inputs(use->dst())) {
        if (IsLate(x.node) && !Contains(on_the_way, x.node)) {
          kept[{x.node, x.index}] = Size(x, use->dst());
        }
      }
    }
    double sum = 0;
    for (const auto& [tensor, size] : kept) sum += size;
    return sum;
  }

  // Where sizes are unknown, only the operands of elementwise ops have a bound.
  double Size(Output x, Node* reader) const {
    const bool is_shape_or_axis = tensorflow::DataTypeIsInteger(x.node->output_type(x.index));
    if (is_shape_or_axis) return 0;
    const Shapes& shapes = facts_.Get<Shapes>();
    const std::optional<double> count = shapes.Elements(x),
                                count_of_y = shapes.Elements({forward_});
    if (count && count_of_y) return ElementSize(x) * *count / std::max(*count_of_y, 1.0);
    if (!IsElementwise(reader)) return std::numeric_limits<double>::infinity();
    return shapes.IsBroadcast(x, {reader}) ? 0 : ElementSize(x);
  }

  static int ElementSize(Output x) {
    return tensorflow::DataTypeSize(x.node->output_type(x.index));
  }

  Facts& facts_;
  const Depths& depths_;
  Node *forward_, *gradient_ = nullptr;
  Nodes cheap_;                    // the cheap ops that follow y in the forward pass
  std::vector<const Edge*> late_;  // the backward pass's uses of y and of those ops
  Nodes copied_;                   // the GELU, and the cheap ops that lead to those uses
  Output start_ = {};              // what the second y waits for
};

}  // namespace tf_gelu::graph
