// The devices' random generators. Their state has the form of CUDA's, but they draw other numbers.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "tensors.h"

namespace simcuda {

struct DeviceGenerator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit DeviceGenerator(int device)
      : GeneratorImpl(c10::Device(CUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t current_seed() const override { return state.seed; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    memcpy(bytes.mutable_data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->state = state;
    return copy;
  }
};

auto& default_generators = *new std::vector<at::Generator>;  // The first eight that are made.

// For one kernel, the CPU's generator draws from the next position of a device's.
struct DrawingFrom {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor before = cpu.get_state();

  explicit DrawingFrom(const at::Generator& generator) {
    auto& state = static_cast<DeviceGenerator*>(generator.unsafeGetGeneratorImpl())->state;
    state.offset += 4;
    cpu.set_current_seed(state.seed * 2654435761u + state.offset);
  }
  ~DrawingFrom() { cpu.set_state(before); }
};

}  // namespace simcuda
