// The row operators of towers and of models that pool, and the rarer activations. A model that uses none of them does
// not compile this file.
#include "norm.cuh"
#include "step.cuh"

// Adds each token's row of a table: that of its segment, or else of its position. The table has a line of `stride` for
// each column, so a warp takes one run of neighbouring tokens.
KERNEL(256) add_row(const bf16* x, const float* table, const Row* rows, const u32* segments, bf16* out, u32 tokens,
                    u32 width, u32 stride, u32 last_row) {
    await_earlier();
    u32 token = blockIdx.x * WARP + lane_index(), column = (blockIdx.y * (blockDim.x / WARP) + warp_index()) * RUN;
    if (token >= tokens || column >= width) return;
    table += u64(column) * stride + min(segments ? segments[token] : rows[token].position, last_row);
    u64 place = u64(token) * width + column;
    Floats<RUN> values = read_run<RUN>(x + place, width - column);
    UNROLL for (u32 i = 0; i < RUN; i++) {
        if (column + i < width) values.at[i] += table[u64(i) * stride];
    }
    write_run(out + place, values, width - column);
}

// A block takes a row. A thread writes only columns that it has read itself, so `out` may be `x`.
KERNEL(512) layer_norm(const bf16* x, const float* weight, const float* bias, bf16* out, u32 width, float eps) {
    await_earlier();
    SHARED(float[2][WARP], totals);
    u64 start = u64(blockIdx.x) * width;
    auto each_run = [&](auto visit) {
        for (u32 column = threadIdx.x * RUN; column < width; column += blockDim.x * RUN) {
            visit(read_run<RUN>(x + start + column, width - column), column, width - column);
        }
    };
    float sum = 0.0f, squares = 0.0f;
    each_run([&](Floats<RUN> values, u32, u32) { UNROLL for (float value : values.at) sum += value; });
    float mean = block_sum(sum, totals[0]) / float(width);
    each_run([&](Floats<RUN> values, u32, u32 left) {
        UNROLL for (u32 i = 0; i < RUN; i++) squares += i < left ? (values.at[i] - mean) * (values.at[i] - mean) : 0.0f;
    });
    float scale = rsqrtf(block_sum(squares, totals[1]) / float(width) + eps);
    each_run([&](Floats<RUN> values, u32 column, u32 left) {
        Floats<RUN> weights = read_run<RUN>(weight + column, left);
        UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = (values.at[i] - mean) * scale * weights.at[i];
        if (bias) add_to(values, read_run<RUN>(bias + column, left));
        write_run(out + start + column, values, left);
    });
}

// As `gate` in rows.cu, with every activation. There may be no `ups`.
KERNEL(256) activate(const bf16* x, const bf16* ups, bf16* out, u32 width, u32 stride, u32 activation) {
    await_earlier();
    u32 column = run_column(), left = width - column;
    if (column >= width) return;
    u64 place = u64(blockIdx.x) * stride + column;
    Floats<RUN> values = read_run<RUN>(x + place, left), factors = {};
    if (ups) factors = read_run<RUN>(ups + place, left);
    UNROLL for (u32 i = 0; i < RUN; i++) {
        float value = values.at[i], up = ups ? factors.at[i] : 1.0f;
        if (activation == SQUARED_RELU) up *= value;
        values.at[i] = activation == GELU   ? 0.5f * value * (1.0f + erff(value * 0.70710678f)) * up
                       : activation == RELU || activation == SQUARED_RELU ? fmaxf(value, 0.0f) * up
                       : activation == TANH ? tanhf(value) * up
                                            : gated(activation, value, up);
    }
    write_run(out + u64(blockIdx.x) * width + column, values, left);
}

enum PoolMode : u32 { FIRST, LAST, MAX, MEAN, SQRT_MEAN, WEIGHTED_MEAN };
constexpr u32 POOL_WARPS = 8;

// The grid is inputs by stretches of a warp's runs, and the warps take an input's rows in turn. `firsts` has each
// input's first row that counts. Either `out` is given or `precise` is.
KERNEL(POOL_WARPS * WARP) pool(const bf16* x, const Row* rows, const u32* firsts, bf16* out, float* precise, u32 width,
                               u32 mode) {
    await_earlier();
    SHARED(float[POOL_WARPS][RUN][WARP], parts);
    u32 column = (blockIdx.y * WARP + lane_index()) * RUN, left = width - min(width, column);
    u32 first = firsts[blockIdx.x];
    Row row = rows[first];
    if (mode == LAST) first += row.after;
    u32 count = mode == FIRST || mode == LAST ? 1 : row.after + 1;
    auto join = [&](float a, float b) { return mode == MAX ? fmaxf(a, b) : a + b; };
    Floats<RUN> values;
    UNROLL for (float& value : values.at) value = mode == MAX ? -infinity() : 0.0f;
    for (u32 nth = warp_index(); nth < count; nth += POOL_WARPS) {
        Floats<RUN> own = read_run<RUN>(x + u64(first + nth) * width + column, left);
        float weight = mode == WEIGHTED_MEAN ? float(row.position + nth + 1) : 1.0f;
        UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = join(values.at[i], weight * own.at[i]);
    }
    UNROLL for (u32 i = 0; i < RUN; i++) parts[warp_index()][i][lane_index()] = values.at[i];
    sync_block();
    if (warp_index() > 0) return;
    float divisor = mode == MAX ? 1.0f : mode == SQRT_MEAN ? sqrtf(float(count)) : float(count);
    if (mode == WEIGHTED_MEAN) divisor *= float(row.position) + float(count + 1) / 2.0f;
    UNROLL for (u32 i = 0; i < RUN; i++) {
        for (u32 warp = 1; warp < POOL_WARPS; warp++) values.at[i] = join(values.at[i], parts[warp][i][lane_index()]);
        values.at[i] /= divisor;
    }
    u64 place = u64(blockIdx.x) * width + column;
    if (out) write_run(out + place, values, left);
    else write_run(precise + place, values, left);
}

EXPORT(add_row) EXPORT(layer_norm) EXPORT(activate) EXPORT(pool)
