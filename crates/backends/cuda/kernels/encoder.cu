// An encoder's attention, which looks both ways and may add a bias for each bucket of distances.
#include "tile.cuh"

constexpr u32 SIDE_BUCKETS = 16;

// Those of `Attention::BUCKET_STARTS`. From 8 on, a bucket starts wherever the distance's square doubles.
DEVICE u32 bucket_of(u32 query, u32 key) {
    u32 distance = min(max(query, key) - min(query, key), 91u);
    return (distance < 8 ? distance : 33 - __clz(int(distance * distance))) + (key > query ? SIDE_BUCKETS : 0);
}

// In the place of `Causal`. The buckets' table has a line of `stride` heads for each.
struct BothWays {
    const float* buckets;
    u32 stride, last_position;

    DEVICE u32 last_seen(const Attention& shape, u32 position) const {
        return min(position + shape.window - 1, last_position);
    }

    template <u32 TILES, class Softmax, class Scores>
    DEVICE void mask(const Softmax& softmax, const Attention& shape, u32 first, Scores& scores) const {
        u32 position = softmax.own.position, own_first = first + lane_index() % 4 * 2;
        if (buckets) {
            UNROLL for (u32 half = 0; half < Softmax::HALVES; half++) {
                Head query = softmax.query(half);
                Softmax::template for_each<TILES>(scores, [&](float& score, u32 its_half, u32 key) {
                    if (its_half != half) return;
                    score += LOG2_E * buckets[bucket_of(query.position, own_first + key) * stride + query.head];
                });
            }
        }
        mask_unseen<TILES>(softmax, shape, last_seen(shape, position), first, scores);
    }
};

// Each chunk is a whole input.
template <u32 DIM>
KERNEL(TILE_WARPS * WARP, 2) attend_both_ways(const float* buckets, const float* sinks, bf16* out, u8* cache,
                                              const Tile* tiles, const u32* tables, CachePlanes planes, Attention shape,
                                              u32 stride) {
    await_earlier();
    Tile tile = tiles[blockIdx.x / shape.kv];
    // Both are zero already. Saying so leaves the relative bias out of the code, and frees a register.
    shape.depth = tile.position = 0;
    BothWays sight = {buckets, stride, tile.tokens - 1};
    attend_queries<DIM>(nullptr, nullptr, sinks, out, cache, tile, tables, planes, shape, sight);
}

EXPORT(attend_both_ways<32>) EXPORT(attend_both_ways<64>) EXPORT(attend_both_ways<96>) EXPORT(attend_both_ways<128>)
EXPORT(attend_both_ways<256>)
