// A simulated CUDA device for the CPU build of torch: what torch and simcuda/library.py call.
//
// The headers are parts of this one translation unit, so that torch's own headers are compiled only once.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "copies.h"
#include "kernels.h"
#include "streams.h"

using namespace simcuda;

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count(); }
  bool hasCUDA() const override { return device_count(); }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context(device); }
  DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex current_device() const override { return simcuda::current_device; }
  DeviceIndex getCurrentDevice() const override { return simcuda::current_device; }
  bool isPinnedPtr(const void* address) const override { return simcuda::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return default_generators[device < 0 ? simcuda::current_device : device];
  }
  Generator getNewGenerator(DeviceIndex device) const override {
    auto made = make_generator<DeviceGenerator>(device);
    if (default_generators.size() < MOST_DEVICES) {
      default_generators.push_back(made);
    }
    return made;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace simcuda {

void register_own_kernels(torch::Library& aten) {
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize_);
  aten.impl("copy_", copy_);
  aten.impl("set_.source_Storage_storage_offset", set_);
  aten.impl("set_.source_Storage", [](Tensor& t, c10::Storage storage) -> Tensor& {
    int64_t length = storage.nbytes() / t.element_size();
    return set_(t, storage, 0, {length}, {});
  });
  aten.impl("set_.source_Tensor", [](Tensor& t, const Tensor& from) -> Tensor& {
    return set_(t, from.storage(), from.storage_offset(), from.sizes(), from.strides());
  });
  aten.impl("record_stream", [](Tensor& t, c10::Stream stream) {
    Guard().recordDataPtrOnStream(t.storage().data_ptr(), stream);
  });
}

void register_cpu_kernels(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    }
    bool is_foreach = name.name.starts_with("aten::_foreach_") && !name.overload_name.ends_with("out") &&
                      op->schema().arguments()[0].type()->kind() == c10::TypeKind::ListType;
    if (is_foreach) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_foreach>());
    } else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
}

// torch.ops.simcuda, for the parts of the simulation that are in Python.
void register_operators(torch::Library& own) {
  own.def("on_host", [](const Tensor& t, bool write, std::string op) {
    auto host = on_host(t, launch(t.device().index()), write, op);
    report_races();
    return host;
  });
  own.def("resize_storage", [](const Tensor& t, int64_t size) { resize_storage(t.storage(), size); });
}

// The codes of cudaError_t.
constexpr int SUCCESS = 0, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713;

}  // namespace simcuda

extern "C" {

void sim_install(void (*report)(const char*)) {
  world.report = report;
  c10::SetAllocator(CUDA, &device_memory);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  register_own_kernels(aten);
  register_cpu_kernels(aten);
  register_operators(*new torch::Library(torch::Library::DEF, "simcuda", std::nullopt, __FILE__, __LINE__));
}

int sim_register(char* address, size_t size) {
  Locked _(world.lock);
  use_context(current_device);
  if (simcuda::is_pinned(address) || simcuda::is_pinned(address + size - 1)) {
    return ALREADY_REGISTERED;
  }
  world.pinned[address] = size;
  count("registrations");
  return SUCCESS;
}

int sim_unregister(char* address) {
  host_waits_for_all("wait cudaHostUnregister");
  Locked _(world.lock);
  return world.pinned.erase(address) ? SUCCESS : NOT_REGISTERED;
}

// Returns the device that was current. A negative `next` changes nothing.
int sim_device(int next) { return next < 0 ? current_device : std::exchange(current_device, next); }

int sim_device_count() { return device_count(); }

bool sim_has_context(int device) { return has_context(device); }

void sim_set_capacity(int64_t bytes) {
  Locked _(world.lock);
  world.capacity = bytes;
}

void sim_reset_max_allocated() {
  Locked _(world.lock);
  world.counts["max allocated"] = world.allocated;
}

void sim_reset_peaks() {
  Locked _(world.lock);
  world.counts["peak device bytes"] = world.allocated;
  world.counts["peak copies in flight"] = world.copies.size();
}

// One line of `name=value` for each counter.
const char* sim_counts() {
  thread_local std::string text;
  Locked _(world.lock);
  text = c10::str("device bytes=", world.allocated, "\ncapacity=", world.capacity, "\n");
  for (auto& [name, value] : world.counts) {
    text += c10::str(name, "=", value, "\n");
  }
  return text.c_str();
}

}  // extern "C"
