// Runs a launch. A warp goes as far as it can before the next one starts, and blocks, warps and lanes take their
// turns in a seeded order, so that a kernel which counts on any order goes wrong.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "machine.h"

// Pushes the registers that a call must keep, leaves the stack in `*from`, and pops them from `to`.
extern "C" void switch_stack(void** from, void* to) asm("plimsoll_switch_stack");

#if defined(__x86_64__)
constexpr unsigned FRAME_WORDS = 8, RETURN_WORD = 6;
asm(".text\n.p2align 4\nplimsoll_switch_stack:\n"
    "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
    "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
    "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");
#elif defined(__aarch64__)
constexpr unsigned FRAME_WORDS = 20, RETURN_WORD = 11;
#define PAIRS(op) \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
    op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
    op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
asm(".text\n.p2align 4\nplimsoll_switch_stack:\nsub sp, sp, 160\n" PAIRS("stp")
    "mov x9, sp\nstr x9, [x0]\nmov sp, x1\n" PAIRS("ldp") "add sp, sp, 160\nret\n");
#else
#error "the simulator runs on x86-64 and AArch64"
#endif

namespace sim {

__thread Machine* machine;

namespace {

// Below each stack, and as large as any host's page.
constexpr size_t GUARD_BYTES = 64 << 10, SLOT_BYTES = GUARD_BYTES + STACK_BYTES;
constexpr size_t STACKS_BYTES = MOST_THREADS * SLOT_BYTES, MAPPED_BYTES = STACKS_BYTES + sizeof(Machine);
const char* const WAITS[] = {
    "has returned", "is at sync_block", "is at sync_warp", "is at a ballot", "is at a shuffle",
    "is at load_matrices", "is at load_matrices_transposed", "is at an mma",
};

Export* exports;

// Goes once through the numbers below `count`, from a random one and by a random stride.
struct Order {
    uint64_t count, at, stride;

    explicit Order(uint64_t count) : count(count), at(draw() % count), stride(draw() % count) {
        while (common_factor(stride, count) != 1) stride++;
    }

    uint64_t next() { return at = (at + stride) % count; }

    static uint64_t draw() { return (machine->random = machine->random * 6364136223846793005u + 1) >> 24; }
    static uint64_t common_factor(uint64_t a, uint64_t b) { return b ? common_factor(b, a % b) : a; }
};

void thread_main() {
    machine->job.kernel->run();
    // Its kernel could end before an earlier one, and so let the next start too soon.
    if (!machine->thread->has_awaited) fail("returns before await_earlier");
    wait_for(DONE, 0);
}

void prepare(Thread& thread, unsigned index) {
    if (!thread.stack) {
        thread.stack = reinterpret_cast<char*>(machine) - STACKS_BYTES + index * SLOT_BYTES + GUARD_BYTES;
        mprotect(thread.stack - GUARD_BYTES, GUARD_BYTES, PROT_NONE);
    }
    // Staggered, or all the stacks' tops would fall in the same sets of the host's cache.
    void** frame = reinterpret_cast<void**>(thread.stack + STACK_BYTES - index % LANES * 128) - FRAME_WORDS;
    memset(frame, 0, FRAME_WORDS * sizeof(void*));
    frame[RETURN_WORD] = reinterpret_cast<void*>(thread_main);
    thread.resume = frame, thread.index = index, thread.wait = BARRIER, thread.has_awaited = false;
    thread.copies = machine->copies[index], thread.group = thread.copy_count = 0;
}

bool agree(const Thread& a, const Thread& b) {
    if (a.wait == b.wait && a.line == b.line) return true;
    Index block = machine->block;
    snprintf(machine->message, sizeof machine->message,
             "block (%u, %u, %u) diverges: thread %u %s (line %d), but thread %u %s (line %d)", block.x, block.y,
             block.z, a.index, WAITS[a.wait], a.line, b.index, WAITS[b.wait], b.line);
    return false;
}

// Until each lane has returned or is at the block's barrier.
bool run_warp(Thread* lanes) {
    for (;;) {
        const Thread* operating = nullptr;
        uint64_t order = Order::draw();
        for (unsigned turn = 0; turn < LANES; turn++) {
            Thread& lane = lanes[(turn * (order >> 8 | 1) + order) % LANES];
            if (lane.wait == DONE) continue;
            machine->thread = &lane;
            switch_stack(&machine->scheduler, lane.resume);
            if (machine->failed) return false;
            if (lane.wait > BARRIER) operating = &lane;
        }
        if (!operating) return true;
        for (unsigned lane = 0; lane < LANES; lane++) {
            if (!agree(*operating, lanes[lane])) return false;
        }
        perform(operating->wait, lanes);
    }
}

bool run_block() {
    Machine& m = *machine;
    memset(m.shared, POISON, m.shared_end);
    for (unsigned index = 0; index < m.job.threads; index++) prepare(m.threads[index], index);
    for (;;) {
        m.block_synced = ++m.now;
        Order warps(m.job.threads / LANES);
        for (unsigned turn = 0; turn < warps.count; turn++) {
            if (!run_warp(m.threads + warps.next() * LANES)) return false;
        }
        const Thread* waiting = nullptr;
        for (const Thread* thread = m.threads; thread < m.threads + m.job.threads; thread++) {
            if (thread->wait == DONE) continue;
            if (waiting && !agree(*waiting, *thread)) return false;
            waiting = thread;
        }
        if (!waiting) return true;
    }
}

}

void wait_for(Wait wait, int line) {
    Thread* thread = machine->thread;
    thread->wait = wait, thread->line = line;
    switch_stack(&thread->resume, machine->scheduler);
}

void fail(const char* format, ...) {
    Machine& m = *machine;
    int length = snprintf(m.message, sizeof m.message, "thread %u of block (%u, %u, %u) ", m.thread->index, m.block.x,
                          m.block.y, m.block.z);
    va_list values;
    va_start(values, format);
    vsnprintf(m.message + length, sizeof m.message - length, format, values);
    va_end(values);
    m.failed = true;
    wait_for(DONE, 0);
    __builtin_unreachable();
}

bool announce(Export* kernel) {
    kernel->next = exports;
    exports = kernel;
    return true;
}

void parameter(void* to, unsigned index) {
    int size = machine->job.kernel->parameters[index];
    memcpy(to, machine->job.parameters[index], size == POINTER ? sizeof(void*) : size);
}

void bound_threads(unsigned most, unsigned) {
    if (machine->job.threads > most) fail("is one of %u, but KERNEL allows %u", machine->job.threads, most);
}

void await_earlier() { machine->thread->has_awaited = true; }

Index thread_index() { return {machine->thread->index, 0, 0}; }
Index block_index() { return machine->block; }
Index block_size() { return {machine->job.threads, 1, 1}; }
Index grid_size() { return machine->job.blocks; }

extern "C" const Export* plimsoll_sim_exports() { return exports; }

// Only the pages that a kernel reaches are ever resident.
extern "C" Machine* plimsoll_sim_start() {
    void* mapped = mmap(nullptr, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    return mapped == MAP_FAILED ? nullptr : reinterpret_cast<Machine*>(static_cast<char*>(mapped) + STACKS_BYTES);
}

extern "C" void plimsoll_sim_stop(Machine* m) { munmap(reinterpret_cast<char*>(m) - STACKS_BYTES, MAPPED_BYTES); }

// Null, or what went wrong.
extern "C" const char* plimsoll_sim_run(Machine* m, const Job* job) {
    machine = m;
    m->job = *job, m->random = job->seed, m->failed = false, m->last_span = {};
    m->static_count = m->static_bytes = 0, m->shared_end = job->dynamic_bytes;
    if (m->now >> 31) {
        memset(m->shadows, 0, sizeof m->shadows);
        memset(m->warp_synced, 0, sizeof m->warp_synced);
        m->now = 0;
    }
    Index size = job->blocks;
    Order blocks(uint64_t(size.x) * size.y * size.z);
    bool sound = true;
    for (uint64_t turn = 0; sound && turn < blocks.count; turn++) {
        uint64_t block = blocks.next();
        m->block = {unsigned(block % size.x), unsigned(block / size.x % size.y), unsigned(block / size.x / size.y)};
        sound = run_block();
    }
    machine = nullptr;
    return sound ? nullptr : m->message;
}

}
