// What is known to have happened before what.
//
// Each launch moves its stream's clock on by one tick. A stream, an event and the host each have a vector
// clock: for every stream, the last tick that they have waited for, directly or through others.
#pragma once
#include <c10/core/Storage.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace simcuda {

constexpr auto CUDA = c10::kCUDA;
constexpr int MOST_DEVICES = 8;

using StreamId = int64_t;  // Streams 0 to 7 are the devices' default ones.
using Clock = std::map<StreamId, uint64_t>;

// A kernel's or a copy's use of the bytes from `low` up to `high` of a block.
struct Access {
  size_t low, high;
  StreamId stream;
  uint64_t tick;
  bool write;
  bool inherited;  // It was made to a block that has been freed, whose memory this one may have.
  std::string op;
};

// An asynchronous copy between the device and pinned memory, which the host has not waited for.
struct PendingCopy {
  StreamId stream;
  uint64_t tick;
  char* host;
  std::string bytes;
  bool to_host;
  c10::Storage keep;  // torch's pinned allocator reuses no block while a copy needs it.
};

struct World {
  std::recursive_mutex lock;
  std::map<StreamId, Clock> clocks;
  Clock host;
  std::map<StreamId, std::vector<Access>>
      freed;  // Other streams' uses of memory that a stream will hand out.
  std::vector<PendingCopy> copies;
  std::map<char*, size_t> pinned;
  std::map<std::string, int64_t> counts;
  std::set<int> contexts;  // The devices that this process has used.
  StreamId next_stream = MOST_DEVICES;
  int64_t allocated = 0;
  int64_t capacity = int64_t(80) << 30;
  void (*report)(const char*) = nullptr;
};

World& world = *new World;  // Never destroyed, since tensors are still freed while the process exits.
using Locked = std::lock_guard<std::recursive_mutex>;

thread_local int current_device = 0;
thread_local StreamId current_streams[MOST_DEVICES] = {0, 1, 2, 3, 4, 5, 6, 7};
thread_local std::vector<std::string> unreported;

struct OnDevice {
  int before = current_device;
  explicit OnDevice(std::optional<c10::Device> device) {
    if (device && device->has_index()) {
      current_device = device->index();
    }
  }
  ~OnDevice() { current_device = before; }
};

// Only the length of CUDA_VISIBLE_DEVICES matters, since the devices are all alike.
int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    return 4;
  }
  if (!*visible || *visible == '-') {
    return 0;
  }
  return std::min<int>(std::ranges::count(std::string_view(visible), ',') + 1, MOST_DEVICES);
}

void count(const std::string& what, int64_t n = 1) {
  Locked _(world.lock);
  world.counts[what] += n;
}

void count_peak(const std::string& what, int64_t n) {
  Locked _(world.lock);
  world.counts[what] = std::max(world.counts[what], n);
}

void use_context(int device) {
  TORCH_CHECK(device < device_count(), "CUDA error: invalid device ordinal");
  Locked _(world.lock);
  world.contexts.insert(device);
}

bool has_context(int device) {
  Locked _(world.lock);
  return world.contexts.count(device);
}

// Never call this under the lock: the callback takes the GIL.
void report_races() {
  for (auto& race : std::exchange(unreported, {})) {
    world.report(race.c_str());
  }
}

void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) {
    into[stream] = std::max(into[stream], tick);
  }
}

bool knows(const Clock& clock, StreamId stream, uint64_t tick) {
  auto found = clock.find(stream);
  return found != clock.end() && found->second >= tick;
}

Clock clock_of(StreamId stream) {
  Locked _(world.lock);
  return world.clocks[stream];
}

void stream_waits(StreamId stream, const Clock& until) {
  Locked _(world.lock);
  merge(world.clocks[stream], until);
}

// Only now do the copies that the wait covers reach the host.
void host_waits(Clock until, const std::string& counter) {
  std::vector<PendingCopy> ended;  // Freed once the lock has been released.
  {
    Locked _(world.lock);
    count(counter);
    merge(world.host, until);
    for (auto& copy : std::exchange(world.copies, {})) {
      if (!knows(world.host, copy.stream, copy.tick)) {
        world.copies.push_back(std::move(copy));
        continue;
      }
      if (copy.to_host) {
        memcpy(copy.host, copy.bytes.data(), copy.bytes.size());
      } else if (memcmp(copy.host, copy.bytes.data(), copy.bytes.size())) {
        unreported.push_back("pinned memory changed before the host had waited for its copy to the device");
      }
      ended.push_back(std::move(copy));
    }
  }
  report_races();
}

void host_waits_for_all(const std::string& counter) {
  Clock all;
  {
    Locked _(world.lock);
    for (auto& [stream, clock] : world.clocks) {
      merge(all, clock);
    }
  }
  host_waits(all, counter);
}

// Starts one piece of work on the current stream of `device`.
StreamId launch(int device) {
  Locked _(world.lock);
  use_context(device);
  auto stream = current_streams[device];
  merge(world.clocks[stream], world.host);
  world.clocks[stream][stream]++;
  return stream;
}

}  // namespace simcuda
