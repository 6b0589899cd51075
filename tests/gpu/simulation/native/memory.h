// Device and pinned memory. A block of device memory remembers who used it, and two uses that CUDA would
// not order are a race.
#pragma once
#include <c10/core/Allocator.h>

#include <bit>

#include "clocks.h"

namespace simcuda {

constexpr uintptr_t POISON = uintptr_t(1) << 61;  // Makes an address one that the host cannot read.

struct Block {
  char* memory;
  size_t size;
  StreamId stream;              // The one that it was allocated on.
  std::set<StreamId> recorded;  // By record_stream.
  std::vector<Access> accesses;
};

Block* block_of(const c10::DataPtr& pointer) { return static_cast<Block*>(pointer.get_context()); }

// The worst caching allocator there could be: any new block may be any block that its stream has freed.
struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    c10::Device device(CUDA, current_device);
    if (!size) {
      return {nullptr, device};
    }
    Locked _(world.lock);
    use_context(current_device);
    TORCH_CHECK_WITH(OutOfMemoryError, world.allocated + size <= world.capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes");
    auto* block =
        new Block{(char*)aligned_alloc(512, (size + 511) / 512 * 512), size, current_streams[current_device]};
    memset(block->memory, 0xFF, size);  // NaN, so that reading what was never written shows.
    auto& freed = world.freed[block->stream];
    std::erase_if(freed, [&](const Access& old) {
      return knows(world.host, old.stream, old.tick) ||
             knows(world.clocks[block->stream], old.stream, old.tick);
    });
    block->accesses = freed;
    world.allocated += size;
    count_peak("peak device bytes", world.allocated);
    count_peak("max allocated", world.allocated);
    return {(void*)((uintptr_t)block->memory | POISON), block, release, device};
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    Locked _(world.lock);
    for (auto& old : block->accesses) {
      if (old.stream != block->stream && !old.inherited && !block->recorded.count(old.stream)) {
        world.freed[block->stream].push_back({.low = 0,
                                              .high = SIZE_MAX,
                                              .stream = old.stream,
                                              .tick = old.tick,
                                              .write = old.write,
                                              .inherited = true,
                                              .op = old.op});
      }
    }
    world.allocated -= block->size;
    free(block->memory);
    delete block;
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
} device_memory;

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size_t rounded = std::bit_ceil(std::max<size_t>(size, 64));  // As torch's own does.
    auto* memory = (char*)aligned_alloc(64, rounded);
    Locked _(world.lock);
    world.pinned[memory] = rounded;
    count("pinned allocations");
    count("pinned bytes asked", size);
    count("pinned bytes taken", rounded);
    return {memory, memory, release, c10::kCPU};
  }

  static void release(void* memory) {
    Locked _(world.lock);
    world.pinned.erase((char*)memory);
    free(memory);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_memory;

bool is_pinned(const void* address) {
  Locked _(world.lock);
  auto after = world.pinned.upper_bound((char*)address);
  if (after == world.pinned.begin()) {
    return false;
  }
  auto [start, size] = *std::prev(after);
  return (char*)address < start + size;
}

std::string describe_race(const Access& now, const Access& old) {
  return c10::str(now.op, now.write ? " writes" : " reads", " on stream ", now.stream,
                  old.inherited ? " memory that was freed after " : " what ", old.op,
                  old.write ? " wrote" : " read", " on stream ", old.stream, ", with no wait between");
}

// Notes a use, and forgets the earlier ones that have ended, have been reported, or that this one stands for.
void note_access(Block* block, Access now) {
  Locked _(world.lock);
  auto& clock = world.clocks[now.stream];
  now.tick = clock[now.stream];
  std::erase_if(block->accesses, [&](const Access& old) {
    if (knows(world.host, old.stream, old.tick)) {
      return true;
    }
    bool ordered = knows(clock, old.stream, old.tick);
    if (!ordered && (now.write || old.write) && old.low < now.high && now.low < old.high) {
      unreported.push_back(describe_race(now, old));
      return true;
    }
    bool covered = now.low <= old.low && old.high <= now.high && (now.write || !old.write);
    return ordered && old.stream == now.stream && covered;
  });
  block->accesses.push_back(std::move(now));
}

}  // namespace simcuda
