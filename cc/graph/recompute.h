// The rewrite that keeps one tensor per GELU for the backward pass, and not two.
//
// The gradient of y = gelu(x) needs x, and the gradient of the next layer's weights needs y. So y
// is freed after the forward pass, and the same op computes it again once the gradient has run.
// Nothing else needs x by then, so the second y takes over its buffer.
#pragma once

#include <limits>

#include "cc/graph/analysis.h"
#include "cc/graph/match.h"

namespace tf_gelu::graph {

class Recomputation {
 public:
  explicit Recomputation(Graph* graph) : Recomputation(graph, Dependencies(*graph)) {}

  absl::Status Run() {
    return ForEachNode(graph_, [&](Node* node) {
      Node* gradient = Is(node, {"Gelu", "BiasGelu", "Geglu"}) ? GradientOf(node) : nullptr;
      std::vector<const Edge*> late;
      if (!gradient || !FindLateUses(node, node, gradient, late) || late.empty()) {
        return absl::OkStatus();
      }
      absl::flat_hash_map<Node*, Node*> copies = {{node, Copy(node)}};
      Order(gradient, {copies[node]});
      // The backward pass goes on only after the copy. Running ahead, it would allocate the next
      // gradient while x is still waiting for the weight gradient.
      Nodes readers;
      for (const Edge* use : Uses({gradient})) {
        if (!use->dst()->IsControlFlow()) readers.push_back(use->dst());
      }
      Order(copies[node], readers);
      for (const Edge* use : late) MoveUse(graph_, use, {CopyViews(use->src(), copies)});
      Nodes originals;
      for (const auto& [original, copy] : copies) originals.push_back(original);
      RemoveUnused(graph_, originals);
      return absl::OkStatus();
    });
  }

 private:
  Recomputation(Graph* graph, const Dependencies& dependencies)
      : graph_(graph),
        depths_(dependencies.depths(), *graph),
        first_gradient_(dependencies.LeastDownstream(GradientDepths(*graph, dependencies)),
                        *graph) {}

  // The depth of each gradient op, and infinity for all other nodes.
  static std::vector<int> GradientDepths(const Graph& graph, const Dependencies& dependencies) {
    std::vector<int> depths(dependencies.depths().size(), std::numeric_limits<int>::max());
    for (const Node* node : graph.op_nodes()) {
      if (IsGradient(node)) depths[node->id()] = dependencies.depths()[node->id()];
    }
    return depths;
  }

  static bool IsGradient(const Node* node) {
    return Is(node, {"GeluGrad", "BiasGeluGrad", "GegluGrad"});
  }

  // The ops that Keras puts between layers. They are cheap, so they are computed again too.
  static bool IsView(const Edge* use) {
    return use->dst_input() == 0 &&
           Is(use->dst(), {"Identity", "Reshape", "ExpandDims", "Squeeze", "Cast", "Transpose"});
  }

  // A gradient op that keeps all the operands of `node` alive, and runs after it.
  Node* GradientOf(const Node* node) {
    const std::vector<Output> operands = Inputs(node);
    for (const Edge* use : Uses(operands[0])) {
      Node* gradient = use->dst();
      if (IsGradient(gradient) && SameDevice(gradient, node) &&
          depths_.Of(gradient) > depths_.Of(node)) {
        const std::vector<Output> inputs = Inputs(gradient);
        if (absl::c_search(inputs, operands) == inputs.begin() + 1) return gradient;
      }
    }
    return nullptr;
  }

  // Collects the uses of `tensor`, and of views of it, in the backward pass. Returns false if one
  // of them cannot wait for the gradient, since the first y would then stay in memory all the same.
  bool FindLateUses(Node* tensor, const Node* forward, const Node* gradient,
                    std::vector<const Edge*>& late) {
    const int turning_point = (depths_.Of(forward) + depths_.Of(gradient)) / 2;
    for (const Edge* use : Uses({tensor})) {
      Node* reader = use->dst();
      if (reader->IsRetval() || reader->IsControlFlow() || reader->op_def().is_stateful())
        return false;
      if (depths_.Of(reader) > turning_point) {
        if (first_gradient_.Of(reader) <= depths_.Of(gradient) || !SameDevice(reader, forward))
          return false;
        if (!ShareUpstream(reader, gradient, depths_.Of(forward))) return false;
        late.push_back(use);
      } else if (IsView(use) && !FindLateUses(reader, forward, gradient, late)) {
        return false;
      }
    }
    return true;
  }

  // Whether `reader` and `gradient` both follow closely from one tensor of the backward pass, as a
  // layer's two gradients do. Otherwise the gradient might wait for the reader in a way that no
  // edge shows, such as through a queue or the client of a Session.
  bool ShareUpstream(const Node* reader, const Node* gradient, int forward_depth) const {
    const std::vector<const Node*> upstream = NearAncestors(gradient, forward_depth);
    const std::vector<const Node*> of_reader = NearAncestors(reader, forward_depth);
    for (const Node* node : upstream) {
      if (absl::c_linear_search(of_reader, node)) return true;
      if (node->op_def().is_stateful() && !Is(node, {"ReadVariableOp"})) return false;
    }
    return false;
  }

  // The nearest few nodes that `node` takes data from and that lie deeper than `depth`.
  std::vector<const Node*> NearAncestors(const Node* node, int depth) const {
    std::vector<const Node*> nodes = {node};
    for (size_t next = 0; next < nodes.size() && nodes.size() < 16; ++next) {
      for (Output input : Inputs(nodes[next])) {
        if (depths_.Of(input.node) > depth) nodes.push_back(input.node);
      }
    }
    return nodes;
  }

  // Makes `later` wait for `first`. Unlike a plain control edge, a ControlTrigger passes no
  // deadness on.
  void Order(Node* first, const Nodes& later) {
    NodeBuilder builder(NameAfter(graph_, first), "ControlTrigger");
    Node* trigger =
        *AddNode(graph_, builder.ControlInput(first), {}, first);  // it takes no attributes
    for (Node* node : later) graph_->AddControlEdge(trigger, node);
  }

  Node* Copy(const Node* node) {
    Node* copy = graph_->CopyNode(node);
    copy->set_name(NameAfter(graph_, node));
    for (const Edge* edge : node->in_edges()) {
      graph_->AddEdge(edge->src(), edge->src_output(), copy, edge->dst_input());
    }
    return copy;
  }

  // The copy of a view, and with it of the views between that and the op that was copied first.
  Node* CopyViews(Node* view, absl::flat_hash_map<Node*, Node*>& copies) {
    if (!copies.contains(view)) {
      Node* copy = Copy(view);
      SetInput(graph_, copy, 0, {CopyViews(Input(view, 0).node, copies)});
      copies[view] = copy;
    }
    return copies[view];
  }

  Graph* graph_;
  NodeNumbers depths_;
  // For each node, the least depth of a gradient op that depends on it. A node is made to wait only
  // for a gradient of lesser depth than that, so no number of such waits can form a cycle.
  NodeNumbers first_gradient_;
};

}  // namespace tf_gelu::graph
