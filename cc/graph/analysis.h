// Facts about a whole graph, each worked out once and only if a rewrite asks for it.
#pragma once

#include <optional>

#include "absl/container/flat_hash_map.h"
#include "cc/graph/match.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/graph/control_flow.h"
#include "tensorflow/core/grappler/costs/graph_properties.h"
#include "tensorflow/core/grappler/grappler_item.h"

namespace tf_gelu::graph {

// A size is -1 if it is unknown. Unknown sizes that must be equal share a number below -1.
using Shape = std::vector<int64_t>;

// Static shapes, from Grappler. They go by node name, so a replacement inherits its original's.
class Shapes {
 public:
  Shapes(const Graph& graph, const tensorflow::FunctionLibraryDefinition* library)
      : graph_(graph), library_(library) {}

  // Empty for a scalar, and if the rank is unknown.
  Shape Of(Output tensor) {
    if (!properties_) Infer();
    Shape shape;
    const auto& outputs = properties_->GetOutputProperties(tensor.node->name());
    if (size_t(tensor.index) >= outputs.size()) return shape;
    for (const auto& dim : outputs[tensor.index].shape().dim()) shape.push_back(dim.size());
    return shape;
  }

  bool Equal(Output a, Output b) {
    const Shape shape = Of(a);
    if (!shape.empty() && shape == Of(b) && !absl::c_linear_search(shape, -1)) return true;
    // Grappler loses track of sizes in the Reshape that ends a tensordot.
    for (Output* tensor : {&a, &b}) {
      if (Is(tensor->node, {"BiasAdd"})) *tensor = Input(tensor->node, 0);
    }
    return Is(a.node, {"Reshape"}) && Is(b.node, {"Reshape"}) &&
           Input(a.node, 1) == Input(b.node, 1) && Equal(Input(a.node, 0), Input(b.node, 0));
  }

 private:
  void Infer() {
    graph_.ToGraphDef(&item_.graph);
    if (library_) *item_.graph.mutable_library() = library_->ToProto();
    properties_.emplace(item_);
    // If this fails, every shape is unknown.
    properties_
        ->InferStatically(/*assume_valid_feeds=*/false, /*aggressive_shape_inference=*/false,
                          /*include_tensor_values=*/false)
        .IgnoreError();
  }

  const Graph& graph_;
  const tensorflow::FunctionLibraryDefinition* library_;
  tensorflow::grappler::GrapplerItem item_;
  std::optional<tensorflow::grappler::GraphProperties> properties_;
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
  }

  // For each node id, the length of the longest path that leads to it. A node can depend only on
  // nodes of lesser depth, which is how rewrites rule out cycles without a search.
  std::vector<int> Depths() const {
    std::vector<int> depths(inputs_.size());
    for (int id : order_) {
      for (int input : inputs_[id]) depths[id] = std::max(depths[id], depths[input] + 1);
    }
    return depths;
  }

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
