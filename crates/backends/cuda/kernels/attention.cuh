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
// A softmax is the same whatever is taken off its scores. So `top` follows the highest score only once that is this far
// above it, and most blocks need not rescale the sums.
#ifndef TOP_SLACK
#define TOP_SLACK 8.0f
#endif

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
    u32 sharpens_in_steps;
};

// Some of a chunk's queries for one KV head, counted through its tokens and then the heads of the group.
struct Tile { u32 chunk, first_row, tokens, position, first_query; };
// Some blocks of one row's context, or none.
struct Segment { u32 row, chunk, position, first_block, end_block; };
// Of one query in one segment.
struct alignas(8) Weight { float top, total; };

DEVICE Blocks head_blocks(u8* cache, const u32* tables, CachePlanes planes, const Attention& shape, u32 chunk,
                          u32 head) {
    Blocks blocks = blocks_of(cache, tables, planes, chunk, head / shape.per_plane);
    blocks.plane += head % shape.per_plane * shape.block_bytes;
    return blocks;
}

// What a head's sink adds to a total whose scores have had `top` taken off.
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

// One token's query for one head.
struct Head {
    u32 row, head, position;

    // Prepared queries wait in the output, which then replaces them.
    DEVICE u64 place(const Attention& shape) const { return (u64(row) * shape.queries + head) * shape.head_dim; }
};

// Which keys a query sees: its own, and the earlier ones in its window.
struct Causal {
    DEVICE u32 last_seen(const Attention&, u32 position) const { return position; }

    // For the scores of the keys from position `first` on.
    template <u32 TILES, class Softmax, class Scores>
    DEVICE void mask(const Softmax& softmax, const Attention& shape, u32 first, Scores& scores) const {
        u32 position = softmax.own.position;
        if (ballot(first + 8 * TILES > position || position - first >= shape.window)) {
            u32 distances[Softmax::HALVES];
            UNROLL for (u32 half = 0; half < Softmax::HALVES; half++) {
                distances[half] = Softmax::of_half(position, half) - (first + lane_index() % 4 * 2);
            }
            // The distance to a later key wraps, and so is past any window.
            Softmax::template for_each<TILES>(scores, [&](float& score, u32 half, u32 key) {
                if (distances[half] - key >= shape.window) score = -infinity();
            });
        }
    }
};

// A warp's queries in sets of 16, and the values that they have gathered so far. Scores are powers of two. The sets
// share each load of keys and values. Scores and sums are tiles of `mma`, set after set.
template <u32 DIM, u32 SETS = 1> struct Softmax {
    // A lane has a share of one query in each half of a set.
    static constexpr u32 HALVES = 2 * SETS;
    // Each lane describes the query of its own index, and shuffles fetch the others, since registers are scarce.
    Head own;
    float factor, tops[HALVES], totals[HALVES];
    float sums[SETS * DIM / 8][4];

    template <class T> static DEVICE T of_half(T value, u32 half) {
        return shuffle(value, 8 * half + lane_index() / 4);
    }

    DEVICE Head query(u32 half) const { return of_half(own, half); }
    // The first and last position among all the warp's queries.
    DEVICE u32 earliest() const { return shuffle(own.position, 0); }
    DEVICE u32 latest() const { return shuffle(own.position, SETS * WARP_QUERIES - 1); }

    // `head` is the query of the lane's index. Positions must not fall from one query to the next.
    DEVICE void start(const Attention& shape, Head head) {
        own = head;
        float length = fmaxf(float(own.position + 1) / shape.sharpen_from, 1.0f);
        if (shape.sharpens_in_steps) length = ceilf(length);
        factor = (1.0f + shape.sharpen_rate * logf(length)) * (shape.depth ? LOG2_E : LOG2_E * shape.scale);
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            tops[half] = NO_SCORE;
            totals[half] = 0.0f;
        }
        UNROLL for (u32 i = 0; i < SETS * DIM / 2; i++) sums[i / 4][i % 4] = 0.0f;
    }

    // A slab of one set, as the first operands of its two products.
    DEVICE Operands load_queries(const bf16* out, const Attention& shape, u32 set, u32 slab) const {
        u32 dim = slab * SLAB + lane_index() % 4 * RUN, left = shape.head_dim - min(shape.head_dim, dim);
        Piece upper = read_pairs<RUN>(out + query(2 * set).place(shape) + dim, left);
        Piece lower = read_pairs<RUN>(out + query(2 * set + 1).place(shape) + dim, left);
        return {{{{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}},
                 {{upper.at[2], lower.at[2], upper.at[3], lower.at[3]}}}};
    }

    // Each function gives the operands of a slab, of a set or of a block.
    template <u32 BLOCKS, class Queries, class Keys>
    DEVICE void score(float (&scores)[SETS * 2 * BLOCKS][4], Queries query_slab, Keys key_slab) const {
        UNROLL for (u32 slab = 0; slab < DIM / SLAB; slab++) {
            Operands sets[SETS];
            UNROLL for (u32 set = 0; set < SETS; set++) sets[set] = query_slab(set, slab);
            UNROLL for (u32 block = 0; block < BLOCKS; block++) {
                Operands keys = key_slab(block, slab);
                UNROLL for (u32 i = 0; i < 4 * SETS; i++) {
                    u32 tile = i % 2, set = i / 2 % SETS, step = i / (2 * SETS);
                    const u32* key = keys.at[tile].at + 2 * step;
                    mma(scores[2 * (set * BLOCKS + block) + tile], sets[set].at[step].at, key[0], key[1]);
                }
            }
        }
    }

    // Takes in the blocks from position `first` on.
    template <u32 BLOCKS, class Values, class Sight = Causal>
    DEVICE void gather(const Attention& shape, const bf16* input, const float* table, u32 first,
                       float (&scores)[SETS * 2 * BLOCKS][4], Values value_slab, Sight sight = {}) {
        constexpr u32 TILES = 2 * BLOCKS;
        if (shape.depth) add_bias<TILES>(shape, input, table, first, scores);
        float factors[HALVES];
        UNROLL for (u32 half = 0; half < HALVES; half++) factors[half] = of_half(factor, half);
        for_each<TILES>(scores, [&](float& score, u32 half, u32) { score *= factors[half]; });
        sight.template mask<TILES>(*this, shape, first, scores);
        exponentiate<TILES>(scores);
        UNROLL for (u32 block = 0; block < BLOCKS; block++) {
            u32 weights[SETS][4];
            UNROLL for (u32 i = 0; i < 4 * SETS; i++) {
                const float* pair = scores[i / 4 * TILES + 2 * block + i % 4 / 2] + i % 2 * 2;
                weights[i / 4][i % 4] = pack_bf16(pair[0], pair[1]);
            }
            UNROLL for (u32 slab = 0; slab < DIM / SLAB; slab++) {
                Operands values = value_slab(block, slab);
                UNROLL for (u32 i = 0; i < 4 * SETS; i++) {
                    u32 set = i % SETS, tile = i / SETS;
                    const u32* value = values.at[tile / 2].at + tile % 2 * 2;
                    mma(sums[set * DIM / 8 + 4 * slab + tile], weights[set], value[0], value[1]);
                }
            }
        }
    }

    // The lane's run of one query's sums in a slab.
    DEVICE Floats<RUN> run(u32 half, u32 slab, float scale) const {
        Floats<RUN> values;
        UNROLL for (u32 i = 0; i < RUN; i++) {
            values.at[i] = sums[half / 2 * DIM / 8 + 4 * slab + i / 2][half % 2 * 2 + i % 2] * scale;
        }
        return values;
    }

    // One over a query's total.
    DEVICE float share(u32 half, const float* sinks) const {
        return __fdividef(1.0f, warp_sum<4>(totals[half]) + sunk(sinks, of_half(own.head, half), tops[half]));
    }

    DEVICE void rescale(u32 half, float top) {
        float scale = fast_exp2(tops[half] - top);
        tops[half] = top;
        totals[half] *= scale;
        UNROLL for (u32 i = 0; i < DIM / 4; i++) sums[half / 2 * DIM / 8 + i / 2][half % 2 * 2 + i % 2] *= scale;
    }

    // Visits each score with its query's half, and its key's distance from the lane's first.
    template <u32 TILES, class Visit> static DEVICE void for_each(float (&scores)[SETS * TILES][4], Visit visit) {
        UNROLL for (u32 i = 0; i < 4 * SETS * TILES; i++) {
            visit(scores[i / 4][i % 4], i / (4 * TILES) * 2 + i % 4 / 2, i / 4 % TILES * 8 + i % 2);
        }
    }

private:
    // The queries of one token share their distance to each key, so their biases are one product with the table.
    template <u32 TILES>
    DEVICE void add_bias(const Attention& shape, const bf16* input, const float* table, u32 first,
                         float (&scores)[SETS * TILES][4]) const {
        for_each<TILES>(scores, [&](float& score, u32, u32) { score *= shape.scale; });
        if (earliest() >= first + 8 * TILES + shape.extent) return;
        input += (shape.queries + 2 * shape.kv) * shape.head_dim;
        UNROLL for (u32 set = 0; set < SETS; set++) {
            Head queries[2] = {query(2 * set), query(2 * set + 1)};
            u32 from = shuffle(queries[0].position, 0), to = shuffle(queries[1].position, WARP - 1);
            NO_UNROLL for (u32 at = lane_index() % 4 * 4; at < shape.table_stride; at += 16) {
                Pack<u32, 2> relative[2];
                UNROLL for (u32 half = 0; half < 2; half++) {
                    u64 place = u64(queries[half].row) * shape.input_width + queries[half].head * shape.depth;
                    relative[half] = read_pairs<4>(input + place + at, shape.depth - min(shape.depth, at));
                }
                NO_UNROLL for (u32 position = from; position <= to; position++) {
                    u32 chosen[4];
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        chosen[i] = queries[i % 2].position == position ? relative[i % 2].at[i / 2] : 0;
                    }
                    UNROLL for (u32 tile = 0; tile < TILES; tile++) {
                        u32 distance = position - (first + 8 * tile + lane_index() / 4);
                        Pack<float, 4> column = {};
                        if (distance < shape.extent) column = load<4>(table + u64(distance) * shape.table_stride + at);
                        Pack<u32, 2> pairs = rounded(bit_cast<Floats<4>>(column));
                        mma(scores[set * TILES + tile], chosen, pairs.at[0], pairs.at[1]);
                    }
                }
            }
        }
    }

    // Each lane keeps the total of its own keys only.
    template <u32 TILES> DEVICE void exponentiate(float (&scores)[SETS * TILES][4]) {
        float highest[HALVES];
        UNROLL for (u32 half = 0; half < HALVES; half++) highest[half] = tops[half];
        for_each<TILES>(scores, [&](float score, u32 half, u32) { highest[half] = fmaxf(highest[half], score); });
        bool is_far = false;
        UNROLL for (u32 half = 0; half < HALVES; half++) is_far |= highest[half] - tops[half] > TOP_SLACK;
        if (ballot(is_far)) {
            UNROLL for (u32 half = 0; half < HALVES; half++) rescale(half, warp_max<4>(highest[half]));
        }
        for_each<TILES>(scores, [&](float& score, u32 half, u32) {
            score = fast_exp2(score - tops[half]);
            totals[half] += score;
        });
    }
};
