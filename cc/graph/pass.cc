// The graph pass. TensorFlow runs it on every graph before Grappler, and again after it.
//
// The rewrites are headers, because each source file that includes TensorFlow takes long to
// compile.
#include "cc/graph/fuse_bias.h"
#include "cc/graph/fuse_gate.h"
#include "cc/graph/layout_hints.h"
#include "cc/graph/recompute.h"
#include "cc/graph/replace_tags.h"
#include "cc/graph/sink_transposes.h"
#include "tensorflow/core/graph/algorithm.h"

namespace tf_gelu::graph {
namespace {

bool IsOurs(const Node* node) { return Find<Op>(kSignatures, node->type_string()).has_value(); }

bool IsReferenceVariable(const Node* node) {
  return absl::c_any_of(node->output_types(), tensorflow::IsRefType);
}

class BeforeGrappler : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const PassOptions& options) override {
    if (!options.graph || !options.device_set) return absl::OkStatus();
    Graph* graph = options.graph->get();
    // A function lists its results. A Session says what it fetches only when it runs, unless
    // it has been told to place the graph anew for each set of fetches.
    const bool pruned = options.session_options &&
                        options.session_options->config.graph_options().place_pruned_graph();
    absl::Status status = ReplaceTags(graph, options, options.is_function_graph || pruned);
    if (absl::c_any_of(graph->op_nodes(), IsOurs)) {
      AddLayoutHints(graph, options);
      CopyArgumentShapes(graph, kShapesAttribute, kDeclaredShapesAttribute);
    }
    if (options.flib_def) status.Update(ProtectTags(options.flib_def));
    tensorflow::FixupSourceAndSinkEdges(graph);
    return status;
  }
};

class AfterGrappler : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const PassOptions& options) override {
    if (!options.graph || !options.device_set) return absl::OkStatus();
    Graph* graph = options.graph->get();
    Shapes shapes(*graph);
    absl::Status status;
    const auto finish = [&](const absl::Status& rewrite) {
      status.Update(rewrite);
      tensorflow::FixupSourceAndSinkEdges(graph);
    };
    finish(RemoveLayoutHints(graph));
    // In tf.data and in Sessions, it is Grappler that inlines the functions that a graph calls.
    finish(ReplaceTags(graph, options, /*fetches_known=*/true));
    if (absl::c_none_of(graph->op_nodes(), IsOurs)) return status;
    CopyArgumentShapes(graph, kDeclaredShapesAttribute, kShapesAttribute);
    finish(SinkTransposes(graph));
    // The other rewrites read some tensors later than the graph did, and a reference variable of
    // TensorFlow 1 may have changed in place by then.
    if (absl::c_any_of(graph->op_nodes(), IsReferenceVariable)) return status;
    finish(FuseGates(graph, shapes));
    finish(FuseBiases(graph, shapes));
    finish(Recomputation(graph).Run());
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
