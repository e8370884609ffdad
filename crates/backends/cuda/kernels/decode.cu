// Attention for rows that decode. Their contexts are cut into segments of about one length, so that any batch fills
// the card. A row uses each key once, so it goes from the cache straight to registers.
#include "attention.cuh"

constexpr u32 SEGMENT_WARPS = 4;
constexpr u32 LARGEST_DIM = 1024;

// The segments of one row, or none.
struct Merge { u32 row, first, count; };

// The grid has a block for each segment, for each 16 queries of a group, and for each KV head.
template <u32 DIM, bool FP8>
KERNEL(SEGMENT_WARPS * WARP, 2) attend_segment(const bf16* input, const float* table, const bf16* out, float* sums,
                                               Weight* weights, u8* cache, const Segment* segments, const u32* tables,
                                               CachePlanes planes, Attention shape) {
    await_earlier();
    constexpr u32 SLABS = DIM / SLAB;
    SHARED(Piece[SLABS * SLAB_PIECES], queries);
    SHARED(float[SEGMENT_WARPS][WARP_QUERIES], tops);
    SHARED(float[2][WARP], passed_totals);
    SHARED(float[DIM / 8][WARP][4], passed_sums);
    u32 group = shape.queries / shape.kv, parts = (group + WARP_QUERIES - 1) / WARP_QUERIES;
    u32 index = blockIdx.x / (shape.kv * parts), kv_head = blockIdx.x % shape.kv;
    Segment segment = segments[index];
    if (segment.first_block == segment.end_block) return;
    u32 lane = lane_index(), warp = warp_index(), first_query = blockIdx.x / shape.kv % parts * WARP_QUERIES;
    Blocks blocks = head_blocks(cache, tables, planes, shape, segment.chunk, kv_head);
    u32 block_id = blocks.id(min(segment.first_block + warp, segment.end_block - 1));

    Softmax<DIM> softmax;
    softmax.start(shape, {segment.row, kv_head * group + min(first_query + lane, group - 1), segment.position});
    for (u32 slab = warp; slab < SLABS; slab += SEGMENT_WARPS) {
        store_slab(queries, slab, softmax.load_queries(out, shape, 0, slab));
    }
    sync_block();

    NO_UNROLL for (u32 block = segment.first_block + warp; block < segment.end_block; block += SEGMENT_WARPS) {
        constexpr u32 PIECES = 2 * SLABS * (FP8 ? 1 : 2);
        // All of the block is asked for before any is used, as far as there are registers for it.
        constexpr u32 EARLY = DIM <= 128 ? PIECES : 8;
        const Piece* from = reinterpret_cast<const Piece*>(blocks.with_id(block_id)) + lane;
        Piece early[EARLY];
        UNROLL for (u32 i = 0; i < EARLY; i++) early[i] = stream_piece(from + i * WARP);
        block_id = blocks.id(min(block + SEGMENT_WARPS, segment.end_block - 1));
        auto piece = [&](u32 i) { return i < EARLY ? early[i % EARLY] : stream_piece(from + i * WARP); };
        auto operands = [&](u32 slab) {
            return FP8 ? widen_fp8(piece(slab)) : Operands{{piece(2 * slab), piece(2 * slab + 1)}};
        };
        float scores[2][4] = {};
        softmax.template score<1>(scores, [&](u32, u32 slab) { return load_slab(queries, slab); },
                                  [&](u32, u32 slab) { return operands(slab); });
        softmax.template gather<1>(shape, input, table, block * BLOCK_TOKENS, scores,
                                   [&](u32, u32 slab) { return operands(SLABS + slab); });
    }

    // The warps agree on their highest top, and then pass their sums down to the first.
    UNROLL for (u32 half = 0; half < 2; half++) {
        if (lane % 4 == 0) tops[warp][8 * half + lane / 4] = softmax.tops[half];
    }
    sync_block();
    UNROLL for (u32 half = 0; half < 2; half++) {
        float top = NO_SCORE;
        UNROLL for (u32 other = 0; other < SEGMENT_WARPS; other++) top = fmaxf(top, tops[other][8 * half + lane / 4]);
        softmax.rescale(half, top);
    }
    NO_UNROLL for (u32 giver = min(SEGMENT_WARPS, segment.end_block - segment.first_block) - 1; giver > 0; giver--) {
        if (warp == giver) {
            UNROLL for (u32 half = 0; half < 2; half++) passed_totals[half][lane] = softmax.totals[half];
            UNROLL for (u32 tile = 0; tile < DIM / 8; tile++) {
                const float* own = softmax.sums[tile];
                store(passed_sums[tile][lane], Pack<float, 4>{{own[0], own[1], own[2], own[3]}});
            }
        }
        sync_block();
        if (warp + 1 == giver) {
            UNROLL for (u32 half = 0; half < 2; half++) softmax.totals[half] += passed_totals[half][lane];
            UNROLL for (u32 tile = 0; tile < DIM / 8; tile++) {
                Pack<float, 4> passed = load<4>(passed_sums[tile][lane]);
                UNROLL for (u32 i = 0; i < 4; i++) softmax.sums[tile][i] += passed.at[i];
            }
        }
    }
    if (warp > 0) return;
    UNROLL for (u32 half = 0; half < 2; half++) {
        float total = warp_sum<4>(softmax.totals[half]);
        u32 query = first_query + 8 * half + lane / 4;
        if (query >= group) continue;
        u64 slot = u64(index) * shape.queries + kv_head * group + query;
        if (lane % 4 == 0) weights[slot] = {softmax.tops[half], total};
        UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
            write_run(sums + slot * DIM + slab * SLAB + lane % 4 * RUN, softmax.run(half, slab, 1.0f), RUN);
        }
    }
}

// The grid is rows by query heads. The warps divide the segments among them. Left to choose how many blocks fit, NVRTC
// 12.8 spills a register.
KERNEL(SEGMENT_WARPS * WARP, 8) merge_segments(const float* sums, const Weight* weights, const float* sinks, bf16* out,
                                               const Merge* merges, Attention shape) {
    await_earlier();
    SHARED(float[SEGMENT_WARPS][LARGEST_DIM], parts);
    Merge merge = merges[blockIdx.x];
    if (merge.count == 0) return;
    auto slot = [&](u32 segment) { return u64(merge.first + segment) * shape.queries + blockIdx.y; };
    float top = NO_SCORE, total = 0.0f;
    for (u32 segment = lane_index(); segment < merge.count; segment += WARP) {
        top = fmaxf(top, weights[slot(segment)].top);
    }
    top = warp_max(top);
    for (u32 segment = lane_index(); segment < merge.count; segment += WARP) {
        Weight weight = weights[slot(segment)];
        total += weight.total * fast_exp2(weight.top - top);
    }
    total = warp_sum(total) + sunk(sinks, blockIdx.y, top);
    for (u32 dim = lane_index() * 4; dim < shape.stored_dim; dim += WARP * 4) {
        Pack<float, 4> part = {};
        for (u32 segment = warp_index(); segment < merge.count; segment += SEGMENT_WARPS) {
            float factor = fast_exp2(weights[slot(segment)].top - top);
            Pack<float, 4> values = load<4>(sums + slot(segment) * shape.stored_dim + dim);
            UNROLL for (u32 i = 0; i < 4; i++) part.at[i] += values.at[i] * factor;
        }
        store(&parts[warp_index()][dim], part);
    }
    sync_block();
    for (u32 dim = threadIdx.x; dim < shape.head_dim; dim += SEGMENT_WARPS * WARP) {
        float sum = 0.0f;
        UNROLL for (u32 warp = 0; warp < SEGMENT_WARPS; warp++) sum += parts[warp][dim];
        out[Head{merge.row, blockIdx.y, 0}.place(shape) + dim] = to_bf16(__fdividef(sum, total));
    }
}

EXPORT(attend_segment<32, false>) EXPORT(attend_segment<32, true>)
EXPORT(attend_segment<64, false>) EXPORT(attend_segment<64, true>)
EXPORT(attend_segment<96, false>) EXPORT(attend_segment<96, true>)
EXPORT(attend_segment<128, false>) EXPORT(attend_segment<128, true>)
EXPORT(attend_segment<256, false>) EXPORT(attend_segment<256, true>)
EXPORT(merge_segments)
