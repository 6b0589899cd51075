// Tensor.copy_, which is asynchronous only on the device, or with `non_blocking` and pinned memory.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>

#include "tensors.h"

namespace simcuda {

// Between two devices, CUDA's copy joins the current streams of both.
void copy_on_device(Tensor& to, const Tensor& from) {
  auto stream = launch(from.device().index());
  auto other = current_streams[to.device().index()];
  count("D2D copies");
  stream_waits(stream, clock_of(other));
  auto source = on_host(from, stream, false, "copy_");
  on_host(to, stream, true, "copy_").copy_(source);
  stream_waits(other, clock_of(stream));
}

void queue_copy(StreamId stream, const Tensor& host, const Tensor& values, bool to_host) {
  bool is_torchs = host.storage().allocator() == &pinned_memory;
  Locked _(world.lock);
  world.copies.push_back({.stream = stream,
                          .tick = world.clocks[stream][stream],
                          .host = (char*)host.const_data_ptr(),
                          .bytes = std::string((const char*)values.const_data_ptr(), values.nbytes()),
                          .to_host = to_host,
                          .keep = is_torchs ? host.storage() : c10::Storage()});
  count_peak("peak copies in flight", world.copies.size());
}

void copy_with_host(Tensor& to, const Tensor& from, bool non_blocking) {
  bool to_host = !to.is_cuda();
  const Tensor& host = to_host ? to : from;
  const Tensor& device = to_host ? from : to;
  bool pinned = host.is_contiguous() && is_pinned(host.const_data_ptr());
  std::string kind = std::string(to_host ? "D2H" : "H2D") + (pinned ? " pinned" : " pageable");
  count(kind + " copies");
  count(kind + " bytes", host.nbytes());
  auto stream = launch(device.device().index());
  auto memory = on_host(device, stream, !to_host, kind + " copy_");
  if (non_blocking && pinned) {
    if (!to_host) {
      memory.copy_(from);
    }
    queue_copy(stream, host, to_host ? to.new_empty(to.sizes()).copy_(memory) : from, to_host);
    return;
  }
  count("blocking copies");
  // From pageable memory, the driver takes a copy of the bytes, and need not wait for the stream.
  if (to_host || !non_blocking) {
    host_waits(clock_of(stream), "wait " + kind + " copy_");
  }
  to_host ? to.copy_(memory) : memory.copy_(from);
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel() || to.is_same(from)) {
    return to;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below;
  if (to.is_cuda() && from.is_cuda()) {
    copy_on_device(to, from);
  } else {
    copy_with_host(to, from, non_blocking);
  }
  report_races();
  return to;
}

}  // namespace simcuda
