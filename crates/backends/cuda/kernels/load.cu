// What the card does for loading: it turns tables round, and makes dummy weights.
#include "values.cuh"

KERNEL(256) transpose(const float* from, float* to, u32 rows, u32 columns, u32 stride) {
    await_earlier();
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, row = index % rows, column = index / rows;
    if (column < columns) to[u64(column) * stride + row] = from[row * columns + column];
}

// The last rounds of MurmurHash3.
DEVICE u32 scrambled(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

// The grid is rows by experts, which lie `expert_rows` apart. Each row becomes a copy of `model`, in which each of the
// first `drawn` words is a random one of them.
KERNEL(256) draw_rows(const u32* model, u32* to, u32 words, u32 drawn, u32 expert_rows, u32 seed) {
    await_earlier();
    u32 row = blockIdx.y * expert_rows + blockIdx.x, key = scrambled(seed + row);
    for (u32 word = threadIdx.x; word < words; word += blockDim.x) {
        u32 random = u32(u64(scrambled(key + word * 0x9e3779b9u)) * drawn >> 32);
        to[u64(row) * words + word] = model[word < drawn ? random : word];
    }
}

EXPORT(transpose) EXPORT(draw_rows)
