// The current device, streams and events. An event is a copy of its stream's clock.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace simcuda {

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static int index(Device device) { return device.has_index() ? device.index() : current_device; }
  // To torch, every device's default stream is number 0.
  static Stream make(int device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(CUDA, device), id < MOST_DEVICES ? 0 : id);
  }
  static StreamId id(const Stream& stream) { return stream.id() ? stream.id() : stream.device_index(); }
  static Clock clock(void* event) {
    Locked _(world.lock);
    return event ? *static_cast<Clock*>(event) : Clock();
  }

  c10::DeviceType type() const override { return CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(CUDA, current_device); }
  Device exchangeDevice(Device device) const override {
    return Device(CUDA, std::exchange(current_device, index(device)));
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(index(device) < device_count(), "CUDA error: invalid device ordinal");
    current_device = index(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index(device); }
  void synchronizeDevice(c10::DeviceIndex) const override { host_waits_for_all("wait device"); }

  Stream getStream(Device device) const override {
    return make(index(device), current_streams[index(device)]);
  }
  Stream getDefaultStream(Device device) const override { return make(index(device), 0); }
  Stream getNewStream(Device device, int) const override {
    Locked _(world.lock);
    use_context(index(device));
    return make(index(device), world.next_stream++);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return make(stream.device_index(), std::exchange(current_streams[stream.device_index()], id(stream)));
  }
  void synchronizeStream(const Stream& stream) const override {
    host_waits(clock_of(id(stream)), "wait stream");
  }
  // Work has always ended when the host asks, and from then on the host knows it.
  bool queryStream(const Stream& stream) const override {
    host_waits(clock_of(id(stream)), "queries");
    return true;
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Locked _(world.lock);
    use_context(stream.device_index());
    if (!*event) {
      *event = new Clock;
    }
    *static_cast<Clock*>(*event) = world.clocks[id(stream)];
  }
  void block(void* event, const Stream& stream) const override { stream_waits(id(stream), clock(event)); }
  void synchronizeEvent(void* event) const override { host_waits(clock(event), "wait event"); }
  bool queryEvent(void* event) const override {
    host_waits(clock(event), "queries");
    return true;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Locked _(world.lock);
    if (auto* block = block_of(pointer)) {
      block->recorded.insert(id(stream));
    }
  }
};

}  // namespace simcuda
