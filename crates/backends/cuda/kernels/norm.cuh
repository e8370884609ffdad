// The RMS norm, for each kernel that ends with one.
#pragma once
#include "values.cuh"

DEVICE float block_sum(float value, float* totals) {
    value = warp_sum(value);
    if (lane_index() == 0) totals[warp_index()] = value;
    sync_block();
    float sum = 0.0f;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) sum += totals[warp];
    return sum;
}

// A block takes a row, whose runs `run_at` gives. With `added`, it first adds that and writes the result to `sum`. A
// thread writes only columns that it has read itself, so any two of the tensors may be one.
template <class RunAt>
DEVICE void normalise_row(RunAt run_at, const bf16* added, bf16* sum, const u16* weight, bf16* out, u32 width,
                          float eps, float offset, u32 is_f16) {
    SHARED(float[WARP], totals);
    u64 start = u64(blockIdx.x) * width;
    float squares = 0.0f;
    for (u32 column = threadIdx.x * RUN; column < width; column += blockDim.x * RUN) {
        Floats<RUN> values = run_at(column);
        if (added) {
            add_to(values, read_run<RUN>(added + start + column, width - column));
            write_run(sum + start + column, values, width - column);
            values = widened(rounded(values));
        }
        UNROLL for (float value : values.at) squares += value * value;
    }
    float scale = rsqrtf(block_sum(squares, totals) / float(width) + eps);
    for (u32 column = threadIdx.x * RUN; column < width; column += blockDim.x * RUN) {
        Floats<RUN> values = added ? read_run<RUN>(sum + start + column, width - column) : run_at(column);
        Floats<RUN> weights = read_weights<RUN>(weight + column, width - column, is_f16);
        UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] *= scale * (weights.at[i] + offset);
        write_run(out + start + column, values, width - column);
    }
}
