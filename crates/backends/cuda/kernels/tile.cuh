// Attention for a tile of a chunk's queries. Four warps share each stretch of keys and values, which arrives in shared
// memory ahead of its use.
#pragma once
#include "attention.cuh"

// Cache blocks in a stretch, and stages in shared memory, each for a stretch's keys or values. With the queries that
// wait there, they may take 48 KiB.
#ifndef TILE_BLOCKS
#define TILE_BLOCKS (DIM <= 64 ? 4 : DIM <= 128 ? 2 : 1)
#endif
#ifndef TILE_STAGES
#define TILE_STAGES (DIM == 128 ? 3 : 4)
#endif
// The slabs of a query that stay in registers. The others wait in shared memory.
#ifndef TILE_HELD_SLABS
#define TILE_HELD_SLABS (DIM < 128 ? SLABS : DIM == 128 ? 1 : SLABS / 2)
#endif

constexpr u32 TILE_WARPS = 4;

// Of the keys from position `first` on, hides those before a query's window and those past its `last_seen`.
template <u32 TILES, class Softmax, class Scores>
DEVICE void mask_unseen(const Softmax& softmax, const Attention& shape, u32 last_seen, u32 first, Scores& scores) {
    u32 next = softmax.own.position + 1, from = next - min(next, shape.window), end = last_seen + 1;
    if (!ballot(first < from || first + 8 * TILES > end)) return;
    u32 offsets[Softmax::HALVES], counts[Softmax::HALVES];
    UNROLL for (u32 half = 0; half < Softmax::HALVES; half++) {
        offsets[half] = first + lane_index() % 4 * 2 - Softmax::of_half(from, half);
        counts[half] = Softmax::of_half(end - from, half);
    }
    // The offset of a key before the window wraps, and so is past it.
    Softmax::template for_each<TILES>(scores, [&](float& score, u32 half, u32 key) {
        if (offsets[half] + key >= counts[half]) score = -infinity();
    });
}

// The grid is tiles times KV heads, by the parts of a tile. A warp takes 32 queries, or 16 of the largest heads.
template <u32 DIM, class Sight>
DEVICE void attend_queries(const bf16* input, const float* table, const float* sinks, bf16* out, u8* cache, Tile tile,
                           const u32* tables, CachePlanes planes, const Attention& shape, Sight sight) {
    constexpr u32 SETS = DIM <= 128 ? 2 : 1, QUERIES = SETS * WARP_QUERIES, SLABS = DIM / SLAB;
    constexpr u32 BLOCKS = TILE_BLOCKS, STAGES = TILE_STAGES, HELD = TILE_HELD_SLABS;
    SHARED(Piece[STAGES][BLOCKS][SLABS * SLAB_PIECES], stages);
    u32 kv_head = blockIdx.x % shape.kv, group = shape.queries / shape.kv, lane = lane_index();
    u32 last_query = tile.tokens * group - 1, first_query = tile.first_query + blockIdx.y * TILE_WARPS * QUERIES;
    if (first_query > last_query) return;
    u32 warp_first = first_query + warp_index() * QUERIES;
    auto position_of = [&](u32 query) { return tile.position + min(query, last_query) / group; };
    u32 seen_from = position_of(first_query) + 1;
    u32 first_block = (seen_from - min(seen_from, shape.window)) / BLOCK_TOKENS;
    u32 last_block = sight.last_seen(shape, position_of(first_query + TILE_WARPS * QUERIES - 1)) / BLOCK_TOKENS;

    Blocks blocks = head_blocks(cache, tables, planes, shape, tile.chunk, kv_head);
    // A turn is a stretch's keys, or its values. Each warp copies from one of its blocks, whose id it reads a turn
    // early, so that no copy waits for the table. A stretch that passes the last block repeats it, at positions that no
    // query sees.
    constexpr u32 COPIERS = TILE_WARPS / BLOCKS;
    static_assert(COPIERS * BLOCKS == TILE_WARPS && 2 * SLABS % COPIERS == 0, "warps share a stretch evenly");
    u32 turns = 2 * ((last_block - first_block) / BLOCKS + 1), own_block = warp_index() / COPIERS;
    auto id_of = [&](u32 turn) { return blocks.id(min(first_block + turn / 2 * BLOCKS + own_block, last_block)); };
    u32 id = id_of(0);
    auto fetch = [&](u32 turn) {
        const Piece* from = reinterpret_cast<const Piece*>(blocks.with_id(id));
        Piece* to = stages[turn % STAGES][own_block];
        if (turn < turns && shape.fp8) {
            UNROLL for (u32 i = 0; i < SLABS; i += COPIERS) {
                u32 slab = i + warp_index() % COPIERS;
                const Piece* own = from + (turn % 2 * SLABS + slab) * WARP + lane;
                if (slab < SLABS) store_slab(to, slab, widen_fp8(load_piece(own)));
            }
        } else if (turn < turns) {
            u32 own = threadIdx.x % (COPIERS * WARP);
            from += turn % 2 * SLABS * SLAB_PIECES + own;
            UNROLL for (u32 i = 0; i < SLABS * SLAB_PIECES; i += COPIERS * WARP) copy_async(to + own + i, from + i);
        }
        commit_copies();
        id = id_of(turn + 1);
    };
    NO_UNROLL for (u32 turn = 0; turn + 1 < STAGES; turn++) fetch(turn);
    // Waits for a turn's stage, and refills the one before.
    auto take = [&](u32 turn) {
        wait_copies<STAGES - 2>();
        sync_block();
        fetch(turn + STAGES - 1);
        return [stage = stages[turn % STAGES]](u32 block, u32 slab) { return load_slab(stage[block], slab); };
    };

    Softmax<DIM, SETS> softmax;
    u32 query = min(warp_first + lane, last_query), real = ballot(lane < QUERIES && warp_first + lane <= last_query);
    softmax.start(shape, {tile.first_row + query / group, kv_head * group + query % group, position_of(query)});
    Operands held[SETS][HELD];
    Piece* parked = nullptr;
    if constexpr (HELD < SLABS) {
        SHARED(Piece[TILE_WARPS][SETS * (SLABS - HELD) * SLAB_PIECES], room);
        parked = room[warp_index()];
    }
    UNROLL for (u32 set = 0; set < SETS; set++) {
        auto slab_of = [&](u32 slab) { return softmax.load_queries(out, shape, set, slab); };
        UNROLL for (u32 slab = 0; slab < HELD; slab++) held[set][slab] = slab_of(slab);
        NO_UNROLL for (u32 slab = HELD; slab < SLABS; slab++) {
            store_slab(parked, (slab - HELD) * SETS + set, slab_of(slab));
        }
    }

    auto query_slab = [&](u32 set, u32 slab) {
        return slab < HELD ? held[set][slab % HELD] : load_slab(parked, (slab - HELD) * SETS + set);
    };
    NO_UNROLL for (u32 turn = 0; turn < turns; turn += 2) {
        u32 first = (first_block + turn / 2 * BLOCKS) * BLOCK_TOKENS;
        bool is_seen = real & ballot(first <= sight.last_seen(shape, softmax.own.position));
        float scores[SETS * 2 * BLOCKS][4] = {};
        auto keys = take(turn);
        if (is_seen) softmax.template score<BLOCKS>(scores, query_slab, keys);
        auto values = take(turn + 1);
        if (is_seen) softmax.template gather<BLOCKS>(shape, input, table, first, scores, values, sight);
    }

    UNROLL for (u32 half = 0; half < 2 * SETS; half++) {
        float factor = softmax.share(half, sinks);
        bf16* to = out + softmax.query(half).place(shape);
        if (!(real >> (8 * half + lane / 4) & 1)) continue;
        UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
            u32 dim = slab * SLAB + lane % 4 * RUN, left = shape.head_dim - min(shape.head_dim, dim);
            write_run(to + dim, softmax.run(half, slab, factor), left);
        }
    }
}
