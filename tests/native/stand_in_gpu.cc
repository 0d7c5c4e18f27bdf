// A device of type GPU that computes on the host, so that tests can see where TensorFlow places
// work on a machine whose GPU tf_gelu cannot serve. It runs the CPU's kernel of every stock op.
#define EIGEN_USE_THREADS
#include <cstring>

#include "absl/strings/match.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/public/version.h"

namespace tensorflow {
namespace {

constexpr int kPriority = 1000;  // above TensorFlow's own GPU factory and kernels

class HostCopies : public DeviceContext {
  static void Copy(const Tensor* from, Tensor* to, const StatusCallback& done) {
    std::memcpy(to->data(), from->data(), from->TotalBytes());
    done(absl::OkStatus());
  }
  void CopyCPUTensorToDevice(const Tensor* from, Device*, Tensor* to, StatusCallback done,
                             bool) const override {
    Copy(from, to, done);
  }
  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view, Device*, Tensor* to,
                             StatusCallback done) override {
    Copy(from, to, done);
  }
};

class StandIn : public LocalDevice {
 public:
  StandIn(const SessionOptions& options, const std::string& name)
      : LocalDevice(options, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(1 << 30), {})) {
    info_.default_context = new HostCopies;
    set_tensorflow_accelerator_device_info(&info_);
  }
  absl::Status Sync() override { return absl::OkStatus(); }
  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status MakeTensorFromProto(const TensorProto& proto, const AllocatorAttributes,
                                   Tensor* tensor) override {
    return tensor->FromProto(proto) ? absl::OkStatus() : absl::InvalidArgumentError("bad tensor");
  }

 private:
  AcceleratorDeviceInfo info_;
};

class Factory : public DeviceFactory {
  absl::Status ListPhysicalDevices(std::vector<std::string>* devices) override {
    devices->push_back("/physical_device:GPU:0");
    return absl::OkStatus();
  }
  absl::Status CreateDevices(const SessionOptions& options, const std::string& prefix,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    devices->push_back(std::make_unique<StandIn>(options, prefix + "/device:GPU:0"));
    return absl::OkStatus();
  }
};

class CpuKernel : public OpKernel {
 public:
  explicit CpuKernel(OpKernelConstruction* context) : OpKernel(context) {
    absl::Status status;
    kernel_ = CreateOpKernel(DEVICE_CPU, context->device(), cpu_allocator(), def(),
                             TF_GRAPH_DEF_VERSION, &status);
    OP_REQUIRES_OK(context, status);
  }
  void Compute(OpKernelContext* context) override { kernel_->Compute(context); }

 private:
  std::unique_ptr<OpKernel> kernel_;
};

const bool kRegistered = [] {
  DeviceFactory::Register(DEVICE_GPU, std::make_unique<Factory>(), kPriority, false);
  const KernelList kernels = GetAllRegisteredKernels();
  for (const KernelDef& cpu : kernels.kernel()) {
    const OpDef* op;
    if (cpu.device_type() != DEVICE_CPU || cpu.op()[0] == '_' || cpu.op() == "Const" ||
        absl::StrContains(cpu.op(), "Call") ||
        !OpRegistry::Global()->LookUpOpDef(cpu.op(), &op).ok() || op->is_stateful()) {
      continue;  // these need no arithmetic, and TensorFlow has them for any device
    }
    auto* gpu = new KernelDef(cpu);
    gpu->set_device_type(DEVICE_GPU);
    gpu->set_priority(cpu.priority() + kPriority);
    kernel_factory::OpKernelRegistrar(
        gpu, "CpuKernel", [](OpKernelConstruction* c) -> OpKernel* { return new CpuKernel(c); });
  }
  return true;
}();

}  // namespace
}  // namespace tensorflow
