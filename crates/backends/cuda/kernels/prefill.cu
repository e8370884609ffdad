// Attention for chunks of several tokens. Four warps share each stretch of keys and values, which arrives in shared
// memory ahead of its use.
#include "attention.cuh"

constexpr u32 TILE_WARPS = 4;

// The grid is tiles times KV heads.
template <u32 DIM>
KERNEL(TILE_WARPS * WARP, 2) attend_tile(const bf16* input, const float* table, const float* sinks, bf16* out,
                                         u8* cache, const Tile* tiles, const u32* tables, Planes planes,
                                         Attention shape) {
    constexpr u32 BLOCKS = DIM <= 64 ? 4 : DIM <= 128 ? 2 : 1, SLABS = DIM / SLAB;
    // The largest heads leave registers for only half of their queries. The rest take the room of a stage.
    constexpr u32 STAGES = DIM <= 128 ? 3 : 2, HELD = DIM <= 128 ? SLABS : SLABS / 2;
    SHARED(Piece[STAGES][BLOCKS][2 * SLABS * SLAB_PIECES], stages);
    Tile tile = tiles[blockIdx.x / shape.kv];
    u32 kv_head = blockIdx.x % shape.kv, group = shape.queries / shape.kv, lane = lane_index();
    u32 last_query = tile.tokens * group - 1, warp_first = tile.first_query + warp_index() * WARP_QUERIES;
    auto position_of = [&](u32 query) { return tile.position + min(query, last_query) / group; };
    u32 seen_from = position_of(tile.first_query) + 1;
    u32 first_block = (seen_from - min(seen_from, shape.window)) / BLOCK_TOKENS;
    u32 last_block = position_of(tile.first_query + TILE_WARPS * WARP_QUERIES - 1) / BLOCK_TOKENS;

    Blocks blocks = head_blocks(cache, tables, planes, shape, tile.chunk, kv_head);
    // A stretch that passes the last block repeats it, at positions that no query sees.
    auto fetch = [&](u32 first, u32 stage) {
        UNROLL for (u32 block = 0; block < BLOCKS && first <= last_block; block++) {
            const Piece* from = reinterpret_cast<const Piece*>(blocks.at(min(first + block, last_block)));
            if (shape.fp8) {
                NO_UNROLL for (u32 slab = warp_index(); slab < 2 * SLABS; slab += TILE_WARPS) {
                    store_slab(stages[stage][block], slab, widen_fp8(load_piece(from + slab * WARP + lane)));
                }
            } else {
                UNROLL for (u32 round = 0; round < SLABS; round++) {
                    u32 piece = round * TILE_WARPS * WARP + threadIdx.x;
                    copy_async(&stages[stage][block][piece], from + piece);
                }
            }
        }
        commit_copies();
    };
    NO_UNROLL for (u32 stage = 0; stage + 1 < STAGES; stage++) fetch(first_block + stage * BLOCKS, stage);

    Softmax<DIM> softmax;
    UNROLL for (u32 half = 0; half < 2; half++) {
        u32 query = min(warp_first + 8 * half + lane / 4, last_query);
        softmax.queries[half] = {tile.first_row + query / group, kv_head * group + query % group, position_of(query)};
    }
    softmax.earliest = position_of(warp_first);
    softmax.latest = position_of(warp_first + WARP_QUERIES - 1);
    softmax.start(shape);
    Operands held[HELD];
    UNROLL for (u32 slab = 0; slab < HELD; slab++) held[slab] = load_queries(out, shape, softmax.queries, slab);
    Piece* parked = nullptr;
    if constexpr (HELD < SLABS) {
        SHARED(Piece[TILE_WARPS][(SLABS - HELD) * SLAB_PIECES], room);
        parked = room[warp_index()];
        NO_UNROLL for (u32 slab = HELD; slab < SLABS; slab++) {
            store_slab(parked, slab - HELD, load_queries(out, shape, softmax.queries, slab));
        }
    }

    for (u32 first = first_block, stage = 0; first <= last_block; first += BLOCKS, stage = (stage + 1) % STAGES) {
        wait_copies<STAGES - 2>();
        sync_block();
        fetch(first + (STAGES - 1) * BLOCKS, (stage + STAGES - 1) % STAGES);
        if (warp_first > last_query || first * BLOCK_TOKENS > softmax.latest) continue;
        softmax.template attend<BLOCKS>(
            shape, input, table, first * BLOCK_TOKENS,
            [&](u32 slab) { return slab < HELD ? held[slab % HELD] : load_slab(parked, slab - HELD); },
            [&](u32 block, u32 slab) { return load_slab(stages[stage][block], slab); },
            [&](u32 block, u32 slab) { return load_slab(stages[stage][block], SLABS + slab); });
    }

    UNROLL for (u32 half = 0; half < 2; half++) {
        float factor = softmax.share(half, sinks);
        if (warp_first + 8 * half + lane / 4 > last_query) continue;
        UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
            u32 dim = slab * SLAB + lane % 4 * RUN, left = shape.head_dim - min(shape.head_dim, dim);
            write_run(out + softmax.queries[half].place(shape) + dim, softmax.run(half, slab, factor), left);
        }
    }
}

EXPORT(attend_tile<32>) EXPORT(attend_tile<64>) EXPORT(attend_tile<96>) EXPORT(attend_tile<128>)
EXPORT(attend_tile<256>)
