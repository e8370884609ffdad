// The products that cuBLASLt lacks: with weights in F16 or of 4 or 8 bits, which are converted in registers, and with
// rows that each have their own expert. Both matrices are row-major, with rows of whole pieces and whole 16 values.
// Grids are groups of rows, by stretches of outputs, by splits of the sums.
#include "experts.cuh"
#include "weights.cuh"

struct Product {
    Lines lines;
    u32 rows, outputs;
    // Of `out`, which gets zeros past the outputs.
    u32 stride;
    // With one, an expert has a row for each output's gate and then one for each output's up.
    u32 activation;
    // Whether `out` is F32.
    u32 precise;
    // For each token. `sources` counts picks, and `x` has a row for each token.
    u32 picks;
    u32 f16_bias;
};

// What becomes of sums. Every pointer but `out` may be null.
struct Output {
    const u16* bias;
    const bf16* added;
    void* out;
    const u32* targets;

    template <int N> DEVICE void emit(const Product& shape, u32 row, u32 column, Floats<N> values) const {
        if (column >= shape.stride) return;
        u64 place = (u64(blockIdx.z) * shape.rows + (targets ? targets[row] : row)) * shape.stride + column;
        u32 real = shape.outputs - min(shape.outputs, column);
        if (bias) add_to(values, read_weights<N>(bias + column, real, shape.f16_bias));
        if (added) add_to(values, read_run<N>(added + place, real));
        UNROLL for (u32 i = 0; i < N; i++) values.at[i] = i < real ? values.at[i] : 0.0f;
        if (shape.precise) write_run(static_cast<float*>(out) + place, values, shape.stride - column);
        else write_run(static_cast<bf16*>(out) + place, values, shape.stride - column);
    }
};

template <u32 ROWS> DEVICE Group group_of(const Group* groups, const Product& shape) {
    return groups ? groups[blockIdx.x] : Group{0, blockIdx.x * ROWS, min(ROWS, shape.rows - blockIdx.x * ROWS)};
}

DEVICE u32 x_row(const Product& shape, const u32* sources, u32 row) {
    return sources ? sources[row] / shape.picks : row;
}

// Outputs past the last repeat it, and are dropped later.
DEVICE u32 weight_row(const Product& shape, Group group, bool is_up, u32 output) {
    return (group.expert * (shape.activation ? 2 : 1) + is_up) * shape.outputs + min(output, shape.outputs - 1);
}

// Experts have a bias for each row of their weights, which comes before the gate.
DEVICE float expert_bias(const Product& shape, const Group* groups, const u16* bias, u32 row) {
    return groups && bias ? weight_value(bias[row], shape.f16_bias) : 0.0f;
}

constexpr u32 FEW_ROWS = 16, FEW_WEIGHT_ROWS = 32;
// Four more than the weights' rows, so that a warp's sums fall in different banks.
constexpr u32 FEW_SUMS_STRIDE = FEW_WEIGHT_ROWS + 4;

// For few rows, where the weights' bandwidth is all. A block takes 32 rows of weights, which its warps divide by
// depth and load straight into registers. The weights are the instruction's taller operand.
template <class W>
KERNEL(256, 2) skinny_gemm(const bf16* x, const u8* weights, const float* scales, const u16* bias, const bf16* added,
                        void* out, const Group* groups, const u32* sources, const u32* targets, Product shape) {
    constexpr u32 BITS = Bits<W>::COUNT, VALUES = sizeof(Piece) * 8 / BITS, ROUNDS = 2, SPAN = ROUNDS * 4 * VALUES;
    Group group = group_of<FEW_ROWS>(groups, shape);
    if (group.count == 0) return;
    u32 lane = lane_index(), warps = blockDim.x / WARP;
    u32 block_outputs = shape.activation ? FEW_WEIGHT_ROWS / 2 : FEW_WEIGHT_ROWS;
    u32 first_output = blockIdx.y * block_outputs;
    auto row_of = [&](u32 row) {
        bool is_up = row >= block_outputs;
        return weight_row(shape, group, is_up, first_output + row - (is_up ? block_outputs : 0));
    };
    const u8* weight_rows[4];
    UNROLL for (u32 i = 0; i < 4; i++) weight_rows[i] = weights + u64(row_of(8 * i + lane / 4)) * shape.lines.bytes;
    const bf16* x_rows[2] = {};
    UNROLL for (u32 i = 0; i < 2; i++) {
        u32 row = 8 * i + lane / 4;
        if (row < group.count) x_rows[i] = x + u64(x_row(shape, sources, group.first + row)) * shape.lines.depth;
    }

    float sums[2][2][4] = {};
    NO_UNROLL for (u32 start = warp_index() * SPAN; start < shape.lines.depth; start += warps * SPAN) {
        auto depth_of = [&](u32 round) { return start + (round * 4 + lane % 4) * VALUES; };
        // Past the depth the weights repeat, and meet zeros.
        Piece loaded[ROUNDS][4];
        UNROLL for (u32 i = 0; i < 4 * ROUNDS; i++) {
            u32 at = min(depth_of(i % ROUNDS), shape.lines.depth - VALUES);
            loaded[i % ROUNDS][i / ROUNDS] = stream_piece(weight_rows[i / ROUNDS] + at / 8 * BITS);
        }
        // A lane takes up to 16 columns at a time, since they share a scale.
        constexpr u32 TAKEN = VALUES < 16 ? VALUES : 16, TAKES = VALUES / TAKEN;
        UNROLL for (u32 take = 0; take < ROUNDS * TAKES; take++) {
            u32 round = take / TAKES, column = depth_of(round) + take % TAKES * TAKEN;
            Piece inputs[2][TAKEN / RUN] = {};
            UNROLL for (u32 i = 0; i < 2 * TAKEN / RUN; i++) {
                bool is_real = x_rows[i % 2] && column < shape.lines.depth;
                if (is_real) inputs[i % 2][i / 2] = load_piece(x_rows[i % 2] + column + i / 2 * RUN);
            }
            Scaling scalings[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                scalings[i] = scaling_of<W>(weight_rows[i], shape.lines, shape.lines.group_of(column));
            }
            UNROLL for (u32 step = 0; step < TAKEN / 4; step++) {
                UNROLL for (u32 tile = 0; tile < 2; tile++) {
                    u32 tall[4];
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        const Piece& piece = loaded[round][2 * tile + i % 2];
                        if constexpr (BITS == 16) tall[i] = piece.at[2 * step + i / 2];
                        else tall[i] = widen<W>(piece.at[step], take % TAKES * 2 + i / 2, scalings[2 * tile + i % 2]);
                    }
                    u32 rest[4] = {};
                    UNROLL for (u32 i = 0; i < 4 && IsF16<W>::VALUE; i++) rest[i] = split_f16(tall[i]);
                    UNROLL for (u32 i = 0; i < 2; i++) {
                        if (i == 1 && group.count <= 8) continue;
                        if constexpr (IsF16<W>::VALUE) {
                            mma(sums[tile][i], rest, inputs[i][0].at[2 * step], inputs[i][0].at[2 * step + 1]);
                        }
                        if constexpr (BITS < 16) mma(sums[tile][i], tall, inputs[i][0].at[step], inputs[i][1].at[step]);
                        else mma(sums[tile][i], tall, inputs[i][0].at[2 * step], inputs[i][0].at[2 * step + 1]);
                    }
                }
            }
        }
    }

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

constexpr u32 MANY_THREADS = 128, MANY_WEIGHT_ROWS = 128, MANY_DEPTH = 64;

// Rows of PIECES pieces in shared memory, shuffled so that the same piece of any 8 neighbours covers all the banks.
template <u32 ROWS, u32 PIECES> struct Stage {
    static constexpr u32 ROWS_AT_ONCE = MANY_THREADS / PIECES, ROUNDS = ROWS / ROWS_AT_ONCE;
    Piece pieces[ROWS][PIECES];

    DEVICE Piece* at(u32 row, u32 piece) { return &pieces[row][piece ^ (row * PIECES / 8 % PIECES)]; }

    // The row that this thread copies a piece of.
    static DEVICE u32 row_in(u32 round) { return round * ROWS_AT_ONCE + threadIdx.x / PIECES; }

    // Of each row's `stride` bytes, the first `depth` are values.
    DEVICE void fetch(const void* matrix, const u32 (&rows)[ROUNDS], u32 stride, u32 depth, u32 step) {
        u32 piece = threadIdx.x % PIECES, column = (step * PIECES + piece) * u32(sizeof(Piece));
        const u8* first = static_cast<const u8*>(matrix) + (column < depth ? column : 0);
        UNROLL for (u32 round = 0; round < ROUNDS; round++) {
            copy_async(at(row_in(round), piece), first + u64(rows[round]) * stride, column < depth);
        }
    }
};

// For many rows. Each of four warps takes all the block's rows and 32 rows of weights, so each weight is widened once.
// Those rows are dealt out so that a lane ends with neighbouring outputs. Only blocks of 64 rows can gate.
template <class W, u32 ROWS>
KERNEL(MANY_THREADS, 2) tiled_gemm(const bf16* x, const u8* weights, const float* scales, const u16* bias,
                                  const bf16* added, void* out, const Group* groups, const u32* sources,
                                  const u32* targets, Product shape) {
    constexpr u32 BITS = Bits<W>::COUNT;
    using Inputs = Stage<ROWS, MANY_DEPTH / RUN>;
    using Weights = Stage<MANY_WEIGHT_ROWS, MANY_DEPTH * BITS / 8 / sizeof(Piece)>;
    SHARED(Inputs[2], inputs);
    SHARED(Weights[2], staged);
    Group group = group_of<ROWS>(groups, shape);
    if (group.count == 0) return;
    bool gates = ROWS == 64 && shape.activation;
    u32 lane = lane_index(), warp = warp_index();
    // The first output of the lanes with this place among four, and the weights' row for their nth sum.
    auto first_output = [&](u32 warp, u32 place) { return ((blockIdx.y * 4 + warp) * 4 + place) * (gates ? 4 : 8); };
    auto row_of = [&](u32 warp, u32 place, u32 nth) {
        return weight_row(shape, group, gates && nth >= 4, first_output(warp, place) + (gates ? nth % 4 : nth));
    };
    u32 x_rows[Inputs::ROUNDS], weight_rows[Weights::ROUNDS];
    UNROLL for (u32 round = 0; round < Inputs::ROUNDS; round++) {
        x_rows[round] = x_row(shape, sources, group.first + min(Inputs::row_in(round), group.count - 1));
    }
    UNROLL for (u32 round = 0; round < Weights::ROUNDS; round++) {
        u32 row = Weights::row_in(round);
        weight_rows[round] = row_of(row / 32, row % 8 / 2, row % 32 / 8 * 2 + row % 2);
    }
    u32 steps = (shape.lines.depth + MANY_DEPTH - 1) / MANY_DEPTH;
    u32 first_step = steps * blockIdx.z / gridDim.z, end_step = steps * (blockIdx.z + 1) / gridDim.z;
    auto fetch = [&](u32 step) {
        inputs[step % 2].fetch(x, x_rows, 2 * shape.lines.depth, 2 * shape.lines.depth, step);
        staged[step % 2].fetch(weights, weight_rows, shape.lines.bytes, shape.lines.depth / 8 * BITS, step);
        commit_copies();
    };

    float sums[ROWS / 16][4][4] = {};
    // Of the four rows whose weights this lane widens.
    Scaling scalings[4] = {};
    u32 scaled_group = ~0u;
    auto scale_for = [&](u32 column) {
        if (Bits<W>::CODE == NOT_PACKED || shape.lines.group_of(column) == scaled_group) return;
        scaled_group = shape.lines.group_of(column);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u8* line = weights + u64(row_of(warp, lane / 8, 2 * i + lane / 4 % 2)) * shape.lines.bytes;
            scalings[i] = scaling_of<W>(line, shape.lines, scaled_group);
        }
    };
    fetch(first_step);
    NO_UNROLL for (u32 step = first_step; step < end_step; step++) {
        wait_copies<0>();
        sync_block();
        if (step + 1 < end_step) fetch(step + 1);
        UNROLL for (u32 part = 0; part < MANY_DEPTH / 16; part++) {
            u32 narrow[2][4];
            if constexpr (BITS < 16) {
                u32 words[4], first_pair = BITS == 4 ? part % 2 * 2 : 0;
                scale_for(step * MANY_DEPTH + 16 * part);
                load_matrices(words, staged[step % 2].at(32 * warp + lane, part * BITS / 8));
                UNROLL for (u32 i = 0; i < 8; i++) {
                    narrow[i / 4][i % 4] = widen<W>(words[i / 2], first_pair + i % 2, scalings[i / 2]);
                }
            } else {
                UNROLL for (u32 i = 0; i < 2; i++) {
                    u32 row = 32 * warp + 16 * i + lane / 16 * 8 + lane % 8;
                    load_matrices(narrow[i], staged[step % 2].at(row, 2 * part + lane / 8 % 2));
                }
            }
            u32 rest[8] = {};
            UNROLL for (u32 i = 0; i < 8 && IsF16<W>::VALUE; i++) rest[i] = split_f16(narrow[i / 4][i % 4]);
            UNROLL for (u32 tile = 0; tile < ROWS / 16; tile++) {
                u32 tall[4];
                load_matrices(tall, inputs[step % 2].at(16 * tile + lane % 16, 2 * part + lane / 16));
                if (ROWS == 64 && 16 * tile >= group.count) continue;
                UNROLL for (u32 i = 0; i < 4; i++) {
                    if constexpr (IsF16<W>::VALUE) mma(sums[tile][i], tall, rest[2 * i], rest[2 * i + 1]);
                    mma(sums[tile][i], tall, narrow[i / 2][i % 2 * 2], narrow[i / 2][i % 2 * 2 + 1]);
                }
            }
        }
    }

    Floats<RUN> factors;
    UNROLL for (u32 i = 0; i < RUN; i++) {
        factors.at[i] = row_factor<W>(weights, scales, shape.lines, row_of(warp, lane % 4, i));
    }
    Floats<RUN> offsets;
    UNROLL for (u32 i = 0; i < RUN; i++) offsets.at[i] = expert_bias(shape, groups, bias, row_of(warp, lane % 4, i));
    Output output{groups ? nullptr : bias, added, out, targets};
    UNROLL for (u32 eighth = 0; eighth < ROWS / 8; eighth++) {
        u32 row = 8 * eighth + lane / 4;
        if (row >= group.count) return;
        Floats<RUN> values;
        UNROLL for (u32 i = 0; i < RUN; i++) {
            values.at[i] = sums[eighth / 2][i / 2][eighth % 2 * 2 + i % 2] * factors.at[i] + offsets.at[i];
        }
        if (gates) {
            Floats<4> mixed;
            UNROLL for (u32 i = 0; i < 4; i++) mixed.at[i] = gated(shape.activation, values.at[i], values.at[4 + i]);
            output.emit(shape, group.first + row, first_output(warp, lane % 4), mixed);
        } else {
            output.emit(shape, group.first + row, first_output(warp, lane % 4), values);
        }
    }
}

// Adds up a product whose sums were split. The grid is rows by stretches of columns.
KERNEL(256) add_splits(const float* parts, const u16* bias, const bf16* added, void* out, Product shape, u32 splits) {
    u32 column = run_column();
    if (column >= shape.outputs) return;
    Floats<RUN> values = {};
    for (u32 split = 0; split < splits; split++) {
        u64 place = (u64(split) * shape.rows + blockIdx.x) * shape.outputs + column;
        add_to(values, read_run<RUN>(parts + place, shape.outputs - column));
    }
    Output{bias, added, out, nullptr}.emit(shape, blockIdx.x, column, values);
}

EXPORT(skinny_gemm<bf16>) EXPORT(skinny_gemm<u8>) EXPORT(add_splits)
EXPORT(tiled_gemm<bf16, 64>) EXPORT(tiled_gemm<u8, 64>) EXPORT(tiled_gemm<u8, 128>)
EXPORT(skinny_gemm<f16>) EXPORT(tiled_gemm<f16, 64>)
EXPORT(skinny_gemm<Uint4>) EXPORT(skinny_gemm<Uint8>) EXPORT(skinny_gemm<Fp4>) EXPORT(skinny_gemm<Fp8>)
EXPORT(tiled_gemm<Uint4, 64>) EXPORT(tiled_gemm<Uint8, 64>) EXPORT(tiled_gemm<Fp4, 64>) EXPORT(tiled_gemm<Fp8, 64>)
