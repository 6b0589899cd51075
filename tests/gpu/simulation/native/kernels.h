// Every other operator is the CPU's. It runs at once on the device's memory, and counts as one launch.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"

namespace simcuda {

const c10::DispatchKeySet ON_CPU(c10::DispatchKey::CPU);

// The host needs these operators' results, or the size of them.
const std::set<std::string> WAITING = {"aten::nonzero", "aten::masked_select", "aten::_unique2",
                                       "aten::equal", "aten::_local_scalar_dense"};

bool is_written(const c10::Argument& argument) {
  const auto* alias = argument.alias_info();
  return alias &&
         (alias->isWrite() || (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
}

bool is_view(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && schema.returns()[0].alias_info() &&
         !schema.returns()[0].alias_info()->isWrite();
}

std::optional<c10::Device> common_device(c10::ArrayRef<c10::IValue> arguments, const std::string& name) {
  std::optional<c10::Device> device;
  for (const auto& argument : arguments) {
    argument.visit([&](const c10::IValue& value) {
      if (value.isDevice() && value.toDevice().is_cuda() && !device) {
        device = value.toDevice().has_index() ? value.toDevice() : c10::Device(CUDA, current_device);
      }
      if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) {
        auto found = value.toTensor().device();
        TORCH_CHECK(!device || *device == found, "Expected all tensors to be on the same device, but found ",
                    *device, " and ", found, " in ", name);
        device = found;
      }
      return false;
    });
  }
  return device;
}

// One launch: turns its arguments into the CPU's, and its results into the device's.
struct Kernel {
  std::string name;
  StreamId stream = launch(current_device);
  std::vector<std::pair<Tensor, Tensor>> lent;  // Each device tensor, with the CPU's view of it.
  at::Generator generator = default_generators[current_device];

  Tensor lend_tensor(const Tensor& t, bool write, bool may_be_host_scalar) {
    if (!t.defined()) {
      return t;
    }
    if (!t.is_cuda()) {
      TORCH_CHECK(may_be_host_scalar && !write && !t.dim(),
                  "Expected all tensors to be on the same device, but found cuda:", current_device,
                  " and cpu in ", name);
      return t;
    }
    auto host = on_host(t, stream, write, name);
    for (auto& [outer, inner] : lent) {
      if (outer.is_same(t)) {
        return inner;
      }
    }
    return lent.emplace_back(t, host).second;
  }

  void lend(c10::IValue& value, bool write) {
    if (value.isTensor()) {
      value = lend_tensor(value.toTensor(), write, true);
    } else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) {
        list.push_back(lend_tensor(t, write, false));
      }
      value = list;
    } else if (value.isOptionalTensorList()) {  // Indices, which may be on the host.
      c10::List<std::optional<Tensor>> list;
      for (const auto& t : value.toOptionalTensorVector()) {
        list.push_back(t && t->defined() && t->is_cuda() ? std::optional(lend_tensor(*t, write, true)) : t);
      }
      value = list;
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
  }

  // A kernel may resize an out= tensor.
  void follow_resizes() {
    for (auto& [outer, inner] : lent) {
      if (outer.sizes() != inner.sizes()) {
        reshape(outer, inner.sizes(), inner.strides());
        on_host(outer, stream, true, name).copy_(inner);
      }
    }
  }

  Tensor take_tensor(const Tensor& t) {
    if (!t.defined()) {
      return t;
    }
    for (auto& [outer, inner] : lent) {
      if (inner.is_same(t)) {
        return outer;
      }
    }
    auto result = empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, {}, {});
    if (t.numel()) {
      memcpy(on_host(result, stream, true, name).mutable_data_ptr(), t.const_data_ptr(),
             result.storage().nbytes());
    }
    return result;
  }

  void take(c10::IValue& value) {
    if (value.isTensor()) {
      value = take_tensor(value.toTensor());
    } else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) {
        list.push_back(take_tensor(t));
      }
      value = list;
    }
  }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  if (is_view(schema)) {
    return op.redispatchBoxed(ON_CPU, stack);  // It reads no memory.
  }
  const auto& arguments = schema.arguments();
  OnDevice device(common_device(torch::jit::last(*stack, arguments.size()), schema.name()));
  at::AutoDispatchBelowADInplaceOrView below;
  Kernel kernel{schema.name()};
  count("kernels");
  for (size_t i = 0; i < arguments.size(); i++) {
    kernel.lend(torch::jit::peek(*stack, i, arguments.size()), is_written(arguments[i]));
  }
  {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      drawing.emplace(kernel.generator);
    }
    op.redispatchBoxed(ON_CPU, stack);
  }
  kernel.follow_resizes();
  for (size_t i = 0; i < schema.returns().size(); i++) {
    kernel.take(torch::jit::peek(*stack, i, schema.returns().size()));
  }
  if (WAITING.count(schema.name())) {
    host_waits(clock_of(kernel.stream), "wait " + schema.name());
  }
  report_races();
}

bool are_alike(const std::vector<Tensor>& list, const std::vector<Tensor>& first, bool may_convert) {
  if (list.size() != first.size()) {
    return false;
  }
  for (size_t i = 0; i < list.size(); i++) {
    const Tensor& t = list[i];
    bool same_kind = t.is_cuda() && t.device() == first[0].device() &&
                     t.dtype() == (may_convert ? list : first)[0].dtype();
    if (!same_kind || !t.is_non_overlapping_and_dense() || t.sizes() != first[i].sizes() ||
        t.strides() != first[i].strides()) {
      return false;
    }
  }
  return true;
}

// CUDA runs a _foreach_ operator as one kernel if its tensors are alike, and as one for each otherwise.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  auto values = torch::jit::last(*stack, arguments.size());
  auto first = values[0].toTensorVector();
  bool alike = true;
  std::vector<Tensor> written;
  for (size_t i = 0; i < values.size(); i++) {
    if (values[i].isTensor()) {
      alike &= values[i].toTensor().is_cuda() || !values[i].toTensor().dim();
    } else if (values[i].isTensorList()) {
      auto list = values[i].toTensorVector();
      alike &= are_alike(list, first, op.schema().name() == "aten::_foreach_copy_");
      if (is_written(arguments[i])) {
        written.insert(written.end(), list.begin(), list.end());
      }
    }
  }
  if (!alike) {
    return op.redispatchBoxed(ON_CPU, stack);
  }
  run_on_cpu(op, stack);
  for (const auto& t : written) {
    t.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace simcuda
