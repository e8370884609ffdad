// A step as the kernels read it, and the way from its rows to their blocks. src/inputs.rs writes it.
#pragma once

constexpr u32 BLOCK_TOKENS = 16;
// The chunk of a row that only fills a graph's batch.
constexpr u32 PADDING = ~0u;
// With this bit, the rest of a row's token is a slot, and stands for that slot's latest draw.
constexpr u32 LAST_DRAWN = 1u << 31;

struct Row {
    u32 token, chunk, position;
    // Rows of the same chunk.
    u32 before, after;
};

constexpr u32 NO_MEDIA = ~0u;

// What a model with a tower also has for each row. `positions` are time, row and column.
struct ImageRow { u32 media_row, last_seen, positions[3]; };

// With speculation, a chunk that the delta rule takes a token at a time. Any other has no `tokens` here.
struct ShortChunk { u32 first_row, tokens, position, replayed, tentative; };

// The cache's shape, and the first of its planes that an operator owns.
struct CachePlanes { u32 bytes, blocks, per_block, groups, first; };

// One plane of one chunk's blocks.
struct Blocks {
    u8* plane;
    const u32* tables;
    // It wraps, since a window's table is sent without the blocks that have left it.
    u32 table_start;
    u32 bytes;

    DEVICE u32 id(u32 block) const { return tables[table_start + block]; }
    DEVICE u8* with_id(u32 block_id) const { return plane + u64(block_id) * bytes; }
    DEVICE u8* at(u32 block) const { return with_id(id(block)); }
};

DEVICE Blocks blocks_of(u8* cache, const u32* tables, CachePlanes planes, u32 chunk, u32 nth) {
    u32 group = (planes.first + nth) / planes.per_block, index = (planes.first + nth) % planes.per_block;
    u8* plane = cache + u64(index) * planes.blocks * planes.bytes;
    return {plane, tables, tables[chunk * planes.groups + group], planes.bytes};
}
