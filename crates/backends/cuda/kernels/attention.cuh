// What the kernels of attention share: the cache's layout, and one warp's online softmax on tensor cores.
//
// A block of the cache is 16 keys and then their values, each in slabs of 32 dimensions. A slab is stored as the
// operands of `mma`, so a lane's share of it is two pieces, which it loads whole from global or from shared memory.
// A dot product does not mind the order of its terms, so a lane has 8 neighbouring dimensions of queries, keys and
// outputs, and not the instruction's scattered ones. A latent head's block has only keys.
#pragma once
#include "step.cuh"
#include "values.cuh"

constexpr u32 SLAB = 32;
// Queries in a warp's products.
constexpr u32 WARP_QUERIES = 16;
// Below any score, yet finite, so that a query which has seen no key yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

struct Attention {
    u32 queries, kv, head_dim;
    // The head's size in the cache: whole slabs, with zeros past `head_dim`.
    u32 stored_dim;
    u32 fp8;
    // The bytes of a head's block, and how many lie in a plane.
    u32 block_bytes, per_plane;
    u32 input_width;
    u32 window;
    // Of the relative bias: its values for each head, its distances, and the stride of those in its table.
    u32 depth, extent, table_stride;
    float scale, sharpen_from, sharpen_rate;
};

// Some of a chunk's queries for one KV head, counted through its tokens and then the heads of the group.
struct Tile { u32 chunk, first_row, tokens, position, first_query; };
// Some blocks of one row's context, or none.
struct Segment { u32 row, chunk, position, first_block, end_block; };
// Of one query in one segment.
struct alignas(8) Weight { float top, total; };

DEVICE Blocks head_blocks(u8* cache, const u32* tables, Planes planes, const Attention& shape, u32 chunk, u32 head) {
    Blocks blocks = blocks_of(cache, tables, planes, chunk, head / shape.per_plane);
    blocks.plane += head % shape.per_plane * shape.block_bytes;
    return blocks;
}

// What a head's sink adds to a total whose highest score is `top`.
DEVICE float sunk(const float* sinks, u32 head, float top) {
    return sinks ? fast_exp2(sinks[head] * LOG2_E - top) : 0.0f;
}

// A lane's share of a slab.
struct Operands { Piece at[2]; };
constexpr u32 SLAB_PIECES = 2 * WARP;

DEVICE Operands load_slab(const Piece* slabs, u32 slab) {
    const Piece* own = slabs + slab * SLAB_PIECES + lane_index();
    return {{load_piece(own), load_piece(own + WARP)}};
}

DEVICE void store_slab(Piece* slabs, u32 slab, Operands operands) {
    Piece* own = slabs + slab * SLAB_PIECES + lane_index();
    UNROLL for (u32 i = 0; i < 2; i++) store_piece(own + i * WARP, operands.at[i]);
}

// In values. FP8's two pieces are half the size, so they lie side by side and are loaded as one.
DEVICE u32 piece_place(bool fp8, u32 slab, u32 piece, u32 lane) {
    return (slab * SLAB_PIECES + (fp8 ? lane * 2 + piece : piece * WARP + lane)) * RUN;
}

DEVICE u32 key_place(bool fp8, u32 token, u32 dim) {
    return piece_place(fp8, dim / SLAB, token / 8, token % 8 * 4 + dim % SLAB / 8) + dim % 8;
}

DEVICE u32 value_place(bool fp8, u32 stored_dim, u32 token, u32 dim) {
    u32 tile = dim % 8 / 2, column = dim % SLAB / 8 * 2 + dim % 2;
    u32 first = piece_place(fp8, (stored_dim + dim) / SLAB, tile / 2, column * 4 + token % 8 / 2);
    return first + tile % 2 * 4 + token / 8 * 2 + token % 2;
}

// Times 2^-120, E4M3's values have BF16's own exponent and leading bits.
DEVICE Operands widen_fp8(Piece bytes) {
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80u;
    Operands wide;
    UNROLL for (u32 pair = 0; pair < 8; pair++) {
        u32 spread = __byte_perm(bytes.at[pair / 2], 0, pair % 2 ? 0x3424 : 0x1404);
        u32 small = (spread & 0x80008000u) | (spread >> 4 & 0x07f007f0u);
        wide.at[pair / 4].at[pair % 4] = multiply_pairs(small, TWO_TO_THE_120);
    }
    return wide;
}

// One token's query for one head. A lane has a share of two.
struct Head {
    u32 row, head, position;

    // Prepared queries wait in the output, which then replaces them.
    DEVICE u64 place(const Attention& shape) const { return (u64(row) * shape.queries + head) * shape.head_dim; }
};

// A slab of the warp's queries, as the first operands of its two products.
DEVICE Operands load_queries(const bf16* out, const Attention& shape, const Head (&queries)[2], u32 slab) {
    u32 dim = slab * SLAB + lane_index() % 4 * RUN, left = shape.head_dim - min(shape.head_dim, dim);
    Piece upper = read_pairs<RUN>(out + queries[0].place(shape) + dim, left);
    Piece lower = read_pairs<RUN>(out + queries[1].place(shape) + dim, left);
    return {{{{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}},
             {{upper.at[2], lower.at[2], upper.at[3], lower.at[3]}}}};
}

// Sixteen queries, and the values that they have gathered so far. Scores are powers of two.
template <u32 DIM> struct Softmax {
    Head queries[2];
    // The first and last position among all the warp's queries.
    u32 earliest, latest;
    float factors[2], tops[2], totals[2];
    float sums[DIM / 8][4];

    DEVICE void start(const Attention& shape) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            float length = fmaxf(float(queries[half].position + 1) / shape.sharpen_from, 1.0f);
            factors[half] = (1.0f + shape.sharpen_rate * logf(length)) * (shape.depth ? LOG2_E : LOG2_E * shape.scale);
            tops[half] = NO_SCORE;
            totals[half] = 0.0f;
        }
        UNROLL for (u32 i = 0; i < DIM / 2; i++) sums[i / 4][i % 4] = 0.0f;
    }

    // Takes in the blocks from position `first` on. Each function gives the operands of a slab.
    template <u32 BLOCKS, class Queries, class Keys, class Values>
    DEVICE void attend(const Attention& shape, const bf16* input, const float* table, u32 first, Queries query_slab,
                       Keys key_slab, Values value_slab) {
        float scores[2 * BLOCKS][4] = {};
        score<BLOCKS>(scores, query_slab, key_slab);
        gather<BLOCKS>(shape, input, table, first, scores, value_slab);
    }

    template <u32 BLOCKS, class Queries, class Keys>
    DEVICE void score(float (&scores)[2 * BLOCKS][4], Queries query_slab, Keys key_slab) const {
        UNROLL for (u32 slab = 0; slab < DIM / SLAB; slab++) {
            Operands query = query_slab(slab);
            UNROLL for (u32 block = 0; block < BLOCKS; block++) {
                Operands keys = key_slab(block, slab);
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const Piece& key = keys.at[i % 2];
                    mma(scores[2 * block + i % 2], query.at[i / 2].at, key.at[i / 2 * 2], key.at[i / 2 * 2 + 1]);
                }
            }
        }
    }

    template <u32 BLOCKS, class Values>
    DEVICE void gather(const Attention& shape, const bf16* input, const float* table, u32 first,
                       float (&scores)[2 * BLOCKS][4], Values value_slab) {
        if (shape.depth) add_bias(shape, input, table, first, scores);
        UNROLL for (u32 i = 0; i < 8 * BLOCKS; i++) scores[i / 4][i % 4] *= factors[i % 4 / 2];
        if (first + BLOCKS * BLOCK_TOKENS > earliest || latest - first >= shape.window) hide(shape, first, scores);
        exponentiate(scores);
        UNROLL for (u32 block = 0; block < BLOCKS; block++) {
            u32 weights[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                weights[i] = pack_bf16(scores[2 * block + i / 2][i % 2 * 2], scores[2 * block + i / 2][i % 2 * 2 + 1]);
            }
            UNROLL for (u32 slab = 0; slab < DIM / SLAB; slab++) {
                Operands values = value_slab(block, slab);
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const Piece& value = values.at[i / 2];
                    mma(sums[4 * slab + i], weights, value.at[i % 2 * 2], value.at[i % 2 * 2 + 1]);
                }
            }
        }
    }

    // The lane's run of one query's sums in a slab.
    DEVICE Floats<RUN> run(u32 half, u32 slab, float factor) const {
        Floats<RUN> values;
        UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = sums[4 * slab + i / 2][2 * half + i % 2] * factor;
        return values;
    }

    // One over a query's total.
    DEVICE float share(u32 half, const float* sinks) const {
        return __fdividef(1.0f, warp_sum<4>(totals[half]) + sunk(sinks, queries[half].head, tops[half]));
    }

    DEVICE void rescale(u32 half, float top) {
        float factor = fast_exp2(tops[half] - top);
        tops[half] = top;
        totals[half] *= factor;
        UNROLL for (u32 i = 0; i < DIM / 4; i++) sums[i / 2][2 * half + i % 2] *= factor;
    }

private:
    // The queries of one token share their distance to each key, so their biases are one product with the table.
    template <u32 TILES>
    DEVICE void add_bias(const Attention& shape, const bf16* input, const float* table, u32 first,
                         float (&scores)[TILES][4]) const {
        UNROLL for (u32 i = 0; i < 4 * TILES; i++) scores[i / 4][i % 4] *= shape.scale;
        if (earliest >= first + 8 * TILES + shape.extent) return;
        input += (shape.queries + 2 * shape.kv) * shape.head_dim;
        NO_UNROLL for (u32 at = lane_index() % 4 * 4; at < shape.table_stride; at += 16) {
            Pack<u32, 2> relative[2];
            UNROLL for (u32 half = 0; half < 2; half++) {
                const bf16* own = input + u64(queries[half].row) * shape.input_width + queries[half].head * shape.depth;
                relative[half] = read_pairs<4>(own + at, shape.depth - min(shape.depth, at));
            }
            NO_UNROLL for (u32 position = earliest; position <= latest; position++) {
                u32 chosen[4];
                UNROLL for (u32 i = 0; i < 4; i++) {
                    chosen[i] = queries[i % 2].position == position ? relative[i % 2].at[i / 2] : 0;
                }
                UNROLL for (u32 tile = 0; tile < TILES; tile++) {
                    u32 distance = position - (first + 8 * tile + lane_index() / 4);
                    Pack<float, 4> column = {};
                    if (distance < shape.extent) column = load<4>(table + u64(distance) * shape.table_stride + at);
                    Pack<u32, 2> pairs = rounded(bit_cast<Floats<4>>(column));
                    mma(scores[tile], chosen, pairs.at[0], pairs.at[1]);
                }
            }
        }
    }

    // The distance to a later key wraps, and so is past any window.
    template <u32 TILES> DEVICE void hide(const Attention& shape, u32 first, float (&scores)[TILES][4]) const {
        UNROLL for (u32 i = 0; i < 4 * TILES; i++) {
            u32 key = first + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
            if (queries[i % 4 / 2].position - key >= shape.window) scores[i / 4][i % 4] = -infinity();
        }
    }

    // Each lane keeps the total of its own keys only.
    template <u32 TILES> DEVICE void exponentiate(float (&scores)[TILES][4]) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            float top = tops[half];
            UNROLL for (u32 i = 0; i < 2 * TILES; i++) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
            rescale(half, warp_max<4>(top));
            UNROLL for (u32 i = 0; i < 2 * TILES; i++) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = fast_exp2(score - tops[half]);
                totals[half] += score;
            }
        }
    }
};
