// What adapters add to a layer's output: `adapter_shrink` makes A·x in F32, and `adapter_expand` adds B times that. The
// grids are rows by sections. Everything about an adapter is read from its slot, so a CUDA graph serves any of them.
#include "step.cuh"
#include "values.cuh"

constexpr u32 NO_ADAPTER = ~0u;
// Neighbouring rows of one adapter share their reads of it, up to this many.
constexpr u32 GROUP_ROWS = 8;
constexpr u32 ADAPTER_WARPS = 4;

// As in the planner's slots.rs. A has a line for each of its `rank` outputs, and so has B for each of its `outputs`.
struct SectionEntry {
    u64 a, b;
    u32 rank;
    float scale;
    u32 outputs, width;
};

struct AdaptedLayer {
    u64 slot_bytes;
    // `lows` has `low_stride` values for each section of each row.
    u32 first_section, low_stride;
};

// The rows that a block takes, from its own on. It takes none if its row has no adapter, or an earlier block has it.
struct RowGroup {
    const u8* slot;
    const SectionEntry* entries;
    u32 rows;
};

DEVICE RowGroup row_group(const u8* slots, const u32* row_slots, const u32* picked, AdaptedLayer layer) {
    auto slot_of = [&](u32 row) { return row_slots[picked ? picked[row] : row]; };
    u32 first = blockIdx.x, own = slot_of(first), end = first + 1;
    if (own == NO_ADAPTER || (first % GROUP_ROWS > 0 && slot_of(first - 1) == own)) return {};
    while (end % GROUP_ROWS > 0 && end < gridDim.x && slot_of(end) == own) end++;
    const u8* slot = slots + own * layer.slot_bytes;
    return {slot, reinterpret_cast<const SectionEntry*>(slot) + layer.first_section, end - first};
}

DEVICE u64 low_start(AdaptedLayer layer, u32 row) { return (u64(row) * gridDim.y + blockIdx.y) * layer.low_stride; }

DEVICE float add_dot(float sum, Floats<RUN> a, Floats<RUN> b) {
    UNROLL for (u32 i = 0; i < RUN; i++) sum += a.at[i] * b.at[i];
    return sum;
}

// A warp takes a line of A, which has `stride` values. Rows of `x` have `width`, of which the first `inputs` count.
KERNEL(ADAPTER_WARPS * WARP) adapter_shrink(const u8* slots, const u32* row_slots, const u32* picked, const bf16* x,
                                            float* lows, AdaptedLayer layer, u32 width, u32 inputs, u32 stride) {
    await_earlier();
    RowGroup group = row_group(slots, row_slots, picked, layer);
    if (group.rows == 0) return;
    SectionEntry entry = group.entries[blockIdx.y];
    for (u32 line = blockIdx.z * ADAPTER_WARPS + warp_index(); line < entry.rank; line += gridDim.z * ADAPTER_WARPS) {
        const bf16* a = reinterpret_cast<const bf16*>(group.slot + entry.a) + u64(line) * stride;
        float sums[GROUP_ROWS] = {};
        for (u32 column = lane_index() * RUN; column < inputs; column += WARP * RUN) {
            Floats<RUN> weights = read_run<RUN>(a + column, RUN);
            UNROLL for (u32 i = 0; i < GROUP_ROWS; i++) {
                if (i >= group.rows) continue;
                u64 row = picked ? picked[blockIdx.x + i] : blockIdx.x + i;
                sums[i] = add_dot(sums[i], weights, read_run<RUN>(x + row * width + column, inputs - column));
            }
        }
        UNROLL for (u32 i = 0; i < GROUP_ROWS; i++) {
            if (i >= group.rows) continue;
            float sum = warp_sum(sums[i]);
            if (lane_index() == 0) lows[low_start(layer, blockIdx.x + i) + line] = sum;
        }
    }
}

// In the embedding, A·x is the token's column of A. This rank has `tokens` of those, from `first_token` on.
KERNEL(WARP) adapter_look_up(const u8* slots, const u32* row_slots, const Row* rows, const u32* drawn, float* lows,
                             AdaptedLayer layer, u32 first_token, u32 tokens, u32 stride) {
    await_earlier();
    RowGroup group = row_group(slots, row_slots, nullptr, layer);
    for (u32 row = blockIdx.x; row < blockIdx.x + group.rows; row++) {
        u32 token = rows[row].token;
        u32 column = (token & LAST_DRAWN ? drawn[token & ~LAST_DRAWN] : token) - first_token;
        const bf16* a = reinterpret_cast<const bf16*>(group.slot + group.entries->a);
        for (u32 line = threadIdx.x; line < group.entries->rank; line += WARP) {
            lows[low_start(layer, row) + line] = column < tokens ? to_float(a[u64(line) * stride + column]) : 0.0f;
        }
    }
}

// A thread takes a line of B. The output has rows of `width`, and is either `out` or `precise`.
KERNEL(ADAPTER_WARPS * WARP) adapter_expand(const u8* slots, const u32* row_slots, const u32* picked, const float* lows,
                                            bf16* out, float* precise, AdaptedLayer layer, u32 width) {
    await_earlier();
    RowGroup group = row_group(slots, row_slots, picked, layer);
    if (group.rows == 0 || group.entries[blockIdx.y].rank == 0) return;
    SectionEntry entry = group.entries[blockIdx.y];
    u32 first_column = 0, stride = (entry.rank + 15) / 16 * 16;
    for (u32 section = 0; section < blockIdx.y; section++) first_column += group.entries[section].width;
    for (u32 line = blockIdx.z * blockDim.x + threadIdx.x; line < entry.outputs; line += gridDim.z * blockDim.x) {
        const bf16* b = reinterpret_cast<const bf16*>(group.slot + entry.b) + u64(line) * stride;
        float sums[GROUP_ROWS] = {};
        for (u32 column = 0; column < entry.rank; column += RUN) {
            Floats<RUN> weights = read_run<RUN>(b + column, RUN);
            UNROLL for (u32 i = 0; i < GROUP_ROWS; i++) {
                if (i >= group.rows) continue;
                const float* low = lows + low_start(layer, blockIdx.x + i) + column;
                sums[i] = add_dot(sums[i], weights, read_run<RUN>(low, entry.rank - column));
            }
        }
        UNROLL for (u32 i = 0; i < GROUP_ROWS; i++) {
            if (i >= group.rows) continue;
            u64 at = u64(blockIdx.x + i) * width + first_column + line;
            if (precise) {
                precise[at] += entry.scale * sums[i];
            } else {
                out[at] = to_bf16(to_float(out[at]) + entry.scale * sums[i]);
            }
        }
    }
}

EXPORT(adapter_shrink) EXPORT(adapter_look_up) EXPORT(adapter_expand)
