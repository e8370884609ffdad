// Products of few rows, where the weights' bandwidth is all.
#include "product.cuh"

// Of each row of a dense layer, before the kernel may start.
#ifndef PREFETCHED_BYTES
#define PREFETCHED_BYTES 2048u
#endif

constexpr u32 FEW_ROWS = 16, FEW_WEIGHT_ROWS = 32;
// Four more than the weights' rows, so that a warp's sums fall in different banks.
constexpr u32 FEW_SUMS_STRIDE = FEW_WEIGHT_ROWS + 4;

// A warp's share of the sums, for 8 * EIGHTS rows. A lane has four rows of weights, and EIGHTS of inputs.
template <class W, u32 EIGHTS>
DEVICE void sum_share(float (&sums)[2][2][4], const u8* weights, const u32 (&weight_rows)[4], const bf16* x,
                      const u32 (&x_rows)[2], const Lines& lines) {
    constexpr u32 BITS = Bits<W>::COUNT, VALUES = sizeof(Piece) * 8 / BITS, ROUNDS = 2, SPAN = ROUNDS * 4 * VALUES;
    u32 warps = blockDim.x / WARP, first = (blockIdx.z * warps + warp_index()) * SPAN;
    NO_UNROLL for (u32 start = first; start < lines.depth; start += gridDim.z * warps * SPAN) {
        // Past the depth the last piece repeats, and either its scales or its inputs are zeros.
        auto place_of = [&](u32 round) { return start + (round * 4 + lane_index() % 4) * VALUES; };
        auto column_of = [&](u32 round) { return min(place_of(round), lines.depth - VALUES); };
        Piece loaded[ROUNDS][4];
        Scales<W> scales[ROUNDS][4];
        UNROLL for (u32 i = 0; i < 4 * ROUNDS; i++) {
            const u8* line = weights + u64(weight_rows[i / ROUNDS]) * lines.bytes;
            u32 column = column_of(i % ROUNDS);
            const u32* codes = reinterpret_cast<const u32*>(line + column / 8 * BITS);
            loaded[i % ROUNDS][i / ROUNDS] = load_once_in_order<4>(codes);
            scales[i % ROUNDS][i / ROUNDS] = Scales<W>::pair_of(line, lines, lines.group_of(column));
        }
        UNROLL for (u32 at = 0; at < ROUNDS * VALUES / RUN; at++) {
            u32 round = at / (VALUES / RUN), run = at % (VALUES / RUN), column = column_of(round);
            // No load crosses it. The compiler would move half the weights' loads behind the first products, or load
            // more inputs ahead than there are registers for.
            if (run == 0) sync_warp();
            bool is_real = place_of(round) < lines.depth;
            Piece inputs[EIGHTS] = {};
            UNROLL for (u32 i = 0; i < EIGHTS; i++) {
                const bf16* from = x + u64(x_rows[i]) * lines.depth + column + run * RUN;
                if (Scales<W>::ARE_KEPT || is_real) inputs[i] = load_piece(from);
            }
            Scaling scalings[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                scalings[i] = scaling_in(scales[round][i], lines.group_of(column + run / 2 * 16) % 2);
                if (!is_real) scalings[i].factor = 0;
            }
            UNROLL for (u32 step = 0; step < 4; step++) {
                u32 tile = step % 2, word = step / 2 * 2, tall[4], rest[4] = {};
                UNROLL for (u32 i = 0; i < 4; i++) {
                    tall[i] = loaded[round][2 * tile + i % 2].at[word + i / 2];
                    if constexpr (BITS < 16) tall[i] = widen<W>(tall[i], run, scalings[2 * tile + i % 2]);
                    if constexpr (IsF16<W>::VALUE) rest[i] = split_f16(tall[i]);
                }
                UNROLL for (u32 i = 0; i < EIGHTS; i++) {
                    if constexpr (IsF16<W>::VALUE) mma(sums[tile][i], rest, inputs[i].at[word], inputs[i].at[word + 1]);
                    mma(sums[tile][i], tall, inputs[i].at[word], inputs[i].at[word + 1]);
                }
            }
        }
    }
}

// Adds the products of one run of each lane's columns. `pair_of` gives the nth two weights of one of its four rows.
template <u32 EIGHTS, class Pairs>
DEVICE void add_run(float (&sums)[2][2][4], const bf16* x, const u32 (&x_rows)[2], u32 depth, u32 column,
                    Pairs pair_of) {
    Piece inputs[EIGHTS] = {};
    UNROLL for (u32 i = 0; i < EIGHTS; i++) {
        if (column < depth) inputs[i] = load_piece(x + u64(x_rows[i]) * depth + column);
    }
    UNROLL for (u32 step = 0; step < 4; step++) {
        u32 tile = step % 2, word = step / 2 * 2, tall[4];
        UNROLL for (u32 i = 0; i < 4; i++) tall[i] = pair_of(2 * tile + i % 2, word + i / 2);
        UNROLL for (u32 i = 0; i < EIGHTS; i++) mma(sums[tile][i], tall, inputs[i].at[word], inputs[i].at[word + 1]);
    }
}

template <class W, u32 EIGHTS>
DEVICE void sum_planar_share(float (&sums)[2][2][4], const u8* weights, const u32 (&weight_rows)[4], const bf16* x,
                             const u32 (&x_rows)[2], const Lines& lines) {
    // More than 32 columns of each row would not fit the registers, with their scales.
    constexpr u32 VALUES = W::VALUES, ROUNDS = 32 / VALUES, SPAN = ROUNDS * 4 * VALUES;
    u32 warps = blockDim.x / WARP, first = (blockIdx.z * warps + warp_index()) * SPAN;
    auto line_of = [&](u32 row) { return weights + u64(weight_rows[row]) * lines.bytes; };
    NO_UNROLL for (u32 start = first; start < lines.depth; start += gridDim.z * warps * SPAN) {
        // Past the depth the last columns repeat, and meet zeros.
        auto place_of = [&](u32 round) { return start + (round * 4 + lane_index() % 4) * VALUES; };
        auto column_of = [&](u32 round) { return min(place_of(round), lines.depth - VALUES); };
        PlanarCodes<W> codes[ROUNDS][4];
        u32 scales[ROUNDS][4], steps[ROUNDS][4];
        UNROLL for (u32 i = 0; i < 4 * ROUNDS; i++) {
            u32 round = i % ROUNDS, row = i / ROUNDS, column = column_of(round);
            codes[round][row] = PlanarCodes<W>::of(line_of(row), lines, column);
            scales[round][row] = word_around(line_of(row), scale_at(lines, column));
            steps[round][row] = steps_around<W>(line_of(row), step_at(lines, column), lines);
        }
        GroupScale groups[4];
        UNROLL for (u32 at = 0; at < ROUNDS * VALUES / RUN; at++) {
            u32 round = at / (VALUES / RUN), run = at % (VALUES / RUN), column = column_of(round) + run * RUN;
            if (run == 0) sync_warp();
            if (run == 0 || (run == 2 && W::is_fine(lines))) {
                // Only where ranks cut a row at an odd multiple of 16 can a scale be in another word.
                if (run == 2 && lines.scale_bits == 4) {
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        scales[round][i] = word_around(line_of(i), scale_at(lines, column));
                    }
                }
                UNROLL for (u32 i = 0; i < 4; i++) {
                    groups[i] = group_scale<W>(scales[round][i], steps[round][i], lines, column);
                }
            }
            auto pair_of = [&](u32 row, u32 nth) { return codes[round][row].pair(run, nth, groups[row]); };
            add_run<EIGHTS>(sums, x, x_rows, lines.depth, place_of(round) + run * RUN, pair_of);
        }
    }
}

// Each lane takes the columns that it takes of BF16 weights, in the same order, so the sums have the same bits.
template <u32 EIGHTS>
DEVICE void sum_lossless_share(float (&sums)[2][2][4], const u8* weights, const float* headers, const u16* pool,
                               const u32 (&weight_rows)[4], const bf16* x, const u32 (&x_rows)[2], const Lines& lines) {
    u32 warps = blockDim.x / WARP, first = (blockIdx.z * warps + warp_index()) * STRETCH, place = lane_index() % 4;
    u32 bases[4];
    EscapeCursor cursors[4];
    UNROLL for (u32 i = 0; i < 4; i++) {
        LosslessHeader header = LosslessHeader::of(headers, weight_rows[i]);
        bases[i] = header.base;
        cursors[i] = EscapeCursor::of(header, pool);
    }
    NO_UNROLL for (u32 start = first; start < lines.depth; start += gridDim.z * warps * STRETCH) {
        Piece bytes[4], runs[4][2];
        Pack<u32, 2> nibbles[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u8* line = weights + u64(weight_rows[i]) * lines.bytes;
            u32 at = start + place * u32(sizeof(Piece));
            bytes[i] = load_once_in_order<4>(reinterpret_cast<const u32*>(line + at));
            nibbles[i] = load<2>(reinterpret_cast<const u32*>(line + nibbles_at(lines) + at / 2));
        }
        sync_warp();
        auto column_of = [&](u32 nth) { return start + (4 * nth + place) * RUN; };
        UNROLL for (u32 i = 0; i < 4; i++) {
            UNROLL for (u32 nth = 0; nth < 2; nth++) runs[i][nth] = restore_run(bytes[i], nibbles[i], nth, bases[i]);
        }
        UNROLL for (u32 i = 0; i < 4; i++) {
            NO_UNROLL for (EscapeCursor& cursor = cursors[i]; cursor.column() < start + STRETCH; cursor.advance(pool)) {
                u32 ahead = cursor.column() - column_of(0);
                // It is another warp's, or another lane's.
                if (ahead & ~(STRETCH / 2 + RUN - 1)) continue;
                UNROLL for (u32 at = 0; at < 8; at++) {
                    u32& pair = runs[i][at / 4].at[at % 4];
                    pair = mended(pair, ahead % 2, ahead / 2 == at / 4 * 16 + at % 4 ? cursor.escape : 0);
                }
            }
        }
        if (start + STRETCH > lines.columns) {
            UNROLL for (u32 i = 0; i < 8; i++) {
                runs[i / 2][i % 2] = without_padding(runs[i / 2][i % 2], column_of(i % 2), lines);
            }
        }
        sync_warp();
        UNROLL for (u32 run = 0; run < 2; run++) {
            auto pair_of = [&](u32 row, u32 nth) { return runs[row][run].at[nth]; };
            add_run<EIGHTS>(sums, x, x_rows, lines.depth, column_of(run), pair_of);
        }
    }
}

template <class W, u32 EIGHTS>
DEVICE void sum_any_share(float (&sums)[2][2][4], const u8* weights, const float* scales, const u16* pool,
                          const u32 (&rows)[4], const bf16* x, const u32 (&x_rows)[2], const Lines& lines) {
    if constexpr (IsLossless<W>::VALUE) sum_lossless_share<EIGHTS>(sums, weights, scales, pool, rows, x, x_rows, lines);
    else if constexpr (IsPlanar<W>::VALUE) sum_planar_share<W, EIGHTS>(sums, weights, rows, x, x_rows, lines);
    else sum_share<W, EIGHTS>(sums, weights, rows, x, x_rows, lines);
}

// The start of a dense layer's rows, so that the memory is busy while the kernel before this one ends.
DEVICE void prefetch_row_starts(const u8* weights, const Product& shape) {
    u32 output = blockIdx.y * FEW_WEIGHT_ROWS + threadIdx.x, start = blockIdx.z * PREFETCHED_BYTES;
    u32 bytes = min(u32(PREFETCHED_BYTES), shape.lines.bytes - min(shape.lines.bytes, start));
    if (threadIdx.x < FEW_WEIGHT_ROWS && output < shape.outputs && bytes > 0) {
        prefetch(weights + u64(output) * shape.lines.bytes + start, bytes);
    }
}

// A block takes 32 rows of weights, which its warps divide by depth and load straight into registers. The weights are
// the instruction's taller operand.
template <class W>
KERNEL(256, 2) skinny_gemm(const bf16* x, const u8* weights, const float* scales, const u16* pool, const u16* bias,
                           const bf16* added, void* out, const Group* groups, const u32* sources, const u32* targets,
                           Product shape) {
    if (!groups) prefetch_row_starts(weights, shape);
    await_earlier();
    Group group = group_of<FEW_ROWS>(groups, shape, blockIdx.x);
    if (group.count == 0) return;
    u32 lane = lane_index(), warps = blockDim.x / WARP;
    u32 block_outputs = shape.activation ? FEW_WEIGHT_ROWS / 2 : FEW_WEIGHT_ROWS;
    u32 first_output = blockIdx.y * block_outputs;
    auto row_of = [&](u32 row) {
        bool is_up = row >= block_outputs;
        return weight_row(shape, group, is_up, first_output + row - (is_up ? block_outputs : 0));
    };
    u32 weight_rows[4], x_rows[2];
    UNROLL for (u32 i = 0; i < 4; i++) weight_rows[i] = row_of(8 * i + lane / 4);
    // Rows past the last repeat it, and are dropped later.
    UNROLL for (u32 i = 0; i < 2; i++) {
        x_rows[i] = x_row(shape, sources, group.first + min(8 * i + lane / 4, group.count - 1));
    }
    float sums[2][2][4] = {};
    if (group.count <= 8) sum_any_share<W, 1>(sums, weights, scales, pool, weight_rows, x, x_rows, shape.lines);
    else sum_any_share<W, 2>(sums, weights, scales, pool, weight_rows, x, x_rows, shape.lines);
    // Reading it again leaves the loop its registers.
    group = group_of<FEW_ROWS>(groups, shape, blockIdx.x);

    float* parts = dynamic_shared<float>();
    auto part = [&](u32 warp, u32 row, u32 output) {
        return parts + (warp * FEW_ROWS + row) * FEW_SUMS_STRIDE + output;
    };
    UNROLL for (u32 i = 0; i < 16; i++) {
        u32 tile = i / 8, rows = i / 4 % 2, at = i % 4;
        *part(warp_index(), 8 * rows + lane % 4 * 2 + at % 2, 16 * tile + at / 2 * 8 + lane / 4) = sums[tile][rows][at];
    }
    sync_block();
    auto total = [&](u32 row, u32 output) {
        Floats<4> values = {};
        for (u32 warp = 0; warp < warps; warp++) add_to(values, read_run<4>(part(warp, row, output), 4));
        UNROLL for (u32 i = 0; i < 4; i++) {
            values.at[i] *= row_factor<W>(weights, scales, shape.lines, row_of(output + i));
            values.at[i] += expert_bias(shape, groups, bias, row_of(output + i));
        }
        return values;
    };
    for (u32 at = threadIdx.x * 4; at < group.count * block_outputs; at += blockDim.x * 4) {
        u32 row = at / block_outputs, output = at % block_outputs;
        Floats<4> values = total(row, output);
        if (shape.activation) {
            Floats<4> ups = total(row, block_outputs + output);
            UNROLL for (u32 i = 0; i < 4; i++) values.at[i] = gated(shape.activation, values.at[i], ups.at[i]);
        }
        Output to{groups ? nullptr : bias, added, out, targets};
        to.emit(shape, group.first + row, first_output + output, values);
    }
}

// Adds up a product whose sums were split. The grid is rows by stretches of columns.
KERNEL(256) add_splits(const float* parts, const u16* bias, const bf16* added, void* out, Product shape, u32 splits) {
    await_earlier();
    u32 column = run_column();
    if (column >= shape.outputs) return;
    Floats<RUN> values = {};
    for (u32 split = 0; split < splits; split++) {
        u64 place = (u64(split) * shape.rows + blockIdx.x) * shape.outputs + column;
        add_to(values, read_run<RUN>(parts + place, shape.outputs - column));
    }
    Output{bias, added, out, nullptr}.emit(shape, blockIdx.x, column, values);
}

EXPORT(skinny_gemm<bf16>) EXPORT(skinny_gemm<f16>) EXPORT(skinny_gemm<u8>) EXPORT(add_splits)
EXPORT(skinny_gemm<Uint4>) EXPORT(skinny_gemm<Uint8>) EXPORT(skinny_gemm<Fp4>) EXPORT(skinny_gemm<Fp8>)
EXPORT(skinny_gemm<Planar2>) EXPORT(skinny_gemm<Planar3>) EXPORT(skinny_gemm<Planar4>) EXPORT(skinny_gemm<Planar5>)
EXPORT(skinny_gemm<Planar6>) EXPORT(skinny_gemm<Planar8>) EXPORT(skinny_gemm<PlanarIq4>) EXPORT(skinny_gemm<Lossless>)
