// Causal attention in which the tokens of an image also see the rest of it.
#include "tile.cuh"

// In the place of `Causal`.
struct WithSpans {
    // Those of the chunk, whose first position this is.
    const ImageRow* rows;
    u32 first_position;

    DEVICE u32 last_seen(const Attention&, u32 position) const { return rows[position - first_position].last_seen; }

    template <u32 TILES, class Softmax, class Scores>
    DEVICE void mask(const Softmax& softmax, const Attention& shape, u32 first, Scores& scores) const {
        mask_unseen<TILES>(softmax, shape, last_seen(shape, softmax.own.position), first, scores);
    }
};

template <u32 DIM>
KERNEL(TILE_WARPS * WARP, 2) attend_with_spans(const ImageRow* rows, const float* sinks, bf16* out, u8* cache,
                                               const Tile* tiles, const u32* tables, CachePlanes planes,
                                               Attention shape) {
    await_earlier();
    Tile tile = tiles[blockIdx.x / shape.kv];
    // It is zero already. Saying so leaves the relative bias out of the code.
    shape.depth = 0;
    WithSpans sight = {rows + tile.first_row, tile.position};
    attend_queries<DIM>(nullptr, nullptr, sinks, out, cache, tile, tables, planes, shape, sight);
}

EXPORT(attend_with_spans<32>) EXPORT(attend_with_spans<64>) EXPORT(attend_with_spans<96>)
EXPORT(attend_with_spans<128>) EXPORT(attend_with_spans<256>)
