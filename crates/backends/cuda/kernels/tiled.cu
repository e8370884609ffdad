// Products of many rows, through a pipeline of stages in shared memory.
#include "product.cuh"

// Blocks start in bands of this many groups of rows, so that those which run together share both operands in L2.
#ifndef BAND_GROUPS
#define BAND_GROUPS 8u
#endif

// Rows of PIECES pieces in shared memory, shuffled so that the same piece of any 8 neighbours covers all the banks.
template <u32 THREADS, u32 ROWS, u32 PIECES> struct Stage {
    static constexpr u32 ROWS_AT_ONCE = THREADS / PIECES, ROUNDS = ROWS / ROWS_AT_ONCE;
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

// For each row of a stage's weights, the aligned four groups that hold its columns.
template <class W, u32 ROWS> struct ScaleStage {
    Pack<u32, 2> factors[ROWS];
    u32 zeros[ROWS];

    // A thread copies for one row.
    DEVICE void fetch(const u8* line, const Lines& lines, u32 column) {
        u32 group = lines.group_of(column) & ~3u;
        copy_small_async<4 * Scales<W>::BYTES>(&factors[threadIdx.x], line + Scales<W>::factor_at(lines, group));
        if (Scales<W>::TAKE_ZEROS && lines.zeros) {
            copy_small_async<4>(&zeros[threadIdx.x], line + Scales<W>::zero_at(lines, group));
        }
    }

    DEVICE Scales<W> of(const Lines& lines, u32 row) const {
        Scales<W> scales;
        if constexpr (Scales<W>::BYTES == 1) scales.factors.at[0] = factors[row].at[0];
        else scales.factors = load<2>(factors[row].at);
        if (Scales<W>::TAKE_ZEROS && lines.zeros) scales.zeros = zeros[row];
        return scales;
    }
};

constexpr u32 DEPTH = 64;

// For each row of a stage's planar weights: its extra plane, and the aligned bytes around its steps and its scales.
template <u32 B, bool N, u32 ROWS> struct ScaleStage<Planar<B, N>, ROWS> {
    using W = Planar<B, N>;
    // The extra plane's rows come after those of the steps.
    u32 scales[ROWS][4], words[ROWS * (2 + 2 * W::EXTRA)];

    DEVICE u32* steps(u32 row) { return words + 2 * row; }
    DEVICE u32* extra(u32 row) { return words + 2 * ROWS + 2 * W::EXTRA * row; }

    // A thread copies for one row.
    DEVICE void fetch(const u8* line, const Lines& lines, u32 column) {
        column &= ~(DEPTH - 1);
        copy_small_async<16>(scales[threadIdx.x], line + (scale_at(lines, column) & ~15u));
        if (lines.step_bytes) copy_small_async<8>(steps(threadIdx.x), line + (step_at(lines, column) & ~7u));
        if constexpr (W::EXTRA > 0) {
            copy_small_async<8 * W::EXTRA>(extra(threadIdx.x), line + extra_at<W>(lines, column));
        }
    }

    // Of the row that this thread copied for.
    DEVICE GroupScale own(const Lines& lines, u32 column) {
        u32 step_word = steps_around<W>(reinterpret_cast<u8*>(steps(threadIdx.x)), step_at(lines, column) % 8, lines);
        return group_scale<W>(scales[threadIdx.x][scale_at(lines, column) % 16 / 4], step_word, lines, column);
    }
};

// For each row of a stage's lossless weights, its exponents.
template <u32 ROWS> struct ScaleStage<Lossless, ROWS> {
    Stage<ROWS, ROWS, 2> nibbles;

    DEVICE void fetch(const u8* line, const Lines& lines, u32 column) {
        const u8* from = line + nibbles_at(lines) + column / STRETCH * (STRETCH / 2);
        UNROLL for (u32 i = 0; i < 2; i++) copy_async(nibbles.at(threadIdx.x, i), from + i * sizeof(Piece));
    }

    // Writes this thread's row as a stage of BF16 weights has it.
    DEVICE void restore(Stage<ROWS, ROWS, 4>& bytes, Stage<ROWS, ROWS, 8>& to, u32 base, EscapeCursor& cursor,
                        const u16* pool, const Lines& lines, u32 start) {
        NO_UNROLL for (u32 piece = 0; piece < 4; piece++) {
            Piece own = load_piece(bytes.at(threadIdx.x, piece));
            Pack<u32, 2> exponents = load<2>(nibbles.at(threadIdx.x, piece / 2)->at + piece % 2 * 2);
            UNROLL for (u32 nth = 0; nth < 2; nth++) {
                Piece run = restore_run(own, exponents, nth, base);
                if (start + STRETCH > lines.columns) run = without_padding(run, start + (4 * nth + piece) * RUN, lines);
                store_piece(to.at(threadIdx.x, 4 * nth + piece), run);
            }
        }
        NO_UNROLL for (; cursor.column() < start + STRETCH; cursor.advance(pool)) {
            if (cursor.column() < start) continue;
            u32& pair = to.at(threadIdx.x, cursor.column() % STRETCH / RUN)->at[cursor.column() % RUN / 2];
            pair = mended(pair, cursor.column() % 2, cursor.escape);
        }
    }
};

// `Height::tile` in src/ops/product.rs follows it. A block has a row of weights for each thread.
template <class W, u32 ROWS> struct Tile {
    static constexpr bool IS_LOSSLESS = IsLossless<W>::VALUE, IS_PLANAR = IsPlanar<W>::VALUE;
    static constexpr bool HAS_SCALES = Scales<W>::ARE_KEPT || IS_PLANAR || IS_LOSSLESS;
    // Of a weight in `Weights`.
    static constexpr u32 BITS = IS_LOSSLESS ? 8 : Bits<W>::COUNT;
    static constexpr u32 ROW_BYTES = DEPTH * BITS / 8 + (HAS_SCALES ? sizeof(ScaleStage<W, 128>) / 128 : 0);
    // Only short rows leave room for three stages of a wide tile.
    static constexpr bool IS_WIDE = ROWS == 128 && BITS <= 4 && ROW_BYTES <= 64;
    static constexpr u32 THREADS = IS_WIDE ? 256 : 128;
    static constexpr u32 BLOCKS = IS_WIDE ? 1 : ROWS == 128 || IS_LOSSLESS ? 2 : ROWS == 64 || IS_PLANAR ? 3 : 4;
    using Inputs = Stage<THREADS, ROWS, DEPTH / RUN>;
    using Weights = Stage<THREADS, THREADS, DEPTH * BITS / 8 / sizeof(Piece)>;
    using WeightScales = ScaleStage<W, THREADS>;
    // Lossless weights are restored to one stage of these, which follows the others.
    using Restored = Stage<THREADS, THREADS, DEPTH / RUN>;
    static constexpr u32 STAGE_BYTES = sizeof(Inputs) + THREADS * ROW_BYTES;
    // A fourth stage must leave room for two blocks in the 99 KiB of the smallest cards.
    static constexpr u32 STAGES = IS_LOSSLESS && ROWS == 128 ? 2 : 4 * STAGE_BYTES <= 49 * 1024 ? 4 : 3;
};

// Each warp takes all the block's rows and 32 rows of weights, so each weight is widened once. Those rows are dealt out
// so that a lane ends with neighbouring outputs.
template <class W, u32 ROWS>
KERNEL((Tile<W, ROWS>::THREADS), (Tile<W, ROWS>::BLOCKS))
tiled_gemm(const bf16* x, const u8* weights, const float* scales, const u16* pool, const u16* bias, const bf16* added,
           void* out, const Group* groups, const u32* sources, const u32* targets, Product shape) {
    await_earlier();
    using T = Tile<W, ROWS>;
    using Inputs = typename T::Inputs;
    using Weights = typename T::Weights;
    constexpr u32 BITS = T::BITS, THREADS = T::THREADS, STAGES = T::STAGES;
    Inputs* inputs = dynamic_shared<Inputs>();
    Weights* staged = reinterpret_cast<Weights*>(inputs + STAGES);
    auto* staged_scales = reinterpret_cast<typename T::WeightScales*>(staged + STAGES);
    auto* restored = reinterpret_cast<typename T::Restored*>(staged_scales + STAGES);

    u32 block = blockIdx.y * gridDim.x + blockIdx.x, band_blocks = BAND_GROUPS * gridDim.y;
    u32 band_start = block / band_blocks * BAND_GROUPS, band_groups = min(u32(BAND_GROUPS), gridDim.x - band_start);
    u32 stretch = block % band_blocks / band_groups;
    Group group = group_of<ROWS>(groups, shape, band_start + block % band_blocks % band_groups);
    if (group.count == 0) return;
    bool gates = shape.activation;
    u32 lane = lane_index(), warp = warp_index();
    // The first output of the lanes with this place among four, and the weights' row for their nth sum.
    auto first_output = [&](u32 warp, u32 place) {
        return ((stretch * (THREADS / WARP) + warp) * 4 + place) * (gates ? 4 : 8);
    };
    auto row_of = [&](u32 warp, u32 place, u32 nth) {
        return weight_row(shape, group, gates && nth >= 4, first_output(warp, place) + (gates ? nth % 4 : nth));
    };
    auto row_staged_at = [&](u32 row) { return row_of(row / 32, row % 8 / 2, row % 32 / 8 * 2 + row % 2); };
    u32 x_rows[Inputs::ROUNDS], weight_rows[Weights::ROUNDS];
    UNROLL for (u32 round = 0; round < Inputs::ROUNDS; round++) {
        x_rows[round] = x_row(shape, sources, group.first + min(Inputs::row_in(round), group.count - 1));
    }
    UNROLL for (u32 round = 0; round < Weights::ROUNDS; round++) {
        weight_rows[round] = row_staged_at(Weights::row_in(round));
    }
    const u8* own_line = weights + u64(row_staged_at(threadIdx.x)) * shape.lines.bytes;
    u32 steps = (shape.lines.depth + DEPTH - 1) / DEPTH;
    u32 first_step = steps * blockIdx.z / gridDim.z, end_step = steps * (blockIdx.z + 1) / gridDim.z;
    // Steps past the end fetch zeros, so that the loop has no branch and the same wait suits every step.
    u32 end = min(shape.lines.depth, end_step * DEPTH);
    auto fetch = [&](u32 step, u32 stage) {
        inputs[stage].fetch(x, x_rows, 2 * shape.lines.depth, 2 * end, step);
        u32 stored_end = T::IS_LOSSLESS ? end_step * DEPTH : end;
        staged[stage].fetch(weights, weight_rows, shape.lines.bytes, stored_end / 8 * BITS, step);
        if constexpr (T::HAS_SCALES) staged_scales[stage].fetch(own_line, shape.lines, min(step * DEPTH, end - 1));
        commit_copies();
    };

    float sums[ROWS / 16][4][4] = {};
    NO_UNROLL for (u32 stage = 0; stage < STAGES - 1; stage++) fetch(first_step + stage, stage);
    u32 stage = 0, spent = STAGES - 1;
    LosslessHeader header = {};
    if constexpr (T::IS_LOSSLESS) header = LosslessHeader::of(scales, row_staged_at(threadIdx.x));
    [[maybe_unused]] EscapeCursor cursor = EscapeCursor::of(header, pool);
    NO_UNROLL for (u32 step = first_step; step < end_step; step++) {
        wait_copies<STAGES - 2>();
        sync_block();
        if constexpr (T::IS_LOSSLESS) {
            static_assert(DEPTH == STRETCH, "a step takes one stretch");
            u32 start = step * DEPTH;
            staged_scales[stage].restore(staged[stage], *restored, header.base, cursor, pool, shape.lines, start);
            sync_warp();
        }
        // Of the four rows whose weights this lane widens.
        auto lane_row = [&](u32 nth) { return 32 * warp + 8 * nth + lane / 4; };
        [[maybe_unused]] Scales<W> row_scales[4];
        if constexpr (Scales<W>::ARE_KEPT) {
            UNROLL for (u32 i = 0; i < 4; i++) row_scales[i] = staged_scales[stage].of(shape.lines, lane_row(i));
        }
        [[maybe_unused]] GroupScale group_scales[4];
        [[maybe_unused]] u32 words[4], extras[4];
        UNROLL for (u32 part = 0; part < DEPTH / 16; part++) {
            // By now the tensor cores have work, which hides the copies' addressing.
            if (part == 1) fetch(step + STAGES - 1, spent);
            u32 narrow[2][4];
            if constexpr (T::IS_PLANAR) {
                u32 first_run = 2 * part % (W::VALUES / RUN);
                if (BITS >= 4 && first_run == 0) load_matrices(words, staged[stage].at(threadIdx.x, part * BITS / 8));
                UNROLL for (u32 i = 0; i < 4 && first_run == 0; i++) {
                    if (BITS == 2) words[i] = plane_word<2>(staged[stage].at(lane_row(i), 0)->at + part, lane % 4);
                    const u32* extra = staged_scales[stage].extra(lane_row(i)) + part / 2 * W::EXTRA;
                    extras[i] = plane_word<W::EXTRA>(extra, lane % 4);
                }
                if (part % 2 == 0 || W::is_fine(shape.lines)) {
                    GroupScale own = staged_scales[stage].own(shape.lines, step * DEPTH + 16 * part);
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        auto take = [&](u32 word) { return shuffle_word(word, lane_row(i) % WARP); };
                        group_scales[i] = {take(own.high), take(own.low), W::TAKES_MINIMUMS ? take(own.centre) : 0};
                    }
                }
                UNROLL for (u32 i = 0; i < 8; i++) {
                    u32 run = first_run + i % 2;
                    narrow[i / 4][i % 4] = widen_planar<W>(words[i / 2], extras[i / 2], run, group_scales[i / 2]);
                }
            } else if constexpr (Bits<W>::COUNT < 16) {
                u32 nth = shape.lines.group_of(step * DEPTH + 16 * part) % 4, first_pair = BITS == 4 ? part % 2 * 2 : 0;
                if (first_pair == 0) load_matrices(words, staged[stage].at(32 * warp + lane, part * BITS / 8));
                UNROLL for (u32 i = 0; i < 8; i++) {
                    Scaling scaling = scaling_in(row_scales[i / 2], nth);
                    narrow[i / 4][i % 4] = widen<W>(words[i / 2], first_pair + i % 2, scaling);
                }
            } else {
                UNROLL for (u32 i = 0; i < 2; i++) {
                    u32 row = 32 * warp + 16 * i + lane / 16 * 8 + lane % 8, piece = 2 * part + lane / 8 % 2;
                    load_matrices(narrow[i], T::IS_LOSSLESS ? restored->at(row, piece) : staged[stage].at(row, piece));
                }
            }
            u32 rest[8] = {};
            UNROLL for (u32 i = 0; i < 8 && IsF16<W>::VALUE; i++) rest[i] = split_f16(narrow[i / 4][i % 4]);
            UNROLL for (u32 tile = 0; tile < ROWS / 16; tile++) {
                u32 tall[4];
                load_matrices(tall, inputs[stage].at(16 * tile + lane % 16, 2 * part + lane / 16));
                // Empty rows are skipped by at least a quarter of a tile, since predicate registers are few.
                if (!IsF16<W>::VALUE && 16 * (ROWS == 128 ? tile & ~1u : tile) >= group.count) continue;
                UNROLL for (u32 i = 0; i < 4; i++) {
                    if constexpr (IsF16<W>::VALUE) mma(sums[tile][i], tall, rest[2 * i], rest[2 * i + 1]);
                    mma(sums[tile][i], tall, narrow[i / 2][i % 2 * 2], narrow[i / 2][i % 2 * 2 + 1]);
                }
            }
        }
        spent = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    Floats<RUN> factors;
    UNROLL for (u32 i = 0; i < RUN; i++) {
        factors.at[i] = row_factor<W>(weights, scales, shape.lines, row_of(warp, lane % 4, i));
    }
    Floats<RUN> offsets;
    UNROLL for (u32 i = 0; i < RUN; i++) offsets.at[i] = expert_bias(shape, groups, bias, row_of(warp, lane % 4, i));
    Output output{groups ? nullptr : bias, added, out, targets};
    // A loop cannot index registers, and unrolling this one would be most of the kernel's code. So each thread parks
    // its sums where the stages were, 64 rows at a time.
    constexpr u32 PARKED = ROWS < 64 ? ROWS / 8 : 8;
    static_assert(PARKED * THREADS * sizeof(Floats<RUN>) <= STAGES * T::STAGE_BYTES, "the parked sums fit");
    auto parked = [&](u32 eighth, u32 half) {
        return dynamic_shared<float>() + ((eighth % PARKED * 2 + half) * THREADS + threadIdx.x) * 4;
    };
    wait_copies<0>();
    sync_block();
    UNROLL for (u32 first = 0; first < ROWS / 8; first += PARKED) {
        UNROLL for (u32 i = 2 * first; i < 2 * (first + PARKED); i++) {
            Pack<float, 4> half;
            UNROLL for (u32 at = 0; at < 4; at++) half.at[at] = sums[i / 4][i % 2 * 2 + at / 2][i / 2 % 2 * 2 + at % 2];
            store(parked(i / 2, i % 2), half);
        }
        NO_UNROLL for (u32 row = 8 * first + lane / 4; row < min(group.count, 8 * (first + PARKED)); row += 8) {
            Pack<float, 4> halves[2] = {load<4>(parked(row / 8, 0)), load<4>(parked(row / 8, 1))};
            Floats<RUN> values;
            UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = halves[i / 4].at[i % 4] * factors.at[i] + offsets.at[i];
            if (gates) {
                Floats<4> mixed;
                UNROLL for (u32 i = 0; i < 4; i++) {
                    mixed.at[i] = gated(shape.activation, values.at[i], values.at[4 + i]);
                }
                output.emit(shape, group.first + row, first_output(warp, lane % 4), mixed);
            } else {
                output.emit(shape, group.first + row, first_output(warp, lane % 4), values);
            }
        }
    }
}

EXPORT(tiled_gemm<bf16, 32>) EXPORT(tiled_gemm<bf16, 64>) EXPORT(tiled_gemm<bf16, 128>)
EXPORT(tiled_gemm<f16, 32>) EXPORT(tiled_gemm<f16, 64>) EXPORT(tiled_gemm<f16, 128>)
EXPORT(tiled_gemm<u8, 32>) EXPORT(tiled_gemm<u8, 64>) EXPORT(tiled_gemm<u8, 128>)
EXPORT(tiled_gemm<Uint4, 32>) EXPORT(tiled_gemm<Uint4, 64>) EXPORT(tiled_gemm<Uint4, 128>)
EXPORT(tiled_gemm<Uint8, 32>) EXPORT(tiled_gemm<Uint8, 64>) EXPORT(tiled_gemm<Uint8, 128>)
EXPORT(tiled_gemm<Fp4, 32>) EXPORT(tiled_gemm<Fp4, 64>) EXPORT(tiled_gemm<Fp4, 128>)
EXPORT(tiled_gemm<Fp8, 32>) EXPORT(tiled_gemm<Fp8, 64>) EXPORT(tiled_gemm<Fp8, 128>)
EXPORT(tiled_gemm<Planar2, 32>) EXPORT(tiled_gemm<Planar2, 64>) EXPORT(tiled_gemm<Planar2, 128>)
EXPORT(tiled_gemm<Planar3, 32>) EXPORT(tiled_gemm<Planar3, 64>) EXPORT(tiled_gemm<Planar3, 128>)
EXPORT(tiled_gemm<Planar4, 32>) EXPORT(tiled_gemm<Planar4, 64>) EXPORT(tiled_gemm<Planar4, 128>)
EXPORT(tiled_gemm<Planar5, 32>) EXPORT(tiled_gemm<Planar5, 64>) EXPORT(tiled_gemm<Planar5, 128>)
EXPORT(tiled_gemm<Planar6, 32>) EXPORT(tiled_gemm<Planar6, 64>) EXPORT(tiled_gemm<Planar6, 128>)
EXPORT(tiled_gemm<Planar8, 32>) EXPORT(tiled_gemm<Planar8, 64>) EXPORT(tiled_gemm<Planar8, 128>)
EXPORT(tiled_gemm<PlanarIq4, 32>) EXPORT(tiled_gemm<PlanarIq4, 64>) EXPORT(tiled_gemm<PlanarIq4, 128>)
EXPORT(tiled_gemm<Lossless, 32>) EXPORT(tiled_gemm<Lossless, 64>) EXPORT(tiled_gemm<Lossless, 128>)
