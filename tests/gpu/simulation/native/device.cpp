// A pretend CUDA device for a CPU-only build of torch.
//
// Kernels are the CPU's and run at once. What is modelled is order: each stream has a vector clock, each
// block of device memory remembers who touched it, and two touches that CUDA would not order are reported.
// Device addresses cannot be dereferenced, and an asynchronous copy reaches the host only once waited for.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {
using at::Tensor;
using c10::Device;
using c10::Stream;
constexpr auto CUDA = c10::kCUDA;
constexpr int DEVICES = 8;
constexpr uintptr_t POISON = uintptr_t(1) << 61;  // Makes an address non-canonical.

using Clock = std::map<int64_t, uint64_t>;
struct Touch { size_t low, high; int64_t stream; uint64_t tick; bool write, stale; std::string op; };
struct Block { char* memory; size_t size; int64_t stream; std::set<int64_t> recorded; std::vector<Touch> touches; };
struct Flight { int64_t stream; uint64_t tick; char* host; std::string bytes; bool to_host; c10::Storage keep; };
struct World {
  std::recursive_mutex lock;
  std::map<int64_t, Clock> clocks;  // Streams 0 to 7 are the devices' default ones.
  std::map<int64_t, int> device_of;
  Clock host;                                  // What the host has seen end.
  std::map<int64_t, std::vector<Touch>> freed;  // By pool: other streams' uses of memory that it will hand out.
  std::vector<Flight> flights;
  std::map<char*, size_t> pinned;
  std::map<std::string, int64_t> counts;
  std::set<int> contexts;  // The devices that this process has used.
  int64_t streams = DEVICES, live = 0, capacity = int64_t(80) << 30;
  void (*report)(const char*) = nullptr;
}& W = *new World;
using Locked = std::lock_guard<std::recursive_mutex>;
thread_local int device_now = 0;
thread_local int64_t streams_now[DEVICES] = {0, 1, 2, 3, 4, 5, 6, 7};
thread_local std::vector<std::string> faults;

// Only the length of CUDA_VISIBLE_DEVICES matters, since the devices are all alike.
int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return 4;
  return *visible && *visible != '-' ? std::min<int>(std::ranges::count(std::string_view(visible), ',') + 1, DEVICES) : 0;
}
void count(const std::string& what, int64_t n = 1) { Locked _(W.lock); W.counts[what] += n; }
void use_context(int device) { TORCH_CHECK(device < device_count(), "CUDA error: invalid device ordinal"); Locked _(W.lock); W.contexts.insert(device); }
void peak(const std::string& what, int64_t n) { Locked _(W.lock); W.counts[what] = std::max(W.counts[what], n); }
void merge(Clock& into, const Clock& from) { for (auto [s, t] : from) into[s] = std::max(into[s], t); }
bool knows(const Clock& clock, int64_t stream, uint64_t tick) {
  auto found = clock.find(stream);
  return found != clock.end() && found->second >= tick;
}
void tell() {  // Never under the lock: the callback takes the GIL.
  for (auto& fault : std::exchange(faults, {})) if (W.report) W.report(fault.c_str());
}

void host_waits(Clock until, const std::string& why) {
  std::vector<Flight> ended;
  {
    Locked _(W.lock);
    count(why == "query" ? "queries" : "wait " + why);
    merge(W.host, until);
    for (auto& flight : std::exchange(W.flights, {})) {
      if (!knows(W.host, flight.stream, flight.tick)) { W.flights.push_back(std::move(flight)); continue; }
      if (flight.to_host) memcpy(flight.host, flight.bytes.data(), flight.bytes.size());
      else if (memcmp(flight.host, flight.bytes.data(), flight.bytes.size()))
        faults.push_back("pinned memory changed before the host had waited for its copy to the device");
      ended.push_back(std::move(flight));
    }
  }
  tell();
}
Clock clock_of(int64_t stream) { Locked _(W.lock); return W.clocks[stream]; }
void wait_for_device(const std::string& why) {
  Clock all;
  { Locked _(W.lock); for (auto& [_, clock] : W.clocks) merge(all, clock); }
  host_waits(all, why);
}
int64_t launch(int device) {
  Locked _(W.lock);
  use_context(device);
  auto stream = streams_now[device];
  merge(W.clocks[stream], W.host);
  W.clocks[stream][stream]++;
  return stream;
}

// The worst caching allocator there could be: any new block may be any block that its stream has freed.
void release(void* context) {
  auto* block = static_cast<Block*>(context);
  Locked _(W.lock);
  for (auto& t : block->touches)
    if (t.stream != block->stream && !t.stale && !block->recorded.count(t.stream))
      W.freed[block->stream].push_back({0, SIZE_MAX, t.stream, t.tick, t.write, true, t.op});
  W.live -= block->size;
  free(block->memory);
  delete block;
}
struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Device device(CUDA, device_now);
    if (!size) return {nullptr, device};
    Locked _(W.lock);
    TORCH_CHECK_WITH(OutOfMemoryError, W.live + size <= W.capacity, "CUDA out of memory. Tried to allocate ", size, " bytes");
    auto* block = new Block{(char*)aligned_alloc(512, (size + 511) / 512 * 512), size, streams_now[device_now]};
    memset(block->memory, 0xFF, size);
    use_context(device_now);
    auto& freed = W.freed[block->stream];
    std::erase_if(freed, [&](auto& t) { return knows(W.host, t.stream, t.tick) || knows(W.clocks[block->stream], t.stream, t.tick); });
    block->touches = freed;
    W.live += size;
    peak("peak device bytes", W.live), peak("max allocated", W.live);
    return {(void*)((uintptr_t)block->memory | POISON), block, release, device};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not modelled"); }
} device_memory;
struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size_t rounded = std::bit_ceil(std::max<size_t>(size, 64));
    auto* memory = (char*)aligned_alloc(64, rounded);
    Locked _(W.lock);
    W.pinned[memory] = rounded;
    count("pinned allocations"), count("pinned bytes asked", size), count("pinned bytes taken", rounded);
    return {memory, memory, [](void* p) { Locked _(W.lock); W.pinned.erase((char*)p); free(p); }, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} pinned_memory;
bool is_pinned(const void* p) {
  Locked _(W.lock);
  auto after = W.pinned.upper_bound((char*)p);
  return after != W.pinned.begin() && (--after, (char*)p < after->first + after->second);
}
Block* block_of(const c10::Storage& storage) { return static_cast<Block*>(storage.data_ptr().get_context()); }

void touch(Block* block, size_t low, size_t high, int64_t stream, bool write, const std::string& op) {
  Locked _(W.lock);
  auto& clock = W.clocks[stream];
  std::erase_if(block->touches, [&](const Touch& t) {
    if (knows(W.host, t.stream, t.tick)) return true;
    bool ordered = knows(clock, t.stream, t.tick);
    if (!ordered && (write || t.write) && t.low < high && low < t.high) {
      faults.push_back(c10::str(op, write ? " writes" : " reads", " on stream ", stream, t.stale ? " memory that was freed after " : " what ",
                                t.op, t.write ? " wrote" : " read", " on stream ", t.stream, ", with no wait between"));
      return true;
    }
    return ordered && t.stream == stream && low <= t.low && t.high <= high && (write || !t.write);
  });
  block->touches.push_back({low, high, stream, clock[stream], write, false, op});
}

// The same memory as a CPU tensor, which must not outlive `t`.
Tensor on_host(const Tensor& t, int64_t stream, bool write, const std::string& op) {
  if (!t.numel()) return at::detail::empty_strided_cpu(t.sizes(), t.strides(), t.scalar_type());
  auto* block = block_of(t.storage());
  size_t width = t.element_size(), end = at::detail::computeStorageNbytes(t.sizes(), t.strides(), width, t.storage_offset());
  TORCH_CHECK(block && end <= block->size, "CUDA error: an illegal memory access was encountered, in ", op);
  touch(block, t.storage_offset() * width, end, stream, write, op);
  c10::Storage storage({}, block->size, c10::DataPtr(block->memory, c10::kCPU), c10::GetCPUAllocator(), false);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  host._set_conj(t.is_conj()), host._set_neg(t.is_neg());
  return host;
}

struct OnDevice {
  int before = device_now;
  explicit OnDevice(std::optional<Device> d) { if (d && d->has_index()) device_now = d->index(); }
  ~OnDevice() { device_now = before; }
};
Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice _(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}
Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice _(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}
void resize_storage(const c10::Storage& storage, size_t size) {
  OnDevice _(storage.device());
  auto fresh = device_memory.allocate(size);
  auto *from = block_of(storage), *to = static_cast<Block*>(fresh.get_context());
  if (from && to) {
    auto stream = launch(device_now);
    size_t kept = std::min(size, from->size);
    touch(from, 0, kept, stream, false, "resize_"), touch(to, 0, kept, stream, true, "resize_");
    memcpy(to->memory, from->memory, kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}
void reshape(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  size_t needed = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size(), t.storage_offset());
  if (t.numel() && needed > t.storage().nbytes()) resize_storage(t.storage(), needed);
}
const Tensor& resize_(const Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (t.sizes() != size) reshape(t, size, {});
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return t;
}
Tensor& set_(Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape(t, size, stride.empty() ? c10::IntArrayRef() : stride);
  return t;
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel() || to.is_same(from)) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::AutoDispatchBelowADInplaceOrView below;
  auto stream = launch((from.is_cuda() ? from : to).device().index());
  if (to.is_cuda() && from.is_cuda()) {
    auto other = streams_now[to.device().index()];  // Between devices, CUDA's copy joins both streams.
    { Locked _(W.lock); merge(W.clocks[stream], W.clocks[other]); }
    auto source = on_host(from, stream, false, "copy_");
    on_host(to, stream, true, "copy_").copy_(source);
    { Locked _(W.lock); merge(W.clocks[other], W.clocks[stream]); }
    tell();
    return to;
  }
  const Tensor& host = to.is_cuda() ? from : to;
  bool to_host = !to.is_cuda(), pinned = host.is_contiguous() && is_pinned(host.const_data_ptr());
  std::string kind = std::string(to_host ? "D2H" : "H2D") + (pinned ? " pinned" : " pageable");
  count(kind + " copies"), count(kind + " bytes", host.nbytes());
  auto device = on_host(to_host ? from : to, stream, !to_host, kind + " copy_");
  if (non_blocking && pinned) {
    Tensor moved = to_host ? to.new_empty(to.sizes()).copy_(device) : (device.copy_(from), from);
    bool owned = host.storage().allocator() == &pinned_memory;
    Locked _(W.lock);
    W.flights.push_back({stream, W.clocks[stream][stream], (char*)host.const_data_ptr(),
                         std::string((const char*)moved.const_data_ptr(), moved.nbytes()), to_host, owned ? host.storage() : c10::Storage()});
    peak("peak copies in flight", W.flights.size());
  } else {
    count("blocking copies");
    if (!non_blocking || to_host) host_waits(clock_of(stream), kind + " copy_");
    to_host ? to.copy_(device) : device.copy_(from);
  }
  tell();
  return to;
}

struct Philox : c10::GeneratorImpl {  // As CUDA's: sixteen bytes of seed and offset.
  uint64_t words[2] = {c10::default_rng_seed_val, 0};
  explicit Philox(int device) : GeneratorImpl(Device(CUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t current_seed() const override { return words[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom()), words[0]; }
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu() && state.numel() == 16, "RNG state is wrong size");
    memcpy(words, state.data(), 16);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({16}, at::kByte);
    memcpy(state.mutable_data_ptr(), words, 16);
    return state.getIntrusivePtr();
  }
  Philox* clone_impl() const override { auto* copy = new Philox(device_.index()); memcpy(copy->words, words, 16); return copy; }
};
auto& generators = *new std::vector<at::Generator>;  // The first eight that are made are the defaults.

bool is_written(const c10::Argument& argument) {
  const auto* alias = argument.alias_info();
  return alias && (alias->isWrite() || (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  static const std::set<std::string> waits = {"aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::equal", "aten::_local_scalar_dense"};
  if (!schema.returns().empty() && schema.returns()[0].alias_info() && !schema.returns()[0].alias_info()->isWrite())
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // A view reads no memory.
  size_t first = stack->size() - schema.arguments().size();
  std::optional<Device> device;
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i].visit([&](const c10::IValue& v) {
      if (v.isDevice() && v.toDevice().is_cuda() && !device) device = v.toDevice().has_index() ? v.toDevice() : Device(CUDA, device_now);
      if (!v.isTensor() || !v.toTensor().defined() || !v.toTensor().is_cuda()) return false;
      TORCH_CHECK(!device || *device == v.toTensor().device(), "Expected all tensors to be on the same device, but found ", *device, " and ", v.toTensor().device(), " in ", name);
      return device = v.toTensor().device(), false;
    });
  OnDevice guard(device);
  at::AutoDispatchBelowADInplaceOrView below;
  auto stream = launch(device_now);
  count("kernels");
  std::vector<std::pair<Tensor, Tensor>> lent;
  std::optional<at::Generator> generator;
  for (size_t i = first; i < stack->size(); i++) {
    auto& value = (*stack)[i];
    bool write = is_written(schema.arguments()[i - first]);
    auto lend = [&](const Tensor& t, bool scalars_pass) {
      if (!t.defined()) return t;
      if (!t.is_cuda()) {
        TORCH_CHECK(scalars_pass && !write && !t.dim(), "Expected all tensors to be on the same device, but found cuda:", device_now, " and cpu in ", name);
        return t;
      }
      auto host = on_host(t, stream, write, name);
      for (auto& [outer, inner] : lent) if (outer.is_same(t)) return inner;
      return lent.emplace_back(t, host).second;
    };
    if (value.isTensor()) value = lend(value.toTensor(), true);
    else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) list.push_back(lend(t, false));
      value = list;
    } else if (value.isOptionalTensorList()) {  // Indices may be on the host.
      c10::List<std::optional<Tensor>> list;
      for (const auto& t : value.toOptionalTensorVector()) list.push_back(t && t->defined() && t->is_cuda() ? std::optional(lend(*t, true)) : t);
      value = list;
    } else if (value.isDevice()) value = Device(c10::kCPU);
    else if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
  }
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    auto* words = static_cast<Philox*>(generator.value_or(generators[device_now]).unsafeGetGeneratorImpl())->words;
    auto cpu = at::detail::getDefaultCPUGenerator();
    auto before = cpu.get_state();
    cpu.set_current_seed(words[0] * 2654435761u + (words[1] += 4));
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    cpu.set_state(before);
  } else op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto& [outer, inner] : lent)
    if (outer.sizes() != inner.sizes()) {  // An out= tensor that the kernel resized.
      reshape(outer, inner.sizes(), inner.strides());
      on_host(outer, stream, true, name).copy_(inner);
    }
  auto bring = [&](const Tensor& t) {
    if (!t.defined()) return t;
    for (auto& [outer, inner] : lent) if (inner.is_same(t)) return outer;
    auto result = empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, {}, {});
    if (t.numel()) memcpy(on_host(result, stream, true, name).mutable_data_ptr(), t.const_data_ptr(), result.storage().nbytes());
    return result;
  };
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    auto& value = (*stack)[i];
    if (value.isTensor()) value = bring(value.toTensor());
    else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) list.push_back(bring(t));
      value = list;
    }
  }
  if (waits.count(name)) host_waits(clock_of(stream), name);
  tell();
}

// CUDA runs a _foreach_ operator as one kernel if its tensors are alike, and as one for each otherwise.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  auto values = torch::jit::last(*stack, arguments.size());
  auto first = values[0].toTensorVector();
  bool converts = op.schema().name() == "aten::_foreach_copy_", alike = true;
  std::vector<Tensor> written;
  for (size_t i = 0; i < values.size(); i++) {
    if (!values[i].isTensorList()) continue;
    auto list = values[i].toTensorVector();
    alike &= list.size() == first.size();
    for (size_t j = 0; alike && j < list.size(); j++)
      alike = list[j].is_cuda() && list[j].device() == first[0].device() && list[j].dtype() == (converts ? list : first)[0].dtype() &&
              list[j].is_non_overlapping_and_dense() && list[j].sizes() == first[j].sizes() && list[j].strides() == first[j].strides();
    if (is_written(arguments[i])) written.insert(written.end(), list.begin(), list.end());
  }
  for (const auto& value : values) alike &= !value.isTensor() || value.toTensor().is_cuda() || !value.toTensor().dim();
  if (!alike) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  run_on_cpu(op, stack);
  for (const auto& t : written) t.unsafeGetTensorImpl()->bump_version();
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  static int index(Device d) { return d.has_index() ? d.index() : device_now; }
  static Stream make(int device, int64_t id) { return Stream(Stream::UNSAFE, Device(CUDA, device), id < DEVICES ? 0 : id); }
  static int64_t id(const Stream& s) { return s.id() ? s.id() : s.device_index(); }
  c10::DeviceType type() const override { return CUDA; }
  Device getDevice() const override { return Device(CUDA, device_now); }
  Device exchangeDevice(Device d) const override { return Device(CUDA, std::exchange(device_now, index(d))); }
  void setDevice(Device d) const override { device_now = index(d); }
  void uncheckedSetDevice(Device d) const noexcept override { device_now = index(d); }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Stream getStream(Device d) const override { return make(index(d), streams_now[index(d)]); }
  Stream getDefaultStream(Device d) const override { return make(index(d), 0); }
  Stream getNewStream(Device d, int) const override { Locked _(W.lock); use_context(index(d)); return make(index(d), W.streams++); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream exchangeStream(Stream s) const override { return make(s.device_index(), std::exchange(streams_now[s.device_index()], id(s))); }
  void record(void** event, const Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    Locked _(W.lock);
    use_context(s.device_index());
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = W.clocks[id(s)];
  }
  void block(void* event, const Stream& s) const override { Locked _(W.lock); if (event) merge(W.clocks[id(s)], *static_cast<Clock*>(event)); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void synchronizeEvent(void* event) const override { if (event) host_waits(*static_cast<Clock*>(event), "event"); }
  bool queryEvent(void* event) const override { if (event) host_waits(*static_cast<Clock*>(event), "query"); return true; }
  void synchronizeStream(const Stream& s) const override { host_waits(clock_of(id(s)), "stream"); }
  bool queryStream(const Stream& s) const override { host_waits(clock_of(id(s)), "query"); return true; }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device("device"); }
  void recordDataPtrOnStream(const c10::DataPtr& p, const Stream& s) const override {
    Locked _(W.lock);
    if (p.get_context()) static_cast<Block*>(p.get_context())->recorded.insert(id(s));
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex d) const override { Locked _(W.lock); return W.contexts.count(d); }
  DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex current_device() const override { return device_now; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  bool isPinnedPtr(const void* p) const override { return ::is_pinned(p); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  const Generator& getDefaultGenerator(DeviceIndex d) const override { return generators[d < 0 ? device_now : d]; }
  Generator getNewGenerator(DeviceIndex d) const override {
    auto made = make_generator<Philox>(d);
    if (generators.size() < DEVICES) generators.push_back(made);
    return made;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
void sim_install(void (*report)(const char*)) {
  W.report = report;
  c10::SetAllocator(CUDA, &device_memory);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("resize_", resize_).impl("copy_", copy_);
  aten.impl("set_.source_Storage_storage_offset", set_);
  aten.impl("set_.source_Storage", [](Tensor& t, c10::Storage s) -> Tensor& { int64_t n = s.nbytes() / t.element_size(); return set_(t, s, 0, {n}, {}); });
  aten.impl("set_.source_Tensor", [](Tensor& t, const Tensor& s) -> Tensor& { return set_(t, s.storage(), s.storage_offset(), s.sizes(), s.strides()); });
  aten.impl("record_stream", [](Tensor& t, Stream s) { Guard().recordDataPtrOnStream(t.storage().data_ptr(), s); });
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (name.name.starts_with("aten::_foreach_") && !name.overload_name.ends_with("out") && op->schema().arguments()[0].type()->kind() == c10::TypeKind::ListType)
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_foreach>());
    else if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU))
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
  auto& own = *new torch::Library(torch::Library::DEF, "simcuda", std::nullopt, __FILE__, __LINE__);
  own.def("on_host", [](const Tensor& t, bool write, std::string op) { auto host = on_host(t, launch(t.device().index()), write, op); return tell(), host; });
  own.def("resize_storage", [](const Tensor& t, int64_t size) { resize_storage(t.storage(), size); });
}
int sim_register(char* p, size_t size) {
  Locked _(W.lock);
  use_context(device_now);
  if (is_pinned(p) || is_pinned(p + size - 1)) return 712;
  return W.pinned[p] = size, count("registrations"), 0;
}
int sim_unregister(char* p) {
  wait_for_device("cudaHostUnregister");
  Locked _(W.lock);
  return W.pinned.erase(p) ? 0 : 713;
}
int sim_device(int next) { return next < 0 ? device_now : std::exchange(device_now, next); }
int sim_device_count() { return device_count(); }
bool sim_has_context(int device) { Locked _(W.lock); return W.contexts.count(device); }
void sim_set_capacity(int64_t bytes) { Locked _(W.lock); W.capacity = bytes; }
void sim_reset_max_allocated() { Locked _(W.lock); W.counts["max allocated"] = W.live; }
void sim_reset_peaks() {
  Locked _(W.lock);
  W.counts["peak device bytes"] = W.live;
  W.counts["peak copies in flight"] = W.flights.size();
}
const char* sim_counts() {
  thread_local std::string text;
  Locked _(W.lock);
  text = c10::str("device bytes=", W.live, "\ncapacity=", W.capacity, "\n");
  for (auto& [key, n] : W.counts) text += c10::str(key, "=", n, "\n");
  return text.c_str();
}
}
