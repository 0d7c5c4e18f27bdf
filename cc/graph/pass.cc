// The graph pass. TensorFlow runs it on every graph before Grappler, and again after it.
//
// The rewrites are headers, because each source file that includes TensorFlow takes long to
// compile.
#include "cc/graph/replace_tags.h"
#include "tensorflow/core/graph/algorithm.h"

namespace tf_gelu::graph {
namespace {

class BeforeGrappler : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const PassOptions& options) override {
    if (!options.graph || !options.device_set) return absl::OkStatus();
    Graph* graph = options.graph->get();
    // A function lists its results. A Session says what it fetches only when it runs.
    absl::Status status = ReplaceTags(graph, options, options.is_function_graph);
    if (options.flib_def) status.Update(ProtectTags(options.flib_def));
    tensorflow::FixupSourceAndSinkEdges(graph);
    return status;
  }
};

// In tf.data and in Sessions, it is Grappler that inlines the functions that a graph calls.
class AfterGrappler : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const PassOptions& options) override {
    if (!options.graph || !options.device_set) return absl::OkStatus();
    Graph* graph = options.graph->get();
    const absl::Status status = ReplaceTags(graph, options, /*fetches_known=*/true);
    tensorflow::FixupSourceAndSinkEdges(graph);
    return status;
  }
};

}  // namespace
}  // namespace tf_gelu::graph

namespace tensorflow {
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_PLACEMENT, 0, tf_gelu::graph::BeforeGrappler);
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0,
                      tf_gelu::graph::AfterGrappler);
}  // namespace tensorflow
