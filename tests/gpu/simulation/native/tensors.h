// The operators that make and resize device tensors, and the one way to reach their bytes.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace simcuda {
using at::Tensor;

// The same memory as a CPU tensor, which must not outlive `t`. This counts as a use by `op`.
Tensor on_host(const Tensor& t, StreamId stream, bool write, const std::string& op) {
  if (!t.numel()) {
    return at::detail::empty_strided_cpu(t.sizes(), t.strides(), t.scalar_type());
  }
  auto* block = block_of(t.storage().data_ptr());
  size_t width = t.element_size();
  size_t end = at::detail::computeStorageNbytes(t.sizes(), t.strides(), width, t.storage_offset());
  TORCH_CHECK(block && end <= block->size, "CUDA error: an illegal memory access was encountered, in ", op);
  note_access(block,
              {.low = t.storage_offset() * width, .high = end, .stream = stream, .write = write, .op = op});
  c10::Storage storage({}, block->size, c10::DataPtr(block->memory, c10::kCPU), c10::GetCPUAllocator(),
                       false);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                       c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  host._set_conj(t.is_conj());
  host._set_neg(t.is_neg());
  return host;
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice _(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<c10::Device> device, std::optional<bool> pin,
             std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice _(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

void resize_storage(const c10::Storage& storage, size_t size) {
  OnDevice _(storage.device());
  auto fresh = device_memory.allocate(size);
  Block *from = block_of(storage.data_ptr()), *to = block_of(fresh);
  if (from && to) {
    auto stream = launch(current_device);
    size_t kept = std::min(size, from->size);
    note_access(from, {.high = kept, .stream = stream, .write = false, .op = "resize_"});
    note_access(to, {.high = kept, .stream = stream, .write = true, .op = "resize_"});
    memcpy(to->memory, from->memory, kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

void reshape(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  size_t needed =
      at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size(), t.storage_offset());
  if (t.numel() && needed > t.storage().nbytes()) {
    resize_storage(t.storage(), needed);
  }
}

const Tensor& resize_(const Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (t.sizes() != size) {
    reshape(t, size, {});
  }
  if (format) {
    t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return t;
}

Tensor& set_(Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
             c10::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape(t, size, stride.empty() ? c10::IntArrayRef() : stride);
  return t;
}

}  // namespace simcuda
