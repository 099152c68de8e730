// The CUDA runtime and driver, as far as torch needs them to believe in a GPU. See docs/testing.md.
//
// Arguments that a function ignores are left off the end of its list, which the C calling convention allows.
// What only has to succeed is not here: `run` generates it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

#define MOST_GPUS 16
#define PAGE ((size_t)2 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef cudaError_t Status;

// The limits of a compute capability, and the size of one card that has it.
typedef struct {
    int sm, threads_per_sm, blocks_per_sm, shared_kib_per_sm, shared_kib_per_block, sms, l2_mib, bus_bits;
} Card;

static const Card CARDS[] = {
    {75, 1024, 16, 64, 64, 40, 4, 256},         // T4
    {80, 2048, 32, 164, 163, 108, 40, 5120},    // A100
    {86, 1536, 16, 100, 99, 82, 6, 384},        // RTX 3090
    {89, 1536, 24, 100, 99, 128, 72, 384},      // RTX 4090
    {90, 2048, 32, 228, 227, 132, 50, 5120},    // H100 SXM, H200
    {100, 2048, 32, 228, 227, 148, 126, 8192},  // B200
    {120, 1536, 24, 100, 99, 170, 96, 512},     // RTX 5090
};

static Card card;
static int gpus;
static size_t most_pinned;  // a larger pinned buffer is addresses alone
static _Atomic size_t capacity;
static _Thread_local int current;
static _Thread_local Status last_error;

static void refuse(const char *name, const char *wanted) {
    fprintf(stderr, "cuda-stub: %s=%s must be %s\n", name, getenv(name), wanted);
    exit(2);
}

static double setting(const char *name, double otherwise, double most, const char *wanted) {
    char *text = getenv(name), *end;
    if (!text || !*text) return otherwise;
    double value = strtod(text, &end);
    if (*end || !(value > 0 && value <= most)) refuse(name, wanted);
    return value;
}

static int whole_setting(const char *name, int otherwise, int most, const char *wanted) {
    double value = setting(name, otherwise, most, wanted);
    if (value != (int)value) refuse(name, wanted);
    return value;
}

// torch counts the devices before all else, so a script may still set the variables before it imports torch.
static void configure(void) {
    if (gpus) return;
    const char *known = "75, 80, 86, 89, 90, 100 or 120";
    int sm = whole_setting("STUB_SM", 80, 1000, known);
    for (size_t i = 0; i < COUNT(CARDS); i++)
        if (CARDS[i].sm == sm) card = CARDS[i];
    if (!card.sm) refuse("STUB_SM", known);
    card.sms = whole_setting("STUB_SMS", card.sms, 1024, "a whole number from 1 to 1024");
    capacity = setting("STUB_GIB", 80, 4096, "over 0 and at most 4096") * (1 << 30);
    most_pinned = setting("STUB_PINNED_MIB", 1 << 30, 1 << 30, "over 0 and at most 2**30") * (1 << 20);
    gpus = whole_setting("STUB_GPUS", 1, MOST_GPUS, "a whole number from 1 to 16");
}

// What each device can hand out. What is already allocated stays, even if it is more.
size_t stub_capacity(void) { return configure(), capacity; }
void stub_set_capacity(size_t bytes) { configure(), capacity = bytes; }

// ------------------------------------------------------------------------------------------------ Counters

enum { SYNCS, LAUNCHES, TO_DEVICE, TO_HOST, ON_DEVICE, CONTEXTS };
static const char *const NAMES[] = {"syncs", "launches", "to_device", "to_host", "on_device", "contexts"};
static _Atomic int64_t counters[COUNT(NAMES)];

int64_t stub_count(const char *name) {
    for (size_t i = 0; i < COUNT(NAMES); i++)
        if (!strcmp(name, NAMES[i])) return counters[i];
    return -1;
}

// As in CUDA 12 and later, a device gets its context when a thread selects it or gives it work.
static Status touch(void) { return counters[CONTEXTS] |= 1 << current, cudaSuccess; }
static Status tally(int counter, size_t amount) { return counters[counter] += amount, touch(); }

// -------------------------------------------------------------------------------------------------- Errors

static Status fail(Status error) { return last_error = error; }
Status cudaPeekAtLastError(void) { return last_error; }

Status cudaGetLastError(void) {
    Status error = last_error;
    return last_error = cudaSuccess, error;
}

// ------------------------------------------------------------------------------------------------- Devices

Status cudaGetDeviceCount(int *count) { return configure(), *count = gpus, 0; }
Status cudaGetDevice(int *device) { return *device = current, 0; }
Status cudaDriverGetVersion(int *version) { return *version = STUB_VERSION, 0; }
Status cudaRuntimeGetVersion(int *version) { return *version = STUB_VERSION, 0; }
Status cudaDeviceCanAccessPeer(int *can) { return *can = 1, 0; }
Status cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, 0; }

Status cudaSetDevice(int device) {
    if (device < 0 || device >= gpus) return fail(cudaErrorInvalidDevice);
    return current = device, touch();
}

Status cudaGetDeviceProperties(struct cudaDeviceProp *found, int device) {
    configure();
    *found = (struct cudaDeviceProp){
        .major = card.sm / 10, .minor = card.sm % 10, .multiProcessorCount = card.sms,
        .totalGlobalMem = capacity, .l2CacheSize = card.l2_mib << 20, .memoryBusWidth = card.bus_bits,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = card.threads_per_sm,
        .maxBlocksPerMultiProcessor = card.blocks_per_sm, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 << 10, .sharedMemPerMultiprocessor = card.shared_kib_per_sm << 10,
        .sharedMemPerBlockOptin = card.shared_kib_per_block << 10,
        .unifiedAddressing = 1, .cooperativeLaunch = 1, .pciBusID = device,
    };
    snprintf(found->name, sizeof found->name, "Stub sm_%d", card.sm);
    return 0;
}

Status cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp all;
    cudaGetDeviceProperties(&all, device);
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = all.major, 0;
    case cudaDevAttrComputeCapabilityMinor: return *value = all.minor, 0;
    case cudaDevAttrMultiProcessorCount: return *value = all.multiProcessorCount, 0;
    case cudaDevAttrMaxRegistersPerBlock: return *value = all.regsPerBlock, 0;
    case cudaDevAttrWarpSize: return *value = all.warpSize, 0;
    case cudaDevAttrMaxThreadsPerBlock: return *value = all.maxThreadsPerBlock, 0;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return *value = all.maxThreadsPerMultiProcessor, 0;
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ:
        return *value = all.maxGridSize[attribute - cudaDevAttrMaxGridDimX], 0;
    case cudaDevAttrMaxSharedMemoryPerBlock: return *value = all.sharedMemPerBlock, 0;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return *value = all.sharedMemPerBlockOptin, 0;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return *value = all.sharedMemPerMultiprocessor, 0;
    default: return *value = 0, 0;
    }
}

// -------------------------------------------------------------------------------------------------- Memory

typedef struct Range {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int device;
    size_t charged;  // against the device's capacity
    struct Range *next;
} Range;

static Range *ranges;
static size_t used[MOST_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t room_on(int device) { return used[device] < capacity ? capacity - used[device] : 0; }

// A device's memory is addresses alone. The host cannot read them, as on a real card, and they cost no RAM.
static Status claim(void **start, size_t size, enum cudaMemoryType type, int device, size_t charged) {
    if (!size) return *start = NULL, 0;
    int access = type != cudaMemoryTypeHost ? PROT_NONE : size <= most_pinned ? PROT_READ | PROT_WRITE : PROT_READ;
    void *mapped = MAP_FAILED;
    pthread_mutex_lock(&lock);
    if (charged <= room_on(device))
        mapped = mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped != MAP_FAILED) {
        Range *range = malloc(sizeof *range);
        *range = (Range){*start = mapped, size, type, device, charged, ranges};
        ranges = range;
        used[device] += charged;
    }
    pthread_mutex_unlock(&lock);
    return mapped == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

static Status release(void *start) {
    pthread_mutex_lock(&lock);
    Range **link = &ranges;
    while (*link && (*link)->start != start) link = &(*link)->next;
    Range *range = *link;
    if (range) {
        *link = range->next;
        used[range->device] -= range->charged;
        munmap(start, range->size);
        free(range);
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

Status cudaMalloc(void **start, size_t size) {
    touch();
    Status error = claim(start, size, cudaMemoryTypeDevice, current, (size + PAGE - 1) / PAGE * PAGE);
    return error ? fail(error) : 0;
}

Status cudaHostAlloc(void **start, size_t size) {
    touch();
    Status error = claim(start, size, cudaMemoryTypeHost, current, 0);
    return error ? fail(error) : 0;
}

Status cudaDeviceSynchronize(void);
Status cudaFree(void *start) { return start ? cudaDeviceSynchronize() : touch(), release(start); }
Status cudaFreeHost(void *start) { return release(start); }

Status cudaMemGetInfo(size_t *free, size_t *total) {
    return *free = room_on(current), *total = capacity, touch();
}

Status cudaPointerGetAttributes(struct cudaPointerAttributes *found, char *address) {
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .hostPointer = address};
    pthread_mutex_lock(&lock);
    Range *range = ranges;
    while (range && (size_t)(address - range->start) >= range->size) range = range->next;
    if (range) found->type = range->type, found->device = range->device, found->devicePointer = address;
    pthread_mutex_unlock(&lock);
    return 0;
}

// How a CUmemAllocationProp begins.
typedef struct { int type, handle_types, location_type, device; } Placement;

// For `expandable_segments:True`: addresses are reserved apart from the memory that is charged.
int cuMemAddressReserve(void **start, size_t size) {
    return claim(start, size, cudaMemoryTypeDevice, current, 0);
}
int cuMemAddressFree(void *start) { return release(start); }
int cuMemCreate(void **handle, size_t size, const Placement *where) {
    return claim(handle, 1, cudaMemoryTypeDevice, where->device, size);
}
int cuMemRelease(void *handle) { return release(handle); }
int cuMemGetAllocationGranularity(size_t *size) { return *size = PAGE, 0; }

// ------------------------------------------------------------------------------------------------- Kernels

// Every read from a device gives zeros, except that `all()` holds: else no tensor would equal its own copy.
// Over one element `all()` launches no kernel, so the one that `==` and `!=` share has to count too.
static const void *true_kernels[4096];
static size_t true_kernel_count;
static _Thread_local const void *last_kernel;

void __cudaRegisterFunction(void *binary, const void *kernel, const char *name) {
    int is_true = strstr(name, "15and_kernel_cuda") || strstr(name, "16CompareEqFunctor");
    if (is_true && true_kernel_count < COUNT(true_kernels)) true_kernels[true_kernel_count++] = kernel;
}

static int last_result_is_true(void) {
    for (size_t i = 0; i < true_kernel_count; i++)
        if (true_kernels[i] == last_kernel) return 1;
    return 0;
}

Status cudaLaunchKernel(const void *kernel) { return last_kernel = kernel, tally(LAUNCHES, 1); }
Status __cudaLaunchKernel(const void *kernel) { return cudaLaunchKernel(kernel); }
Status cudaLaunchKernelExC(void *config, const void *kernel) { return cudaLaunchKernel(kernel); }
int cuLaunchKernel(const void *kernel) { return cudaLaunchKernel(kernel); }
Status __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }

void *__cudaRegisterFatBinary(void) {
    static void *binary;
    return &binary;
}

Status cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
    kernel->ptxVersion = kernel->binaryVersion = card.sm == 89 ? 86 : card.sm;  // torch has no code for 89
    kernel->maxThreadsPerBlock = 1024, kernel->numRegs = 32, kernel->maxDynamicSharedSizeBytes = 48 << 10;
    return kernel->sharedSizeBytes = kernel->constSizeBytes = kernel->localSizeBytes = 0;
}

// -------------------------------------------------------------------------------------------------- Copies

static int is_on_device(const void *address) {
    struct cudaPointerAttributes found;
    return cudaPointerGetAttributes(&found, (char *)address), found.type == cudaMemoryTypeDevice;
}

int stub_is_pinned(const void *address) {
    struct cudaPointerAttributes found;
    return cudaPointerGetAttributes(&found, (char *)address), found.type == cudaMemoryTypeHost;
}

static int has_no_contents(const char *address) {
    pthread_mutex_lock(&lock);
    Range *range = ranges;
    while (range && (size_t)(address - range->start) >= range->size) range = range->next;
    int found = range && range->size > most_pinned;
    pthread_mutex_unlock(&lock);
    return found;
}

// Whole pages are given back rather than written, so that a large copy takes neither time nor RAM.
static void clear(char *start, size_t size) {
    size_t page = 64 << 10, head = -(uintptr_t)start % page;
    size_t body = size > head ? (size - head) / page * page : 0;
    if (body && !madvise(start + head, body, MADV_DONTNEED))
        memset(start, 0, head), memset(start + head + body, 0, size - head - body);
    else
        memset(start, 0, size);
}

// Told of each copy to the host, whose bytes it may then change.
static void (*_Atomic on_read)(void *target, size_t size);
void stub_on_read(void (*callback)(void *, size_t)) { on_read = callback; }

// Told of each copy between the host and a device, from any thread.
typedef void (*CopyCallback)(const void *device, const void *host, size_t size, void *stream, int inbound, int pinned);
static _Atomic CopyCallback on_copy;
void stub_on_copy(CopyCallback callback) { on_copy = callback; }

static void announce(const void *device, const void *host, size_t size, void *stream, int inbound) {
    CopyCallback callback = on_copy;
    if (callback) callback(device, host, size, stream, inbound, stub_is_pinned(host));
}

Status cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, void *stream) {
    int from_device = is_on_device(source);
    if (from_device != is_on_device(target))
        announce(from_device ? source : target, from_device ? target : source, size, stream, !from_device);
    if (is_on_device(target)) return tally(from_device ? ON_DEVICE : TO_DEVICE, size);
    if (!from_device) return memmove(target, source, size), 0;
    if (has_no_contents(target)) return tally(TO_HOST, size);
    clear(target, size);
    if (size == 1) *(char *)target = last_result_is_true();
    void (*callback)(void *, size_t) = on_read;
    if (callback) callback(target, size);
    return tally(TO_HOST, size);
}

Status cudaMemcpy(void *target, const void *source, size_t size) {
    return tally(SYNCS, 1), cudaMemcpyAsync(target, source, size, 0, NULL);
}

// -------------------------------------------------------------------------------------- Streams and events

// Work is over as soon as it is queued, so a stream or an event is a number and no more.
static Status new_handle(void **handle) {
    static _Atomic uintptr_t last = 0x1000;
    return *handle = (void *)(last += 16), touch();
}

#define MAKES_HANDLE(name) Status name(void **handle) { return new_handle(handle); }
MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cudnnCreate)

// Each call that puts work in order waits in a log for timeline.py. A callback would not do: some are made under
// the allocator's lock, or while Python unwinds an exception.
enum { RECORD, WAIT, QUERY, EVENT_SYNC, STREAM_SYNC, DEVICE_SYNC };
typedef struct { void *event, *stream, *freed; pthread_t thread; int kind, device; } Entry;
static Entry entries[1 << 16];
static size_t entries_made, entries_taken;

static Status note(int kind, void *event, void *stream, void *freed) {
    pthread_mutex_lock(&lock);
    entries[entries_made++ % COUNT(entries)] = (Entry){event, stream, freed, pthread_self(), kind, current};
    return pthread_mutex_unlock(&lock), 0;
}

int stub_take_entry(Entry *found) {
    pthread_mutex_lock(&lock);
    if (entries_made - entries_taken > COUNT(entries)) entries_taken = entries_made - COUNT(entries);
    int is_left = entries_taken < entries_made;
    if (is_left) *found = entries[entries_taken++ % COUNT(entries)];
    return pthread_mutex_unlock(&lock), is_left;
}

// As it frees memory, torch's allocator records an event on each stream that `record_stream` has named.
static _Thread_local void *freeing;
void stub_note_free(void *address) { freeing = address; }

Status cudaEventRecord(void *event, void *stream) { return note(RECORD, event, stream, freeing); }
Status cudaEventRecordWithFlags(void *event, void *stream) { return note(RECORD, event, stream, NULL); }
Status cudaStreamWaitEvent(void *stream, void *event) { return note(WAIT, event, stream, NULL); }
Status cudaEventQuery(void *event) { return note(QUERY, event, NULL, NULL); }
Status cudaDeviceSynchronize(void) { return tally(SYNCS, 1), note(DEVICE_SYNC, NULL, NULL, NULL); }
Status cudaStreamSynchronize(void *stream) { return tally(SYNCS, 1), note(STREAM_SYNC, NULL, stream, NULL); }
// An event knows its own device, so this makes no context.
Status cudaEventSynchronize(void *event) { return counters[SYNCS]++, note(EVENT_SYNC, event, NULL, NULL); }
Status cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }
Status cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0, 0; }
Status cudaStreamIsCapturing(void *stream, int *status) { return *status = cudaStreamCaptureStatusNone, 0; }
Status cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
Status cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), 0; }

// -------------------------------------------------------------------------------------------------- Driver

static int has_context(int device) { return counters[CONTEXTS] >> device & 1; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuCtxGetCurrent(void **context) { return *context = has_context(current) ? &used[current] : NULL, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "not supported by cuda-stub", 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = has_context(device), 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return counters[CONTEXTS] |= 1 << device, *context = &used[device], 0;
}

// For Triton, which compiles its kernels as ever and launches them through the driver.
int cuInit(void) { return configure(), 0; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuLaunchKernelEx(void *config, const void *kernel) { return cudaLaunchKernel(kernel); }
int cuPointerGetAttribute(void **found, int attribute, void *address) { return *found = address, 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }

// NVRTC asks for this once cuInit has succeeded, and crashes without it. Ops such as erfinv compile with NVRTC.
int cuGetExportTable(const void **table) { return *table = NULL, cudaErrorNotSupported; }

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    return *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0, 0;
}

int nvmlDeviceGetCount_v2(int *count) { return cudaGetDeviceCount(count); }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 0; }

static int unsupported(void) { return cudaErrorNotSupported; }

Status cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *result) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : unsupported;
    if (result) *result = cudaDriverEntryPointSuccess;
    return 0;
}

Status cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags,
                                        int *result) {
    return cudaGetDriverEntryPoint(name, function, flags, result);
}
