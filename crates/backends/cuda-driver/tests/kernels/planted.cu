// Kernels with one bug each, for the simulator to find. With `bug` zero they are sound.

KERNEL(64) overrun(u32* values, u32 bug) {
    await_earlier();
    values[threadIdx.x + bug] = 1;
}

KERNEL(64) underrun(u32* values, u32 bug) {
    await_earlier();
    values[threadIdx.x] = values[i32(threadIdx.x - bug)];
}

KERNEL(64) misaligned_pack(u32* values, u32 bug) {
    await_earlier();
    if (threadIdx.x == 0) store(values + 8, load<4>(values + 2 * bug));
}

KERNEL(64) misaligned_word(u32* values, u32 bug) {
    await_earlier();
    if (threadIdx.x == 0) *reinterpret_cast<u32*>(reinterpret_cast<u8*>(values) + bug) = 1;
}

KERNEL(64) shared_overrun(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64], first);
    SHARED(u32[64], second);
    second[threadIdx.x] = 0;
    first[threadIdx.x + bug] = values[0];
}

KERNEL(64) dynamic_overrun(u32* values, u32 bug) {
    await_earlier();
    dynamic_shared<u32>()[threadIdx.x + bug] = values[0];
}

KERNEL(64) read_too_soon(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64], held);
    held[threadIdx.x] = 1;
    bug ? sync_warp() : sync_block();
    values[threadIdx.x] = held[63 - threadIdx.x];
}

KERNEL(64) write_too_soon(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64], held);
    held[threadIdx.x] = 1;
    sync_block();
    values[threadIdx.x] = shuffle_xor(held[threadIdx.x & ~1], 1);
    if (!bug) sync_warp();
    held[threadIdx.x] = 2;
}

KERNEL(64) count_too_soon(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32, count);
    if (threadIdx.x == 0) count = 0;
    sync_block();
    atomic_add(&count, 1);
    if (!bug) sync_block();
    values[threadIdx.x] = count;
}

KERNEL(64) wait_after_barrier(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64], held);
    if (threadIdx.x < 16) copy_async(held + 4 * threadIdx.x, values + 4 * threadIdx.x);
    commit_copies();
    if (!bug) wait_copies<0>();
    sync_block();
    wait_copies<0>();
    values[threadIdx.x] = held[63 - threadIdx.x];
}

KERNEL(64) two_barriers(u32*, u32 bug) {
    await_earlier();
    if (threadIdx.x < 32 * bug) sync_block();
    sync_block();
}

KERNEL(64) half_a_shuffle(u32* values, u32 bug) {
    await_earlier();
    if (lane_index() >= 16 * bug) values[threadIdx.x] = shuffle_xor(threadIdx.x, 1);
}

KERNEL(64) global_matrices(u32* values, u32 bug) {
    await_earlier();
    u32 held[4];
    load_matrices(held, bug ? values : dynamic_shared<u32>());
}

KERNEL(64) early_read(u32* values, u32 bug) {
    u32 first = bug ? values[0] : 0;
    await_earlier();
    values[threadIdx.x] = first;
}

KERNEL(64) early_return(u32*, u32 bug) {
    if (bug) return;
    await_earlier();
}

KERNEL(32) narrow(u32*, u32) {
    await_earlier();
}

// These two give poison.
KERNEL(64) unwritten(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64], held);
    if (!bug || blockIdx.x == 0) held[threadIdx.x] = 0;
    atomic_or(values + threadIdx.x, held[threadIdx.x]);
}

KERNEL(64) unawaited(u32* values, u32 bug) {
    await_earlier();
    SHARED(u32[64][4], held);
    copy_async(held[threadIdx.x], values, false);
    if (!bug) commit_copies();
    wait_copies<0>();
    values[threadIdx.x] = held[threadIdx.x][0];
}

// Each thread notes when its turn came.
KERNEL(64) turns(u32* values, u32* clock) {
    await_earlier();
    values[blockIdx.x * blockDim.x + threadIdx.x] = atomic_add(clock, 1);
}

EXPORT(overrun) EXPORT(underrun) EXPORT(misaligned_pack) EXPORT(misaligned_word) EXPORT(shared_overrun)
EXPORT(dynamic_overrun) EXPORT(read_too_soon) EXPORT(write_too_soon) EXPORT(count_too_soon) EXPORT(wait_after_barrier)
EXPORT(two_barriers) EXPORT(half_a_shuffle) EXPORT(global_matrices) EXPORT(narrow) EXPORT(unwritten) EXPORT(unawaited)
EXPORT(early_read) EXPORT(early_return) EXPORT(turns)
