// The operators that only a model with a vision tower has.
#include "norm.cuh"
#include "step.cuh"

// A crop's size in patches.
struct Grid { u32 rows, columns; };

// `frames` is zero where a patch's values go by pixel, and not by channel.
struct Patching { u32 side, frames, width; float factors[3], offsets[3]; };

// The crops' pixels lie end to end. The grid is patches by stretches of columns, and a thread takes one run.
KERNEL(256) patches(const u8* pixels, const Row* rows, const ImageRow* places, const Grid* grids, bf16* out,
                    Patching shape) {
    await_earlier();
    u32 column = run_column(), side = shape.side, area = side * side;
    if (column >= shape.width) return;
    Row row = rows[blockIdx.x];
    const u32* place = places[blockIdx.x].positions;
    u64 pitch = grids[row.chunk].columns * side;
    pixels += 3 * (u64(blockIdx.x - row.before) * area + (place[1] * pitch + place[2]) * side);
    Floats<RUN> values;
    UNROLL for (u32 i = 0; i < RUN; i++) {
        u32 at = min(column + i, shape.width - 1);
        u32 channel = shape.frames ? at / (shape.frames * area) : at % 3, nth = shape.frames ? at % area : at / 3;
        auto own = [&](const float (&three)[3]) { return channel == 0 ? three[0] : channel == 1 ? three[1] : three[2]; };
        float byte = pixels[3 * (nth / side * pitch + nth % side) + channel];
        values.at[i] = byte * own(shape.factors) + own(shape.offsets);
    }
    write_run(out + u64(blockIdx.x) * shape.width + column, values, shape.width - column);
}

// Where a patch falls on a table's side: after which knot, and how far towards the next.
struct Between { u32 knot; float share; };

DEVICE Between between_knots(u32 place, u32 patches, u32 side) {
    u32 gaps = max(patches - 1, 1u), scaled = place * (side - 1);
    return {scaled / gaps, float(scaled % gaps) / float(gaps)};
}

// The table is a square of `side`, or with `by_axes` has `side` rows for each axis. It has a line of `stride` for each
// column, so a warp takes one run of neighbouring patches.
KERNEL(256) add_place(const bf16* x, const float* table, const Row* rows, const ImageRow* places, const Grid* grids,
                      bf16* out, u32 count, u32 width, u32 stride, u32 side, u32 by_axes) {
    await_earlier();
    u32 patch = blockIdx.x * WARP + lane_index(), column = (blockIdx.y * (blockDim.x / WARP) + warp_index()) * RUN;
    if (patch >= count || column >= width) return;
    u64 place = u64(patch) * width + column;
    Floats<RUN> values = read_run<RUN>(x + place, width - column);
    auto add = [&](u32 table_row, float share) {
        UNROLL for (u32 i = 0; i < RUN; i++) {
            if (column + i < width) values.at[i] += share * table[u64(column + i) * stride + table_row];
        }
    };
    u32 down = places[patch].positions[1], across = places[patch].positions[2], last = side - 1;
    if (by_axes) {
        add(min(across, last), 1.0f);
        add(side + min(down, last), 1.0f);
    } else {
        Grid grid = grids[rows[patch].chunk];
        Between y = between_knots(down, grid.rows, side), x = between_knots(across, grid.columns, side);
        NO_UNROLL for (u32 corner = 0; corner < 4; corner++) {
            u32 lower = corner / 2, right = corner % 2;
            float share = (lower ? y.share : 1.0f - y.share) * (right ? x.share : 1.0f - x.share);
            add(min(y.knot + lower, last) * side + min(x.knot + right, last), share);
        }
    }
    write_run(out + place, values, width - column);
}

// A block takes a token, whose `count` patches are neighbouring rows. `bias` and `scale` come together or not at all,
// and an `eps` of zero is no norm.
KERNEL(512) mean_of_patches(const bf16* x, const float* bias, const float* scale, bf16* out, u32 width, u32 count,
                            float factor, float eps) {
    await_earlier();
    SHARED(float[WARP], totals);
    auto mean_at = [&](u32 column) {
        Floats<RUN> values = {};
        for (u32 patch = 0; patch < count; patch++) {
            add_to(values, read_run<RUN>(x + (u64(blockIdx.x) * count + patch) * width + column, width - column));
        }
        UNROLL for (u32 i = 0; i < RUN; i++) {
            values.at[i] *= factor / float(count);
            if (bias && column + i < width) values.at[i] = (values.at[i] - bias[column + i]) * scale[column + i];
        }
        return values;
    };
    float squares = 0.0f;
    for (u32 column = threadIdx.x * RUN; eps > 0.0f && column < width; column += blockDim.x * RUN) {
        Floats<RUN> values = mean_at(column);
        UNROLL for (float value : values.at) squares += value * value;
    }
    float shrink = eps > 0.0f ? rsqrtf(block_sum(squares, totals) / float(width) + eps) : 1.0f;
    for (u32 column = threadIdx.x * RUN; column < width; column += blockDim.x * RUN) {
        Floats<RUN> values = mean_at(column);
        UNROLL for (float& value : values.at) value *= shrink;
        write_run(out + u64(blockIdx.x) * width + column, values, width - column);
    }
}

// The grid is rows by stretches of columns.
KERNEL(256) clamp(const bf16* x, const float* least, const float* most, bf16* out, u32 width) {
    await_earlier();
    u32 column = run_column();
    if (column >= width) return;
    u64 place = u64(blockIdx.x) * width + column;
    Floats<RUN> values = read_run<RUN>(x + place, width - column);
    UNROLL for (float& value : values.at) value = fminf(fmaxf(value, *least), *most);
    write_run(out + place, values, width - column);
}

// `media` has rows of `stride`. The grid is rows by stretches of columns.
KERNEL(256) put_media(const bf16* x, const bf16* media, const ImageRow* places, bf16* out, u32 width, u32 stride,
                      u32 adds) {
    await_earlier();
    u32 column = run_column(), left = width - column, media_row = places[blockIdx.x].media_row;
    if (column >= width || (media_row == NO_MEDIA && x == out)) return;
    u64 place = u64(blockIdx.x) * width + column;
    Floats<RUN> values = {};
    if (media_row == NO_MEDIA || adds) values = read_run<RUN>(x + place, left);
    if (media_row != NO_MEDIA) add_to(values, read_run<RUN>(media + u64(media_row) * stride + column, left));
    write_run(out + place, values, left);
}

EXPORT(patches) EXPORT(add_place) EXPORT(mean_of_patches) EXPORT(clamp) EXPORT(put_media)
