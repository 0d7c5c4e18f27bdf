// Facts about a whole graph, each worked out once and only if a rewrite asks for it.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "cc/graph/match.h"
#include "tensorflow/core/common_runtime/shape_refiner.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/control_flow.h"

namespace tf_gelu::graph {

// Each node comes after its inputs, other than those that come back around a loop.
inline Nodes TopologicalOrder(const Graph& graph) {
  Nodes order;
  tensorflow::GetReversePostOrder(graph, &order, {},
                                  [](const Edge& edge) { return !edge.src()->IsNextIteration(); });
  return order;
}

// An unknown size is a negative number. Sizes that must be equal have the same one.
using Shape = std::vector<int64_t>;

// Grappler's layout optimizer overwrites the shapes of a function's arguments with those that it
// has inferred. So the declared ones wait in an attribute of ours while Grappler runs.
inline constexpr char kShapesAttribute[] = "_output_shapes";
inline constexpr char kDeclaredShapesAttribute[] = "_tf_gelu_declared_shapes";

inline void CopyArgumentShapes(Graph* graph, const char* from, const char* to) {
  for (Node* node : graph->op_nodes()) {
    if (!node->IsArg()) continue;
    node->ClearAttr(to);
    const tensorflow::AttrValue* shapes = node->attrs().Find(from);
    if (shapes) node->AddAttr(to, tensorflow::AttrValue(*shapes));
  }
}

// Static shapes. They go by node name, so a replacement inherits its original's.
//
// Each is inferred from the node's inputs alone. Grappler's own inference also reasons backward,
// from branches that may never run, and so takes shapes for equal that need not be.
class Shapes {
 public:
  explicit Shapes(const Graph& graph) : graph_(graph) {}

  // Empty for a scalar, and if the rank is unknown.
  Shape Of(Output tensor) {
    if (shapes_.empty()) Infer();
    const std::vector<Shape>& outputs = shapes_[tensor.node->name()];
    return size_t(tensor.index) < outputs.size() ? outputs[tensor.index] : Shape{};
  }

  bool Equal(Output a, Output b) {
    const Shape shape = Of(a);
    if (!shape.empty() && shape == Of(b)) return true;
    // Inference loses track of sizes in the Reshape that ends a tensordot.
    for (Output* tensor : {&a, &b}) {
      if (Is(tensor->node, {"BiasAdd"})) *tensor = Input(tensor->node, 0);
    }
    return Is(a.node, {"Reshape"}) && Is(b.node, {"Reshape"}) &&
           Input(a.node, 1) == Input(b.node, 1) && Equal(Input(a.node, 0), Input(b.node, 0));
  }

 private:
  void Infer() {
    tensorflow::ShapeRefiner refiner(graph_.versions(), graph_.op_registry());
    refiner.set_require_shape_inference_fns(false);
    refiner.set_disable_constant_propagation(true);  // Grappler has folded what it can
    absl::flat_hash_map<size_t, int64_t> unknown_sizes;
    for (Node* node : TopologicalOrder(graph_)) {
      if (!refiner.AddNode(node).ok()) continue;
      auto* context = refiner.GetContext(node);
      for (int output = 0; output < context->num_outputs(); ++output) {
        Shape& shape = shapes_[node->name()].emplace_back();
        for (int axis = 0; axis < context->Rank(context->output(output)); ++axis) {
          const auto size = context->Dim(context->output(output), axis);
          const int64_t next = -1 - int64_t(unknown_sizes.size());
          shape.push_back(context->ValueKnown(size)
                              ? context->Value(size)
                              : unknown_sizes.emplace(size.Handle(), next).first->second);
        }
      }
    }
  }

  const Graph& graph_;
  absl::flat_hash_map<std::string, std::vector<Shape>> shapes_;
};

// Which nodes may depend on which. A loop counts as a single iteration, all of which comes before
// any of the loop's results.
class Dependencies {
 public:
  explicit Dependencies(const Graph& graph) : inputs_(graph.num_node_ids()) {
    std::vector<tensorflow::ControlFlowInfo> frames;
    tensorflow::BuildControlFlowInfo(&graph, &frames).IgnoreError();  // the executor reports it
    frames.resize(graph.num_node_ids());
    absl::flat_hash_map<std::string, int> loop_ends;  // an extra entry in inputs_ for each loop
    for (const Node* node : graph.nodes()) {
      for (const Node* input : node->in_nodes()) {
        if (!input->IsNextIteration()) inputs_[node->id()].push_back(input->id());
      }
      if (!node->IsExit() && !node->IsNextIteration()) continue;
      const auto [end, is_new] = loop_ends.emplace(frames[node->id()].frame_name, inputs_.size());
      if (is_new) inputs_.emplace_back();
      if (node->IsExit()) inputs_[node->id()].push_back(end->second);
      if (node->IsNextIteration()) inputs_[end->second].push_back(node->id());
    }
    Sort();
    depths_.resize(inputs_.size());
    for (int id : order_) {
      for (int input : inputs_[id]) depths_[id] = std::max(depths_[id], depths_[input] + 1);
    }
  }

  // For each node id, the length of the longest path that leads to it. A node can depend only on
  // nodes of lesser depth, which is how rewrites rule out cycles without a search.
  const std::vector<int>& depths() const { return depths_; }

  // For each node id, the least of `values` over that node and all that depend on it.
  std::vector<int> LeastDownstream(std::vector<int> values) const {
    for (auto id = order_.rbegin(); id != order_.rend(); ++id) {
      for (int input : inputs_[*id]) values[input] = std::min(values[input], values[*id]);
    }
    return values;
  }

 private:
  // Kahn's topological sort, from the last nodes back.
  void Sort() {
    std::vector<int> readers(inputs_.size());
    for (const std::vector<int>& inputs : inputs_) {
      for (int input : inputs) ++readers[input];
    }
    for (size_t id = 0; id < readers.size(); ++id) {
      if (readers[id] == 0) order_.push_back(id);
    }
    for (size_t next = 0; next < order_.size(); ++next) {
      for (int input : inputs_[order_[next]]) {
        if (--readers[input] == 0) order_.push_back(input);
      }
    }
    absl::c_reverse(order_);
  }

  std::vector<std::vector<int>> inputs_;
  std::vector<int> order_;
  std::vector<int> depths_;
};

// A number for each node, such as its depth. A node that was added later starts at 0.
class NodeNumbers {
 public:
  explicit NodeNumbers(std::vector<int> by_id, const Graph& graph) : by_id_(std::move(by_id)) {
    by_id_.resize(graph.num_node_ids());
  }
  int Of(const Node* node) const {
    return size_t(node->id()) < by_id_.size() ? by_id_[node->id()] : 0;
  }
  void Set(const Node* node, int number) {
    by_id_.resize(std::max<size_t>(by_id_.size(), node->id() + 1));
    by_id_[node->id()] = number;
  }

 private:
  std::vector<int> by_id_;
};

}  // namespace tf_gelu::graph
