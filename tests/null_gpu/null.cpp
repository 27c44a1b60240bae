// A GPU that runs no kernel. Preloaded, these functions take the place of CUDA's runtime and
// driver, cuBLAS, cuFFT, cuDNN and NCCL, as far as PyTorch and Triton use them. Under
// `run --compute` they also queue the work that null_gpu/compute.py does on the CPU. See README.md.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "queues.h"

namespace {

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text && *text ? atof(text) : otherwise;
}

// Each is read at its first use, so that a process forked before then can have its own.
#define SETTING(name, otherwise) [] { static double value = setting(name, otherwise); return value; }()
#define ARCH int(SETTING("NULL_GPU_CAPABILITY", 9.0) * 10 + 0.5)
#define OLDEST_ARCH int(SETTING("NULL_GPU_OLDEST_CAPABILITY", 0) * 10 + 0.5)
#define DEVICES int(SETTING("NULL_GPU_COUNT", 1))
#define MEMORY size_t(SETTING("NULL_GPU_MEMORY_GIB", 80) * (1 << 30))
#define TRUTH bool(SETTING("NULL_GPU_BOOL", 1))
#define CAN_PIN bool(SETTING("NULL_GPU_HOST_REGISTER", 1))
const size_t LARGEST_KEPT_COPY = 1 << 16;
// In every format of floats, these bytes are NaN.
const int RUBBISH = 0xff;
const size_t WORKSPACE_WRITTEN = 1 << 12;
// A host that asks this often about work that is not done, and queues none, is waiting for it.
const int QUERIES_THAT_WAIT = 1000;

struct Card { const char* name; int processors, threads, shared_kib, shared_per_block_kib; };
Card card() {
  return ARCH >= 90   ? Card{"H100", 132, 2048, 228, 227}
         : ARCH >= 80 ? Card{"A100", 108, 2048, 164, 163}
         : ARCH >= 75 ? Card{"T4", 40, 1024, 64, 64}
                      : Card{"V100", 80, 2048, 96, 96};
}
#define CARD card()

struct Block { size_t size; int device; };  // Pinned host memory is on device -1.
struct Graph { long nodes = 0; std::vector<Job> jobs; };
struct Capture { long id; pthread_t thread; int mode; Graph graph = {}; bool broken = false; };

// What Python does for `run --compute`. They take the GIL, so `gpu.mutex` must not be held.
struct Hooks {
  int (*run_until)(Handle stream, long count);
  int (*connect)(Handle communicator, const char* id, int size, int rank);
  int (*collective)(Handle communicator, const char* name, void* from, void* to, size_t count,
                    int type, int operation, Handle stream);
};

struct State {
  std::recursive_mutex mutex;
  long kernels = 0, graph_launches = 0, copies = 0, syncs = 0, illegal = 0;
  long graphs = 0, captured = 0, mallocs = 0, to_device_bytes = 0, to_host_bytes = 0;
  long pinned_bytes = 0, unpinned_bytes = 0;
  long last_handle = 0x1000;
  std::set<int> contexts;
  std::map<const char*, Block> blocks;
  std::map<int, size_t> used;
  std::map<const char*, std::string> kept;  // Small copies, until a kernel could have changed them.
  std::map<Handle, Capture> captures;       // By the stream that began them.
  std::map<Handle, Handle> origin;          // That stream, for each stream and event in a capture.
  std::map<Handle, long> times;             // The launches before each event.
  std::map<Handle, Graph> recorded;
  const Hooks* hooks = nullptr;             // This and the rest are for `run --compute`.
  Queues queues;
  std::map<Handle, Mark> marks;             // Of each event.
  int queries = 0;
};
State& gpu = *new State;  // Never freed: PyTorch still calls in while the process exits.
#define LOCK std::lock_guard<std::recursive_mutex> lock(gpu.mutex)

thread_local int device = 0, last_error = 0;
thread_local int capture_mode = cudaStreamCaptureModeGlobal;
thread_local Handle library_stream;  // PyTorch sets it right before each call into a library.
thread_local struct { char* start; size_t size; } workspace;  // Of cuBLAS, set likewise.
// While Python stands in for an operator, what that launches is only counted.
thread_local struct { bool on; long launches; Handle stream; } muted;
thread_local struct { dim3 grid, block; size_t shared; Handle stream; } pending;

template <class T, class V> int give(T* out, V value) {
  if (out) *out = (T)value;
  return 0;
}

Handle fresh() { LOCK; return Handle(gpu.last_handle += 16); }
int touch() { LOCK; gpu.contexts.insert(device); return 0; }
int create(Handle* out) { touch(); return give(out, fresh()); }

// ---- The rules of graph capture

Capture* capture_of(Handle stream_or_event) {
  auto found = gpu.origin.find(stream_or_event);
  return found == gpu.origin.end() ? nullptr : &gpu.captures.at(found->second);
}

int refuse(const char* call, Capture& capture) {
  fprintf(stderr, "null GPU: %s is illegal during graph capture\n", call);
  gpu.illegal++;
  capture.broken = true;
  return cudaErrorStreamCaptureUnsupported;
}

// For the calls that CUDA forbids or allows by the modes of the capture and of this thread.
int unsafe(const char* call) {
  LOCK;
  if (capture_mode == cudaStreamCaptureModeRelaxed) return 0;
  for (auto& [_, capture] : gpu.captures) {
    bool own = pthread_equal(capture.thread, pthread_self());
    if (own ? capture.mode != cudaStreamCaptureModeRelaxed
            : capture.mode == cudaStreamCaptureModeGlobal && capture_mode == capture.mode)
      return refuse(call, capture);
  }
  return 0;
}

int query(const char* call, Handle stream_or_event) {
  LOCK;
  Capture* capture = capture_of(stream_or_event);
  return capture ? refuse(call, *capture) : unsafe(call);
}

int await(const char* call, Handle stream_or_event) {
  LOCK;
  gpu.syncs++;
  return query(call, stream_or_event);
}

int enqueue(Handle stream, long& counter) {
  LOCK;
  if (Capture* capture = capture_of(stream)) capture->graph.nodes++, gpu.captured++;
  else counter++;
  if (muted.on) muted.launches++, muted.stream = stream;
  return touch();
}

int start(Handle stream, long& counter) {
  LOCK;
  if (ARCH < OLDEST_ARCH) return last_error = cudaErrorNoKernelImageForDevice;
  gpu.kept.clear();
  return enqueue(stream, counter);
}

int launch(Handle stream) {
  if (!gpu.hooks || muted.on) return start(stream, gpu.kernels);
  fprintf(stderr, "null GPU: --compute has nothing to stand in for this kernel\n");
  return last_error = cudaErrorNotSupported;
}

// ---- Work that is done later, under `run --compute`

bool computes() { return gpu.hooks && !muted.on; }

// Returns whether the job went into a graph.
bool submit(Handle stream, Job job) {
  LOCK;
  gpu.queries = 0;
  Capture* capture = capture_of(stream);
  capture ? capture->graph.jobs.push_back(job) : gpu.queues.push(stream, job);
  return capture;
}

Mark end_of(Handle stream) { LOCK; return gpu.queues.end_of(stream); }
Mark mark_of(Handle event) { LOCK; return gpu.marks[event]; }
bool reached(Mark mark) { LOCK; return gpu.queues.reached(mark); }

int run_until(Mark mark) {
  bool failed = gpu.hooks && !reached(mark) && gpu.hooks->run_until(mark.stream, mark.count);
  return failed ? last_error = cudaErrorLaunchFailure : 0;
}

int run_all() {
  for (Mark mark : [] { LOCK; return gpu.queues.ends(); }())
    if (int error = run_until(mark)) return error;
  return 0;
}

int poll(Mark mark) {
  if (!gpu.hooks || reached(mark)) return 0;
  return ++gpu.queries < QUERIES_THAT_WAIT ? cudaErrorNotReady : run_until(mark);
}

// ---- Memory

const Block* block_of(const void* address) {
  auto after = gpu.blocks.upper_bound((const char*)address);
  if (after == gpu.blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return address < start + block.size ? &block : nullptr;
}

bool on_device(const void* address) {
  const Block* block = block_of(address);
  return block && block->device >= 0;
}

void add_block(void* start, size_t size, int where) {
  gpu.blocks[(char*)start] = {size, where};
  gpu.used[where] += size;
  gpu.pinned_bytes = std::max(gpu.pinned_bytes, long(gpu.used[-1]));
}

// The host cannot read or write device memory, here as on a real GPU, unless it is to compute.
int allocate(const char* call, void** out, size_t size, int where) {
  LOCK;
  if (int error = unsafe(call)) return error;
  touch();
  if (!size) return give(out, nullptr);
  if (where >= 0 && gpu.used[where] + size > MEMORY) return cudaErrorMemoryAllocation;
  int access = where < 0 || gpu.hooks ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* start = mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  if (gpu.hooks && where >= 0) memset(start, RUBBISH, size);
  add_block(start, size, where);
  gpu.mallocs++;
  return give(out, start);
}

int release(const char* call, void* start) {
  if (int error = unsafe(call)) return error;
  if (int error = start ? run_all() : 0) return error;
  LOCK;
  if (auto found = gpu.blocks.extract((char*)start)) {
    // The addresses stay taken, so that a stale pointer never leads into a later block.
    mmap(start, found.mapped().size, PROT_NONE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    gpu.used[found.mapped().device] -= found.mapped().size;
    gpu.syncs++;
  }
  return touch();
}

// The host reads zeros, or NULL_GPU_BOOL for a single byte, unless it has just put the bytes
// there itself. DDP depends on that when it compares the ranks' shapes.
void transfer(char* to, const char* from, size_t size) {
  LOCK;
  const char* known = on_device(from) ? nullptr : from;
  if (auto after = gpu.kept.upper_bound(from); !known && after != gpu.kept.begin()) {
    auto& [start, bytes] = *--after;
    if (from + size <= start + bytes.size()) known = bytes.data() + (from - start);
  }
  if (!on_device(to)) {
    known ? memmove(to, known, size) : memset(to, size == 1 && TRUTH, size);
    return;
  }
  std::string bytes = known && size <= LARGEST_KEPT_COPY ? std::string(known, size) : "";
  gpu.kept.erase(gpu.kept.lower_bound(to), gpu.kept.lower_bound(to + size));
  if (!bytes.empty()) gpu.kept[to] = bytes;
}

// As in CUDA, memory that is not pinned is read at once, and waited for if it is written.
Job copying(char* to, const char* from, size_t size) {
  std::string staged = block_of(from) ? "" : std::string(from, size);
  return {{}, [=, is_pageable = !block_of(to)] {
    bool is_there = (is_pageable || block_of(to)) && (staged.size() || block_of(from));
    if (is_there) memmove(to, staged.size() ? staged.data() : from, size);
    return is_there;
  }};
}

int copy(char* to, const char* from, size_t size, Handle stream) {
  {
    LOCK;
    if (!capture_of(stream)) {
      if (on_device(to) && !on_device(from)) gpu.to_device_bytes += size;
      if (on_device(to) && !block_of(from)) gpu.unpinned_bytes += size;
      if (on_device(from) && !on_device(to)) gpu.to_host_bytes += size;
      if (!computes()) transfer(to, from, size);
    }
    enqueue(stream, gpu.copies);
    if (!computes() || !size) return 0;
    submit(stream, copying(to, from, size));
    if (block_of(to)) return 0;
  }
  return run_until(end_of(stream));
}

Job filling(char* to, int value, size_t size) {
  return {{}, [=] { return block_of(to) && memset(to, value, size); }};
}

int fill(char* to, int value, size_t size, Handle stream) {
  if (computes() && size) submit(stream, filling(to, value, size));
  return start(stream, gpu.copies);
}

// cuBLAS scribbles in its workspace, which a graph therefore needs for as long as it lives.
int multiply(Handle stream, char* scratch, size_t size) {
  if (gpu.hooks && size) submit(stream, filling(scratch, RUBBISH, std::min(size, WORKSPACE_WRITTEN)));
  return launch(stream);
}

// ---- What the device says about itself. The runtime and the driver number these alike.

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return ARCH / 10;
    case cudaDevAttrComputeCapabilityMinor: return ARCH % 10;
    case cudaDevAttrMultiProcessorCount: return CARD.processors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return CARD.threads;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return CARD.shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return CARD.shared_per_block_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: return 1024;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 0xffff;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 1 << 16;
    case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    default: return 0;
  }
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// The label gives a function its exported name without a clash with the headers' declaration.
// Parameters after the last one that matters are left out, which the C calling convention allows.
#define API(name, ...) \
  extern "C" int null_##name(__VA_ARGS__) asm(#name); \
  int null_##name(__VA_ARGS__)
#define NOTHING(name) API(name) { return 0; }
#define CREATES(name) API(name, Handle* out) { return create(out); }
#define DESCRIBES(name) API(name, Handle* out) { return give(out, fresh()); }
#define LAUNCHES(name) API(name) { return launch(library_stream); }
#define MULTIPLIES(name) \
  API(name) { return multiply(library_stream, workspace.start, workspace.size); }
#define UNSUPPORTED(name) API(name) { return unsupported(); }

// ---- The counters

extern "C" const char* null_gpu_counters() {
  LOCK;
  thread_local char json[2048];
  std::string contexts;
  for (int one : gpu.contexts) contexts += (contexts.empty() ? "" : ", ") + std::to_string(one);
#define FIELD(name) "\"" #name "\": " + std::to_string(gpu.name) + ", " +
  std::string fields = std::string() + FIELD(kernels) FIELD(graph_launches) FIELD(copies)
      FIELD(syncs) FIELD(illegal) FIELD(graphs) FIELD(captured) FIELD(mallocs)
      FIELD(to_device_bytes) FIELD(to_host_bytes) FIELD(unpinned_bytes) FIELD(pinned_bytes)
      "\"devices\": [" + contexts + "]";
  snprintf(json, sizeof json, "{%s}", fields.c_str());
  return json;
}

// ---- For null_gpu/driver.py

extern "C" void null_gpu_set_hooks(const Hooks* hooks) { gpu.hooks = hooks; }
extern "C" bool null_gpu_mute(bool on) { return std::exchange(muted.on, on); }
extern "C" long null_gpu_muted_launches() { return muted.launches; }
extern "C" Handle null_gpu_muted_stream() { return muted.stream; }
extern "C" bool null_gpu_is_mapped(void* address) { LOCK; return block_of(address); }
extern "C" long null_gpu_queued(Handle stream) { return end_of(stream).count; }
extern "C" int null_gpu_count_launch(Handle stream) { return start(stream, gpu.kernels); }

extern "C" long null_gpu_capture_id(Handle stream) {
  LOCK;
  return capture_of(stream) ? capture_of(stream)->id : 0;
}

extern "C" bool null_gpu_submit(Handle stream, long ticket, Handle after, long count) {
  return submit(stream, {{after, count}, {}, ticket});
}

// Does the jobs on the way to a mark, up to one of Python's. Returns its ticket, and takes it for
// done at the next call; or 0 at the mark, or -1 for a job whose memory is gone.
extern "C" long null_gpu_next_ticket(Handle stream, long count) {
  LOCK;
  static const std::string order = getenv("NULL_GPU_ORDER") ?: "late";
  static std::vector<Handle> running;
  for (Handle one : std::exchange(running, {})) gpu.queues.finish_first(one);
  while (!reached({stream, count})) {
    Handle chosen = gpu.queues.choose({stream, count}, order);
    Job& job = gpu.queues.first(chosen);
    if (job.ticket) return running.push_back(chosen), job.ticket;
    if (job.work && !job.work()) return -1;
    gpu.queues.finish_first(chosen);
  }
  return 0;
}

static const pid_t LOADER = getpid();

__attribute__((destructor)) static void report() {
  if (getpid() != LOADER || gpu.contexts.empty()) return;
  const char* path = getenv("NULL_GPU_LOG");
  FILE* log = path ? fopen(path, "a") : nullptr;
  fprintf(log ? log : stderr, "%s%s\n", log ? "" : "null GPU: ", null_gpu_counters());
  if (log) fclose(log);
}

// ---- Runtime: devices

API(cudaGetDeviceCount, int* out) { return give(out, DEVICES); }
API(cudaGetDevice, int* out) { return give(out, device); }
API(cudaSetDevice, int which) {
  if (which < 0 || which >= DEVICES) return cudaErrorInvalidDevice;
  device = which;
  return touch();
}
API(cudaDeviceGetAttribute, int* out, int which) { return give(out, attribute(which)); }
API(cudaGetDeviceProperties, cudaDeviceProp* out, int which) {
  *out = {};
  snprintf(out->name, sizeof out->name, "Null %s", CARD.name);
  out->uuid.bytes[0] = out->pciBusID = which;
  out->totalGlobalMem = MEMORY;
  out->major = ARCH / 10, out->minor = ARCH % 10;
  out->multiProcessorCount = CARD.processors;
  out->maxThreadsPerMultiProcessor = CARD.threads;
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->regsPerBlock = out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->warpSize = out->maxBlocksPerMultiProcessor = 32;
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
  out->maxThreadsDim[2] = 64;
  for (int axis : {0, 1, 2}) out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  return 0;
}
API(cudaDeviceGetPCIBusId, char* out, int size, int which) {
  snprintf(out, size, "0000:%02x:00.0", which);
  return 0;
}
API(cudaDeviceCanAccessPeer, int* out) { return give(out, 0); }
API(cudaDriverGetVersion, int* out) { return give(out, CUDA_VERSION); }
API(cudaRuntimeGetVersion, int* out) { return give(out, CUDA_VERSION); }
API(cudaGetDriverEntryPointByVersion, const char* name, void** out, int, long, int* status) {
  void* own = dlsym(RTLD_DEFAULT, name);
  give(status, cudaDriverEntryPointSuccess);
  return give(out, own ? own : (void*)unsupported);
}
API(cudaGetLastError) { return std::exchange(last_error, 0); }
API(cudaPeekAtLastError) { return last_error; }
NOTHING(cudaProfilerStart) NOTHING(cudaProfilerStop)

// ---- Runtime: memory

API(cudaMalloc, void** out, size_t size) { return allocate("cudaMalloc", out, size, device); }
API(cudaHostAlloc, void** out, size_t size) { return allocate("cudaHostAlloc", out, size, -1); }
API(cudaFree, void* start) { return release("cudaFree", start); }
API(cudaFreeHost, void* start) { return release("cudaFreeHost", start); }
API(cudaHostRegister, char* start, size_t size) {
  LOCK;
  if (int error = unsafe("cudaHostRegister")) return error;
  if (!CAN_PIN) return last_error = cudaErrorOperatingSystem;
  if (block_of(start)) return last_error = cudaErrorHostMemoryAlreadyRegistered;
  add_block(start, size, -1);
  return touch();
}
API(cudaHostUnregister, char* start) {
  if (int error = run_all()) return error;
  LOCK;
  auto found = gpu.blocks.extract(start);
  if (!found) return last_error = cudaErrorHostMemoryNotRegistered;
  gpu.used[-1] -= found.mapped().size;
  return 0;
}
API(cudaMemGetInfo, size_t* left, size_t* total) {
  LOCK;
  *left = MEMORY - gpu.used[device], *total = MEMORY;
  return touch();
}
API(cudaPointerGetAttributes, cudaPointerAttributes* out, void* address) {
  LOCK;
  *out = {};
  if (const Block* block = block_of(address)) {
    out->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = std::max(block->device, 0);
    out->devicePointer = address;
  }
  return 0;
}
API(cudaMemcpyAsync, char* to, char* from, size_t size, int, Handle stream) {
  return copy(to, from, size, stream);
}
API(cudaMemcpyPeerAsync, char* to, int, char* from, int, size_t size, Handle stream) {
  return copy(to, from, size, stream);
}
API(cudaMemcpy, char* to, char* from, size_t size) {
  return copy(to, from, size, nullptr) ?: await("cudaMemcpy", nullptr) ?: run_until(end_of(nullptr));
}
API(cudaMemsetAsync, char* to, int value, size_t size, Handle stream) {
  return fill(to, value, size, stream);
}
API(cudaMemset, char* to, int value, size_t size) { return fill(to, value, size, nullptr); }

// ---- Runtime: kernels

DESCRIBES(__cudaGetKernel) NOTHING(cudaFuncSetAttribute)
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, Handle stream) {
  pending = {grid, block, shared, stream};
  return 0;
}
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, Handle* stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared;
  return give(stream, pending.stream);
}
API(__cudaLaunchKernel, Handle, dim3, dim3, void*, size_t, Handle stream) { return launch(stream); }
API(cudaLaunchKernel, Handle, dim3, dim3, void*, size_t, Handle stream) { return launch(stream); }
API(cudaLaunchKernelExC, cudaLaunchConfig_t* config) { return launch(config->stream); }
API(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  *out = {};
  out->binaryVersion = out->ptxVersion = ARCH;
  out->maxThreadsPerBlock = 1024, out->numRegs = 32;
  return 0;
}
API(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* out) { return give(out, 2); }

// ---- Runtime: streams and events. Without `--compute`, all work is done as soon as it is queued.

CREATES(cudaStreamCreate) CREATES(cudaStreamCreateWithFlags) CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags) NOTHING(cudaStreamDestroy)
API(cudaDeviceGetStreamPriorityRange, int* least, int* most) {
  return give(least, 0) + give(most, -5);
}
API(cudaStreamGetPriority, Handle, int* out) { return give(out, 0); }
API(cudaStreamQuery, Handle stream) { return query("cudaStreamQuery", stream) ?: poll(end_of(stream)); }
API(cudaEventQuery, Handle event) { return query("cudaEventQuery", event) ?: poll(mark_of(event)); }
API(cudaEventSynchronize, Handle event) {
  return await("cudaEventSynchronize", event) ?: run_until(mark_of(event));
}
API(cudaStreamSynchronize, Handle stream) {
  return touch() ?: await("cudaStreamSynchronize", stream) ?: run_until(end_of(stream));
}
API(cudaDeviceSynchronize) {
  Handle capturing = [] { LOCK; return gpu.captures.empty() ? nullptr : gpu.captures.begin()->first; }();
  return touch() ?: await("cudaDeviceSynchronize", capturing) ?: run_all();
}
// Each launch takes a millisecond, so that a tuner prefers fewer kernels.
API(cudaEventElapsedTime, float* milliseconds, Handle begin, Handle end) {
  LOCK;
  return give(milliseconds, std::max(1L, gpu.times[end] - gpu.times[begin]));
}
API(cudaEventDestroy, Handle event) {
  LOCK;
  gpu.origin.erase(event), gpu.marks.erase(event), gpu.times.erase(event);
  return 0;
}
API(cudaEventRecord, Handle event, Handle stream) {
  LOCK;
  gpu.times[event] = gpu.kernels + gpu.copies;
  if (capture_of(stream)) gpu.origin[event] = gpu.origin[stream];
  else gpu.origin.erase(event);
  if (gpu.hooks) gpu.marks[event] = end_of(stream);
  return touch();
}
API(cudaEventRecordWithFlags, Handle event, Handle stream, unsigned external) {
  return null_cudaEventRecord(event, external ? nullptr : stream);
}
API(cudaStreamWaitEvent, Handle stream, Handle event, unsigned external) {
  LOCK;
  Capture *waiting = capture_of(stream), *awaited = capture_of(event);
  if (waiting && waiting != awaited && !external)
    return refuse("waiting for work outside the graph", *waiting);
  if (awaited && !stream) return refuse("using the default stream", *awaited);
  if (awaited) gpu.origin[stream] = gpu.origin[event];
  else if (gpu.hooks) submit(stream, {mark_of(event)});
  return touch();
}

// ---- Runtime: graphs

API(cudaThreadExchangeStreamCaptureMode, int* mode) { std::swap(*mode, capture_mode); return 0; }
API(cudaStreamBeginCapture, Handle stream, int mode) {
  LOCK;
  if (!stream || capture_of(stream)) return gpu.illegal++, cudaErrorStreamCaptureUnsupported;
  gpu.captures[stream] = {long(fresh()), pthread_self(), mode};
  gpu.origin[stream] = stream;
  return touch();
}
API(cudaStreamEndCapture, Handle stream, Handle* graph) {
  LOCK;
  auto ended = gpu.captures.extract(stream);
  if (!ended) return cudaErrorIllegalState;
  std::erase_if(gpu.origin, [&](auto& entry) { return entry.second == stream; });
  if (ended.mapped().broken) return cudaErrorStreamCaptureInvalidated;
  gpu.graphs++;
  gpu.recorded[*graph = Handle(ended.mapped().id)] = std::move(ended.mapped().graph);
  return 0;
}
API(cudaStreamGetCaptureInfo, Handle stream, int* status, long* id, Handle* graph, void** needs,
    void** edges, size_t* count) {
  LOCK;
  Capture* capture = capture_of(stream);
  if (capture) give(id, capture->id), give(graph, capture->id);
  give(needs, nullptr), give(edges, nullptr), give(count, 0);
  return give(status, capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
API(cudaStreamIsCapturing, Handle stream, int* status) {
  return null_cudaStreamGetCaptureInfo(stream, status, 0, 0, 0, 0, 0);
}
API(cudaGraphGetNodes, Handle graph, void*, size_t* count) {
  LOCK;
  return give(count, gpu.recorded[graph].nodes);
}
API(cudaGraphLaunch, Handle graph, Handle stream) {
  LOCK;
  for (const Job& job : gpu.recorded[graph].jobs) submit(stream, job);
  return start(stream, gpu.graph_launches);
}
API(cudaGraphInstantiateWithFlags, Handle* out, Handle graph) { return touch() + give(out, graph); }
NOTHING(cudaGraphDestroy)
API(cudaGraphExecDestroy) { return unsafe("cudaGraphExecDestroy"); }
DESCRIBES(cudaUserObjectCreate) NOTHING(cudaGraphRetainUserObject) NOTHING(cudaUserObjectRelease)

// ---- Driver, through which Triton and Inductor load and launch their kernels

NOTHING(cuInit) NOTHING(cuCtxSetLimit) NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig)
CREATES(cuModuleLoad) CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction) NOTHING(cuModuleUnload)
NOTHING(cuTensorMapEncodeTiled) NOTHING(cuTensorMapEncodeIm2col)
NOTHING(cuLogsRegisterCallback) NOTHING(cuLogsUnregisterCallback)
UNSUPPORTED(cuGetExportTable) UNSUPPORTED(cuGetProcAddress_v2)
UNSUPPORTED(cuLinkCreate_v2) UNSUPPORTED(cuLinkAddData_v2) UNSUPPORTED(cuLinkComplete)
API(cuDriverGetVersion, int* out) { return give(out, CUDA_VERSION); }
API(cuGetErrorString, int, const char** out) { return give(out, "refused by the null GPU"); }
API(cuDeviceGetCount, int* out) { return give(out, DEVICES); }
API(cuDeviceGet, int* out, int which) { return give(out, which); }
API(cuDeviceGetAttribute, int* out, int which) { return give(out, attribute(which)); }
// A device's context is its number plus one.
API(cuDevicePrimaryCtxRetain, long* out, int which) {
  LOCK;
  gpu.contexts.insert(which);
  return give(out, which + 1);
}
API(cuDevicePrimaryCtxGetState, int which, unsigned* flags, int* active) {
  LOCK;
  return give(flags, 0) + give(active, gpu.contexts.count(which));
}
API(cuCtxGetCurrent, long* out) { LOCK; return give(out, gpu.contexts.count(device) * (device + 1)); }
API(cuCtxSetCurrent, long context) { return context ? give(&device, context - 1) : 0; }
API(cuCtxGetDevice, int* out) { return give(out, device); }
API(cuCtxGetLimit, size_t* out) { return give(out, 0); }
API(cuFuncGetAttribute, int* out, int which) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(out, 1024);
  return give(out, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* out) { return give(out, 2); }
API(cuOccupancyMaxActiveClusters, int* out) { return give(out, 2); }
API(cuPointerGetAttribute, void** out, int which, void* address) {
  LOCK;
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unsupported();
  return block_of(address) ? give(out, address) : CUDA_ERROR_INVALID_VALUE;
}
API(cuLaunchKernel, Handle, int, int, int, int, int, int, int, Handle stream) { return launch(stream); }
API(cuLaunchCooperativeKernel, Handle, int, int, int, int, int, int, int, Handle stream) {
  return launch(stream);
}
API(cuLaunchKernelEx, CUlaunchConfig* config) { return launch(config->hStream); }

// ---- cuBLAS and cuFFT. Each call counts as one kernel.

API(cublasCreate_v2, Handle* out) { return unsafe("cublasCreate") ? 1 : create(out); }
API(cublasSetStream_v2, Handle, Handle stream) { return give(&library_stream, stream); }
API(cublasGetMathMode, Handle, int* out) { return give(out, 0); }
API(cublasGetPointerMode_v2, Handle, int* out) { return give(out, 0); }
NOTHING(cublasDestroy_v2) NOTHING(cublasSetMathMode) NOTHING(cublasSetPointerMode_v2)
API(cublasSetWorkspace_v2, Handle, char* start, size_t size) { return workspace = {start, size}, 0; }
NOTHING(cublasSetSmCountTarget)
MULTIPLIES(cublasGemmEx) MULTIPLIES(cublasGemmStridedBatchedEx) MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemm_v2) MULTIPLIES(cublasSgemmStridedBatched) MULTIPLIES(cublasSgemv_v2)
MULTIPLIES(cublasDgemm_v2) MULTIPLIES(cublasDgemmStridedBatched) MULTIPLIES(cublasDgemv_v2)
MULTIPLIES(cublasDotEx) MULTIPLIES(cublasSdot_v2) MULTIPLIES(cublasDdot_v2)

#define LT_DESCRIPTOR(kind) \
  DESCRIBES(cublasLt##kind##Create) NOTHING(cublasLt##kind##SetAttribute) NOTHING(cublasLt##kind##Destroy)
LT_DESCRIPTOR(MatmulDesc) LT_DESCRIPTOR(MatmulPreference) LT_DESCRIPTOR(MatrixLayout)
#define SEVEN_HANDLES Handle, Handle, Handle, Handle, Handle, Handle, Handle
API(cublasLtMatmulAlgoGetHeuristic, SEVEN_HANDLES, int, void*, int* found) { return give(found, 1); }
API(cublasLtMatmul, SEVEN_HANDLES, Handle, Handle, Handle, Handle, Handle, Handle, char* scratch,
    size_t size, Handle stream) {
  return multiply(stream, scratch, size);
}

API(cufftCreate, int* out) { return give(out, 1); }
API(cufftXtMakePlanMany, int, int, void*, void*, long, long, int, void*, long, long, int, long,
    size_t* workspace) {
  return give(workspace, 0);
}
API(cufftSetStream, int, Handle stream) { return give(&library_stream, stream); }
NOTHING(cufftDestroy) NOTHING(cufftSetAutoAllocation) NOTHING(cufftSetWorkArea) LAUNCHES(cufftXtExec)

// ---- cuDNN, which has one engine for everything, and needs no workspace

API(cudnnCreate, Handle* out) { return unsafe("cudnnCreate") ? 1 : create(out); }
API(cudnnSetStream, Handle, Handle stream) { return give(&library_stream, stream); }
API(cudnnGetStream, Handle, Handle* out) { return give(out, library_stream); }
DESCRIBES(cudnnCreateTensorDescriptor) NOTHING(cudnnSetTensorNdDescriptor)
NOTHING(cudnnDestroyTensorDescriptor)
API(cudnnBackendCreateDescriptor, int, Handle* out) { return give(out, fresh()); }
NOTHING(cudnnBackendSetAttribute) NOTHING(cudnnBackendFinalize) NOTHING(cudnnBackendDestroyDescriptor)
API(cudnnBackendGetAttribute, Handle, int name, int type, long wanted, long* count, void* out) {
  const int INT64 = 3, DESCRIPTOR = 15, HEURISTIC_RESULTS = 202;
  if (type == INT64 && wanted && out) give((long*)out, 0);
  return give(count, type == INT64 || (type == DESCRIPTOR && name == HEURISTIC_RESULTS));
}
LAUNCHES(cudnnBackendExecute) LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx) LAUNCHES(cudnnBatchNormalizationBackwardEx)
API(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, Handle, int, int, Handle, Handle,
    size_t* out) {
  return give(out, 0);
}
API(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SEVEN_HANDLES, Handle, size_t* out) {
  return give(out, 0);
}
API(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SEVEN_HANDLES, Handle, Handle, Handle,
    size_t* out) {
  return give(out, 0);
}

// ---- NCCL. Without `--compute` nothing is sent: a rank hears its own values from all the others.

struct Communicator { int size, rank; };
struct UniqueId { char bytes[128]; };

static int exchange(Communicator* group, const char* name, void* from, void* to, size_t count,
                    int type, int operation, Handle stream) {
  enqueue(stream, gpu.kernels);
  return gpu.hooks && gpu.hooks->collective(group, name, from, to, count, type, operation, stream);
}

API(ncclGetUniqueId, UniqueId* out) {
  unsigned long number = 0;
  if (getrandom(&number, sizeof number, 0) < 0) return 1;
  *out = {};
  snprintf(out->bytes, sizeof out->bytes, "%016lx", number);
  return 0;
}
API(ncclCommInitRankConfig, Communicator** out, int size, UniqueId id, int rank) {
  *out = new Communicator{size, rank};
  return touch() ?: gpu.hooks && gpu.hooks->connect(*out, id.bytes, size, rank);
}
API(ncclCommCount, Communicator* group, int* out) { return give(out, group->size); }
API(ncclCommUserRank, Communicator* group, int* out) { return give(out, group->rank); }
API(ncclCommGetAsyncError, Handle, int* out) { return give(out, 0); }
NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd) NOTHING(ncclCommDestroy) NOTHING(ncclCommAbort)
API(ncclCommFinalize) { return run_all() != 0; }
API(ncclAllGather, char* own, char* all, size_t count, int type, Communicator* group, Handle stream) {
  const size_t TYPE_SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}, size = count * TYPE_SIZES[type];
  for (int rank = 0; rank < group->size && !gpu.hooks; rank++) transfer(all + rank * size, own, size);
  return exchange(group, "all_gather", own, all, count, type, 0, stream);
}
API(ncclBcast, void* both, size_t count, int type, int root, Communicator* group, Handle stream) {
  return exchange(group, "broadcast", both, both, count, type, root, stream);
}
#define COLLECTIVE(function, name) \
  API(function, void* from, void* to, size_t count, int type, int operation, Communicator* group, \
      Handle stream) { return exchange(group, name, from, to, count, type, operation, stream); }
COLLECTIVE(ncclAllReduce, "all_reduce") COLLECTIVE(ncclReduceScatter, "reduce_scatter")
COLLECTIVE(ncclBroadcast, "broadcast")
