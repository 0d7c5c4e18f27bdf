// One OpKernel for all ops, forms and types: it checks shapes, finds buffers and makes a Call.
#include <atomic>

#include "cc/ops/attributes.h"
#include "cc/ops/devices.h"

namespace tf_gelu {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;

std::atomic<int64_t> calls[std::size(kSignatures)];

absl::Status CheckShapes(OpKernelContext* context, const Signature& op) {
  const TensorShape& shape = context->input(0).shape();
  const auto mismatch = [&](const char* need, int input) {
    return absl::InvalidArgumentError(
        absl::StrCat(op.name, " needs ", need, ", but received shapes ", shape.DebugString(),
                     " and ", context->input(input).shape().DebugString()));
  };
  for (int i = 1; i < op.inputs; ++i) {
    if (context->input(i).shape() != shape) return mismatch("operands of the same shape", i);
  }
  if (op.bias && (shape.dims() == 0 || context->input(op.inputs).shape() !=
                                           TensorShape{shape.dim_size(shape.dims() - 1)})) {
    return mismatch("a bias vector as long as the last axis", op.inputs);
  }
  return absl::OkStatus();
}

template <class Device>
class GeluKernel : public tensorflow::OpKernel {
 public:
  explicit GeluKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, Device::Usable(*context->device()));
    std::string form;
    OP_REQUIRES_OK(context, context->GetAttr("approximate", &form));
    // TensorFlow has checked the node against its schema.
    blank_.op = *Find<Op>(kSignatures, type_string());
    blank_.form = *Find<Form>(kFormNames, form);
    blank_.type = *Find<Type>(kDataTypes, input_type(0));
  }

  void Compute(OpKernelContext* context) override {
    Call call = blank_;
    const Signature& op = call.signature();
    OP_REQUIRES_OK(context, CheckShapes(context, op));
    const TensorShape& shape = context->input(0).shape();
    call.count = shape.num_elements();
    call.columns = op.bias ? context->input(op.inputs).NumElements() : 0;

    for (int i = 0; i < context->num_inputs(); ++i) call.in[i] = Bytes(context->input(i));
    Tensor* output;
    // An input that nothing else needs becomes an output. The bias is read again for every row.
    constexpr int kInputs[kMaxInputs] = {0, 1, 2};
    for (int i = 0; i < op.outputs; ++i) {
      OP_REQUIRES_OK(context, context->forward_input_or_allocate_output(
                                  absl::MakeSpan(kInputs, op.inputs), i, shape, &output));
      call.out[i] = Bytes(*output);
    }
    Tensor sums;
    if (op.bias_gradient) {
      OP_REQUIRES_OK(context, context->allocate_output(1, {call.columns}, &output));
      call.out[1] = Bytes(*output);
      OP_REQUIRES_OK(
          context, context->allocate_temp(tensorflow::DT_DOUBLE, {Device::SumCount(call)}, &sums));
      call.sums = static_cast<double*>(sums.data());
    }

    if (call.count > 0) calls[int(call.op)].fetch_add(1, std::memory_order_relaxed);
    OP_REQUIRES_OK(context, Device::Run(context, call));
  }

 private:
  static char* Bytes(const Tensor& tensor) { return static_cast<char*>(tensor.data()); }

  Call blank_{};
};

class RuntimeInfoKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    OP_REQUIRES_OK(context, Cpu::InstructionSet().status());
    context->set_output(0, Tensor(Cpu::InstructionSet()->name));
    Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(1, {std::size(calls)}, &output));
    std::copy(std::begin(calls), std::end(calls), output->flat<int64_t>().data());
  }
};

#define TF_GELU_REGISTER(device, Backend)                                            \
  REGISTER_KERNEL_BUILDER(Name("Gelu").Device(device), GeluKernel<Backend>);         \
  REGISTER_KERNEL_BUILDER(Name("GeluGrad").Device(device), GeluKernel<Backend>);     \
  REGISTER_KERNEL_BUILDER(Name("GeluGradGrad").Device(device), GeluKernel<Backend>); \
  REGISTER_KERNEL_BUILDER(Name("Geglu").Device(device), GeluKernel<Backend>);        \
  REGISTER_KERNEL_BUILDER(Name("GegluGrad").Device(device), GeluKernel<Backend>);    \
  REGISTER_KERNEL_BUILDER(Name("BiasGelu").Device(device), GeluKernel<Backend>);     \
  REGISTER_KERNEL_BUILDER(Name("BiasGeluGrad").Device(device), GeluKernel<Backend>)

TF_GELU_REGISTER(tensorflow::DEVICE_CPU, Cpu);
#ifdef TF_GELU_CUDA
TF_GELU_REGISTER(tensorflow::DEVICE_GPU, Gpu);
#endif
REGISTER_KERNEL_BUILDER(Name("GeluRuntimeInfo").Device(tensorflow::DEVICE_CPU), RuntimeInfoKernel);

}  // namespace
}  // namespace tf_gelu
