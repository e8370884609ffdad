// One multiprocessor, which runs a grid's blocks one after another. Each thread is a fiber.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "calls.h"

namespace sim {

constexpr unsigned LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 128 << 10;
constexpr unsigned STATIC_BYTES = 48 << 10, DYNAMIC_BYTES = 228 << 10, MOST_STATICS = 64, MOST_COPIES = 256;
// Between two arrays in shared memory, so that a small overrun lands in neither.
constexpr unsigned GAP_BYTES = 64;
constexpr unsigned SHARED_BYTES = DYNAMIC_BYTES + STATIC_BYTES + MOST_STATICS * (GAP_BYTES + 16);
// As a float of any width, this is a NaN.
constexpr int POISON = 0xff;

struct Region { uintptr_t start, bytes; };

// Rust has the same struct.
struct Job {
    const Export* kernel;
    const void* const* parameters;
    const Region* spans;
    size_t span_count;
    Index blocks;
    unsigned threads, dynamic_bytes, shared_limit;
    uint64_t seed;
};

enum Wait { DONE, BARRIER, WARP_BARRIER, BALLOT, SHUFFLE, MATRICES, TRANSPOSED, MMA };

struct Copy { void* to; const void* from; unsigned bytes, group; };

struct Thread {
    void* resume;
    char* stack;
    unsigned index;
    bool has_awaited;
    Wait wait;
    int line;
    // The operands of a warp's operation, and then its results.
    unsigned word, from, b[2];
    const void* row;
    Words a;
    Floats d;
    unsigned group, copy_count;
    Copy* copies;
};

// The last access to a byte of shared memory that another thread could still race with.
struct Mark { uint32_t time; uint16_t thread; bool several, atomic; };
struct Shadow { Mark write, read; };
struct Static { const void* declaration; Region region; };

struct Machine {
    Job job;
    Index block;
    Thread* thread;
    void* scheduler;
    uint64_t random;
    bool failed;
    char message[512];
    // Each barrier, of a block or of a warp, moves the clock on.
    uint32_t now, block_synced, warp_synced[MOST_THREADS / LANES];
    unsigned static_count, static_bytes, shared_end;
    Static statics[MOST_STATICS];
    Region last_span;
    Thread threads[MOST_THREADS];
    Copy copies[MOST_THREADS][MOST_COPIES];
    alignas(16) char shared[SHARED_BYTES];
    Shadow shadows[SHARED_BYTES];
};

extern __thread Machine* machine;

// Ends the launch. Only a thread may call it.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);
// Returns when the thread's warp or block has arrived, and the operation is done.
void wait_for(Wait wait, int line);
void perform(Wait wait, Thread* lanes);
void touch_shared(const void* at, unsigned bytes, Access access, const void* code);

}
