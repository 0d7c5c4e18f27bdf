// Reports each decision of a rewrite: in the log, and to tf_gelu.explain().
#pragma once

#include <fstream>
#include <thread>

#include "cc/graph/tag.h"

namespace tf_gelu::graph {

// TF_CPP_VMODULE=decisions=1 turns the log on. `why_not` is empty if the rewrite goes ahead.
inline void Report(std::string_view rewrite, const Node* node, std::string_view why_not) {
  VLOG(1) << "tf_gelu " << rewrite << " at " << node->name() << ": "
          << (why_not.empty() ? "yes" : "no, because ") << why_not;
  const char* path = std::getenv("TF_GELU_DECISIONS");
  if (!path || node->num_outputs() == 0) return;
  const auto text = [&](const char* attribute) {
    return GetNodeAttrString(node->attrs(), attribute);
  };
  const size_t thread = std::hash<std::thread::id>{}(std::this_thread::get_id());
  // One write for the whole line, since other threads may append to the file too.
  std::ofstream(path, std::ios::app)
      << absl::StrCat(thread, "\t", rewrite, "\t", node->name(), "\t", text(kOpAttribute), "\t",
                      text(kFormAttribute), "\t", node->output_type(0), "\t", why_not, "\n");
}

}  // namespace tf_gelu::graph
