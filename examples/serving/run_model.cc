// Runs the SavedModel from export.py through TensorFlow's C API, and fails unless it ran on
// tf_gelu's kernels. They are either linked into this program or loaded from LIBRARY.
// Usage: run_model SAVED_MODEL [LIBRARY]
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "tensorflow/c/c_api.h"

namespace {

[[noreturn]] void Fail(const char* problem, const char* detail) {
  std::fprintf(stderr, "%s: %s\n", problem, detail);
  std::exit(1);
}

void Check(const TF_Status* status, const char* problem) {
  if (TF_GetCode(status) != TF_OK) Fail(problem, TF_Message(status));
}

// `saved_model_cli show --dir FOLDER --all` lists the names of a model's inputs and outputs.
TF_Output FindTensor(TF_Graph* graph, const char* name) {
  TF_Operation* operation = TF_GraphOperationByName(graph, name);
  if (!operation) Fail("The model has no node of this name", name);
  return {operation, 0};
}

std::vector<float> Predict(TF_Session* session, TF_Graph* graph, const std::vector<float>& x,
                           TF_Status* status) {
  const TF_Output input = FindTensor(graph, "serving_default_x");
  const TF_Output output = FindTensor(graph, "PartitionedCall");
  const int64_t size = x.size();
  TF_Tensor* argument = TF_AllocateTensor(TF_FLOAT, &size, 1, size * sizeof(float));
  std::copy(x.begin(), x.end(), static_cast<float*>(TF_TensorData(argument)));
  TF_Tensor* result;
  TF_SessionRun(session, nullptr, &input, &argument, 1, &output, &result, 1, nullptr, 0, nullptr,
                status);
  Check(status, "The model failed");
  const auto* values = static_cast<const float*>(TF_TensorData(result));
  std::vector<float> y(values, values + TF_TensorElementCount(result));
  TF_DeleteTensor(argument);
  TF_DeleteTensor(result);
  return y;
}

// Output 1 of the op GeluRuntimeInfo says how often each kernel has run in this process.
int64_t CountKernelRuns(TF_Session* session, TF_Graph* graph, TF_Status* status) {
  const TF_Output calls = {
      TF_FinishOperation(TF_NewOperation(graph, "GeluRuntimeInfo", "runtime_info"), status), 1};
  Check(status, "tf_gelu is neither linked nor loaded");
  TF_Tensor* result;
  TF_SessionRun(session, nullptr, nullptr, nullptr, 0, &calls, &result, 1, nullptr, 0, nullptr,
                status);
  Check(status, "GeluRuntimeInfo failed");
  const auto* counts = static_cast<const int64_t*>(TF_TensorData(result));
  const int64_t total = std::accumulate(counts, counts + TF_TensorElementCount(result), int64_t{0});
  TF_DeleteTensor(result);
  return total;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) Fail("Usage", "run_model SAVED_MODEL [LIBRARY]");
  TF_Status* status = TF_NewStatus();
  if (argc == 3) {
    TF_LoadLibrary(argv[2], status);  // before the model, so that the graph pass sees it
    Check(status, "The library did not load");
  }

  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  const char* tag = "serve";
  TF_Session* session =
      TF_LoadSessionFromSavedModel(options, nullptr, argv[1], &tag, 1, graph, nullptr, status);
  Check(status, "The model did not load");

  const std::vector<float> x = {-1, 0, 1};
  const std::vector<float> y = Predict(session, graph, x, status);
  for (size_t i = 0; i < x.size(); ++i) std::printf("gelu(%g) = %.6f\n", x[i], y.at(i));
  const int64_t runs = CountKernelRuns(session, graph, status);
  std::printf("kernel runs: %lld\n", static_cast<long long>(runs));

  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteStatus(status);
  return runs > 0 ? 0 : 1;
}
