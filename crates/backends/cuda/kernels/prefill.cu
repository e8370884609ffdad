// Causal attention for chunks of several tokens.
#include "tile.cuh"

template <u32 DIM>
KERNEL(TILE_WARPS * WARP, 2) attend_tile(const bf16* input, const float* table, const float* sinks, bf16* out,
                                         u8* cache, const Tile* tiles, const u32* tables, CachePlanes planes,
                                         Attention shape) {
    await_earlier();
    attend_queries<DIM>(input, table, sinks, out, cache, tiles[blockIdx.x / shape.kv], tables, planes, shape, Causal{});
}

EXPORT(attend_tile<32>) EXPORT(attend_tile<64>) EXPORT(attend_tile<96>) EXPORT(attend_tile<128>)
EXPORT(attend_tile<256>)
