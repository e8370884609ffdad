// Puts rows of a checkpoint, as they were read, into the layouts that differ from the checkpoint's.
#include "values.cuh"

// A warp takes a row, and gives it one scale.
KERNEL(32) quantise(const bf16* from, u8* to, float* scales, u32 columns, u32 stride) {
    from += u64(blockIdx.x) * columns;
    float largest = 0.0f;
    for (u32 column = lane_index() * RUN; column < columns; column += WARP * RUN) {
        Floats<RUN> values = read_run<RUN>(from + column, columns - column);
        UNROLL for (float value : values.at) largest = fmaxf(largest, fabsf(value));
    }
    float unit = fmaxf(warp_max(largest) / 127.0f, 1e-30f), per_unit = 1.0f / unit;
    if (lane_index() == 0) scales[blockIdx.x] = unit;
    for (u32 column = lane_index() * 2 * RUN; column < columns; column += WARP * 2 * RUN) {
        Piece bytes = {};
        UNROLL for (u32 half = 0; half < 2 * RUN; half += RUN) {
            Floats<RUN> values = read_run<RUN>(from + column + half, columns - min(columns, column + half));
            UNROLL for (u32 i = 0; i < RUN; i++) {
                u32 place = int8_place(half + i);
                bytes.at[place / 4] |= u32(rintf(values.at[i] * per_unit) + INT8_BIAS) << (place % 4 * 8);
            }
        }
        store_piece(to + u64(blockIdx.x) * stride + column, bytes);
    }
}

KERNEL(256) transpose(const float* from, float* to, u32 rows, u32 columns, u32 stride) {
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, row = index % rows, column = index / rows;
    if (column < columns) to[u64(column) * stride + row] = from[row * columns + column];
}

EXPORT(quantise) EXPORT(transpose)
