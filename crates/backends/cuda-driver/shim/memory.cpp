// Checks every access. Kernels are built with -fsanitize=thread, which puts a call before each load and store, and
// this file answers those calls in place of the sanitizer's library.
#include <dlfcn.h>
#include <string.h>

#include "machine.h"

#define CALLER __builtin_return_address(0)

namespace sim {
namespace {

const char* const VERBS[] = {"reads", "writes", "updates"};

bool holds(Region region, const void* at, size_t bytes) {
    uintptr_t offset = uintptr_t(at) - region.start;
    return offset < region.bytes && bytes <= region.bytes - offset;
}

// What `addr2line -ie` turns into a line of the kernel.
size_t place(const void* code) {
    Dl_info image;
    return dladdr(code, &image) ? uintptr_t(code) - uintptr_t(image.dli_fbase) - 1 : 0;
}

bool is_shared(const void* at) { return holds({uintptr_t(machine->shared), SHARED_BYTES}, at, 1); }

// Whether no barrier lies between the marked access and the running thread.
bool concurrent(const Machine& m, Mark mark) {
    unsigned self = m.thread->index, warp = self / LANES;
    if (mark.time < m.block_synced) return false;
    return mark.thread / LANES != warp || (mark.time >= m.warp_synced[warp] && (mark.several || mark.thread != self));
}

// Warps run one at a time, so an earlier warp's mark is the one that races with the most.
void leave(const Machine& m, Mark& mark, bool atomic) {
    if (concurrent(m, mark)) mark.several = true;
    else mark = {m.now, uint16_t(m.thread->index), false, atomic};
}

void check_alignment(const void* at, size_t alignment, Access access, const void* code) {
    if (uintptr_t(at) & (alignment - 1)) {
        fail("%s at an address that is not aligned to %zu bytes (code %#zx)", VERBS[access], alignment, place(code));
    }
}

void touch_global(const void* at, size_t bytes, Access access, const void* code) {
    Machine& m = *machine;
    if (holds(m.last_span, at, bytes)) return;
    const Region *spans = m.job.spans, *nearest = nullptr;
    auto distance = [&](const Region* span) {
        uintptr_t offset = uintptr_t(at) - span->start;
        return uintptr_t(at) < span->start ? -offset : offset + bytes - span->bytes;
    };
    for (const Region* span = spans; span < spans + m.job.span_count; span++) {
        if (holds(*span, at, bytes)) return void(m.last_span = *span);
        if (!nearest || distance(span) < distance(nearest)) nearest = span;
    }
    // A kernel's constant tables lie in the program itself.
    Dl_info image;
    if (access == READ && dladdr(at, &image)) return;
    if (!nearest) fail("%s %zu bytes out of bounds, with no span (code %#zx)", VERBS[access], bytes, place(code));
    fail("%s %zu bytes out of bounds: at %td in span %td, which has %zu (code %#zx)", VERBS[access], bytes,
         ptrdiff_t(uintptr_t(at) - nearest->start), nearest - spans, size_t(nearest->bytes), place(code));
}

inline void watch(const void* at, size_t bytes, size_t alignment, Access access, const void* code) {
    if (!machine || !bytes || holds({uintptr_t(machine->thread->stack), STACK_BYTES}, at, bytes)) return;
    check_alignment(at, alignment, access, code);
    if (is_shared(at)) return touch_shared(at, bytes, access, code);
    if (!machine->thread->has_awaited) {
        fail("%s global memory before await_earlier (code %#zx)", VERBS[access], place(code));
    }
    touch_global(at, bytes, access, code);
}

}

void touch_shared(const void* at, unsigned bytes, Access access, const void* code) {
    Machine& m = *machine;
    ptrdiff_t offset = static_cast<const char*>(at) - m.shared;
    bool inside = holds({uintptr_t(m.shared), m.job.dynamic_bytes}, at, bytes);
    for (unsigned i = 0; !inside && i < m.static_count; i++) inside = holds(m.statics[i].region, at, bytes);
    if (!inside) {
        fail("%s %u bytes out of bounds, at %td in shared memory (code %#zx)", VERBS[access], bytes, offset,
             place(code));
    }
    for (Shadow* shadow = m.shadows + offset; shadow < m.shadows + offset + bytes; shadow++) {
        bool written = concurrent(m, shadow->write) && !(access == ATOMIC && shadow->write.atomic);
        if (written || (access != READ && concurrent(m, shadow->read))) {
            Mark other = written ? shadow->write : shadow->read;
            fail("%s byte %td of shared memory in a race: thread %u%s %s it with no barrier between (code %#zx)",
                 VERBS[access], shadow - m.shadows, other.thread, other.several ? ", among others," : "",
                 written ? "wrote" : "read", place(code));
        }
        leave(m, access == READ ? shadow->read : shadow->write, access == ATOMIC);
    }
}

void touch(const void* at, unsigned bytes, Access access) {
    check_alignment(at, bytes, access, CALLER);
    watch(at, bytes, 1, access, CALLER);
}

void prefetch(const void* from, unsigned bytes) {
    check_alignment(reinterpret_cast<const void*>(uintptr_t(from) | bytes), 16, READ, CALLER);
    touch_global(from, bytes, READ, CALLER);
}

void* dynamic_shared() { return machine->shared; }

void* static_shared(const void* declaration, unsigned bytes) {
    Machine& m = *machine;
    for (unsigned i = 0; i < m.static_count; i++) {
        if (m.statics[i].declaration == declaration) return reinterpret_cast<void*>(m.statics[i].region.start);
    }
    m.static_bytes += (bytes + 15) & ~15u;
    if (m.static_count == MOST_STATICS || m.static_bytes > STATIC_BYTES
        || m.static_bytes + m.job.dynamic_bytes > m.job.shared_limit) {
        fail("declares too much shared memory: %u static bytes and %u dynamic", m.static_bytes, m.job.dynamic_bytes);
    }
    char* start = m.shared + ((m.shared_end + GAP_BYTES + 15) & ~15u);
    m.shared_end = start + bytes - m.shared;
    m.statics[m.static_count++] = {declaration, {uintptr_t(start), bytes}};
    return memset(start, POISON, bytes);
}

// The target holds poison from now until the wait, as it may hold anything on a GPU.
void copy_async(void* to, const void* from, unsigned bytes, bool real) {
    Thread& thread = *machine->thread;
    check_alignment(to, bytes, WRITE, CALLER);
    check_alignment(from, bytes, READ, CALLER);
    touch_shared(to, bytes, WRITE, CALLER);
    if (real) touch_global(from, bytes, READ, CALLER);
    if (thread.copy_count == MOST_COPIES) fail("has more than %u copies under way", MOST_COPIES);
    thread.copies[thread.copy_count++] = {memset(to, POISON, bytes), real ? from : nullptr, bytes, thread.group};
}

void commit_copies() { machine->thread->group++; }

void wait_copies(unsigned pending) {
    Thread& thread = *machine->thread;
    unsigned done = 0;
    for (; done < thread.copy_count && thread.copies[done].group + pending < thread.group; done++) {
        Copy copy = thread.copies[done];
        touch_shared(copy.to, copy.bytes, WRITE, CALLER);
        copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    }
    thread.copy_count -= done;
    memmove(thread.copies, thread.copies + done, thread.copy_count * sizeof(Copy));
}

// The compiler calls a 16-byte access aligned if it is aligned to 8.
#define HOOKS(verb, access, bytes) \
    void __tsan_##verb##bytes(void* at) { watch(at, bytes, bytes < 8 ? bytes : 8, access, CALLER); } \
    void __tsan_unaligned_##verb##bytes(void* at) { watch(at, bytes, 1, access, CALLER); }
#define ALL_HOOKS(verb, access) \
    HOOKS(verb, access, 1) HOOKS(verb, access, 2) HOOKS(verb, access, 4) HOOKS(verb, access, 8) \
    HOOKS(verb, access, 16) \
    void __tsan_##verb##_range(void* at, size_t bytes) { watch(at, bytes, 1, access, CALLER); }

extern "C" {
ALL_HOOKS(read, READ)
ALL_HOOKS(write, WRITE)
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}

}
