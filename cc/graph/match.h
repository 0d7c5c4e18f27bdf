// Small questions about nodes, which the rewrites match their patterns with.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "cc/graph/edit.h"
#include "tensorflow/core/framework/tensor.h"

namespace tf_gelu::graph {

inline bool Is(const Node* node, std::initializer_list<std::string_view> ops) {
  return absl::c_linear_search(ops, node->type_string());
}

// The `approximate` of one of our ops.
inline std::string FormOf(const Node* node) {
  return tensorflow::GetNodeAttrString(node->attrs(), "approximate");
}

inline bool SameDevice(const Node* a, const Node* b) {
  return a->assigned_device_name() == b->assigned_device_name();
}

inline bool ChannelsLast(const Node* node) {
  return tensorflow::GetNodeAttrString(node->attrs(), "data_format") != "NCHW";
}

inline bool ReadsOnlyShape(const Edge* use) { return Is(use->dst(), {"Shape", "ShapeN", "Size"}); }

// The edges that read the elements of a tensor.
inline std::vector<const Edge*> ElementUses(Output tensor) {
  std::vector<const Edge*> uses = Uses(tensor);
  uses.erase(std::remove_if(uses.begin(), uses.end(), ReadsOnlyShape), uses.end());
  return uses;
}

inline bool HasControlOutputs(const Node* node) {
  return absl::c_any_of(node->out_edges(), IsControlDependency);
}

// The elements of a constant tensor of integers.
inline std::optional<std::vector<int64_t>> Integers(Output tensor) {
  tensorflow::Tensor value;
  if (!tensor.node->IsConstant() || !GetNodeAttr(tensor.node->attrs(), "value", &value).ok()) {
    return std::nullopt;
  }
  std::vector<int64_t> integers;
  for (int64_t i = 0; i < value.NumElements(); ++i) {
    const bool wide = value.dtype() == tensorflow::DT_INT64;
    integers.push_back(wide ? value.flat<int64_t>()(i) : value.flat<int32_t>()(i));
  }
  return integers;
}

}  // namespace tf_gelu::graph
