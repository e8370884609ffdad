// The indexer of sparse attention. A token's scores pass through shared memory a tile at a time, and are thinned to the
// best after each, so nothing grows with the context. A block of the cache has a row of BF16 for each token's key.
#include "norm.cuh"
#include "step.cuh"

constexpr u32 MOST_DIM = 128, SLAB = 32;
// Of a query in shared memory, where its rows then start in other banks.
constexpr u32 QUERY_STRIDE = MOST_DIM + SLAB;

// `first_byte` is its place in its plane, and `tile` is whole blocks.
struct Indexer { u32 heads, head_dim, chosen, pairs, interleaved, first_byte, tile; };

// One value of a head, after its rotation.
DEVICE float rotated(const bf16* head, const float* angles, Indexer shape, u32 dim) {
    if (dim >= 2 * shape.pairs) return to_float(head[dim]);
    bool is_high = shape.interleaved ? dim % 2 : dim >= shape.pairs;
    u32 pair = shape.interleaved ? dim / 2 : dim % shape.pairs, apart = shape.interleaved ? 1 : shape.pairs;
    float other = is_high ? to_float(head[dim - apart]) : -to_float(head[dim + apart]);
    return to_float(head[dim]) * angles[pair] + other * angles[shape.pairs + pair];
}

DEVICE bf16* key_of(Blocks blocks, Indexer shape, u32 position) {
    bf16* keys = reinterpret_cast<bf16*>(blocks.at(position / BLOCK_TOKENS) + shape.first_byte);
    return keys + position % BLOCK_TOKENS * shape.head_dim;
}

// A block takes a row, and a thread one value.
KERNEL(MOST_DIM) store_index_keys(const bf16* keys, const float* angles, u8* cache, const Row* rows, const u32* tables,
                                  CachePlanes planes, Indexer shape) {
    await_earlier();
    Row row = rows[blockIdx.x];
    if (row.chunk == PADDING || threadIdx.x >= shape.head_dim) return;
    keys += u64(blockIdx.x) * shape.head_dim, angles += u64(blockIdx.x) * 2 * shape.pairs;
    bf16* key = key_of(blocks_of(cache, tables, planes, row.chunk, 0), shape, row.position);
    key[threadIdx.x] = to_bf16(rotated(keys, angles, shape, threadIdx.x));
}

// `order` rises with the score.
struct Candidate { u32 order, position; };

// A warp scores the 16 keys from `first` on, of which those up to `last` are real.
DEVICE void score_block(const bf16* queries, const float* weights, Blocks blocks, Indexer shape, u32 first, u32 last,
                        Candidate* out) {
    u32 lane = lane_index();
    Piece keys[2][MOST_DIM / SLAB];
    UNROLL for (u32 tile = 0; tile < 2; tile++) {
        const bf16* key = key_of(blocks, shape, min(first + 8 * tile + lane / 4, last));
        UNROLL for (u32 slab = 0; slab < MOST_DIM / SLAB; slab++) {
            u32 dim = slab * SLAB + lane % 4 * RUN;
            keys[tile][slab] = read_pairs<RUN>(key + dim, shape.head_dim - min(shape.head_dim, dim));
        }
    }
    float scores[4] = {};
    NO_UNROLL for (u32 head = lane / 4; head - lane / 4 < shape.heads; head += 16) {
        float dots[2][4] = {};
        UNROLL for (u32 slab = 0; slab < MOST_DIM / SLAB; slab++) {
            const bf16* query = queries + head * QUERY_STRIDE + slab * SLAB + lane % 4 * RUN;
            Piece upper = load_piece(query), lower = load_piece(query + 8 * QUERY_STRIDE);
            UNROLL for (u32 i = 0; i < 4; i++) {
                u32 tile = i % 2, pair = i / 2 * 2;
                u32 tall[4] = {upper.at[pair], lower.at[pair], upper.at[pair + 1], lower.at[pair + 1]};
                mma(dots[tile], tall, keys[tile][slab].at[pair], keys[tile][slab].at[pair + 1]);
            }
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            float weight = head + 8 * half < shape.heads ? weights[head + 8 * half] : 0.0f;
            UNROLL for (u32 i = 0; i < 4; i++) scores[i] += weight * fmaxf(dots[i / 2][2 * half + i % 2], 0.0f);
        }
    }
    UNROLL for (u32 i = 0; i < 4; i++) {
        UNROLL for (u32 distance = 4; distance < WARP; distance *= 2) scores[i] += shuffle_xor(scores[i], distance);
        u32 token = i / 2 * 8 + lane * 2 + i % 2, bits = bit_cast<u32>(scores[i]);
        if (lane < 4 && first + token <= last) out[token] = {bits >> 31 ? ~bits : bits | 1u << 31, first + token};
    }
}

// Leaves the `chosen` best at the front, still in the order of their positions.
DEVICE void thin(Candidate* candidates, u32 count, u32 chosen) {
    SHARED(float[2][WARP], totals);
    // The order of the worst that is kept, found a bit at a time. `better` are those above it.
    u32 least = 0, better = 0;
    NO_UNROLL for (u32 bit = 32; bit-- > 0;) {
        u32 tried = least | 1u << bit, own = 0;
        for (u32 at = threadIdx.x; at < count; at += blockDim.x) own += candidates[at].order >= tried;
        u32 reached = u32(block_sum(float(own), totals[bit % 2]));
        if (reached >= chosen) least = tried;
        else better = reached;
    }
    u32 kept = 0, equals = 0, earlier = (1u << lane_index()) - 1;
    NO_UNROLL for (u32 first = 0; warp_index() == 0 && first < count; first += WARP) {
        bool is_real = first + lane_index() < count;
        Candidate own = is_real ? candidates[first + lane_index()] : Candidate{};
        bool is_equal = is_real && own.order == least;
        u32 equal = ballot(is_equal);
        bool stays = own.order > least || (is_equal && better + equals + __popc(equal & earlier) < chosen);
        u32 staying = ballot(stays);
        sync_warp();
        if (stays) candidates[kept + __popc(staying & earlier)] = own;
        kept += __popc(staying), equals += __popc(equal);
    }
    sync_block();
}

// A block takes a row. Shared memory has its queries, in whole sets of 16, and then `chosen + tile` candidates.
KERNEL(256) pick_keys(const bf16* given, const float* weights, const float* angles, float* out, u8* cache,
                      const Row* rows, const u32* tables, CachePlanes planes, Indexer shape) {
    await_earlier();
    Row row = rows[blockIdx.x];
    u32 seen = row.chunk == PADDING ? 0 : row.position + 1, values = (shape.heads + 15) / 16 * 16 * QUERY_STRIDE;
    out += u64(blockIdx.x) * shape.chosen;
    if (seen <= shape.chosen) {
        for (u32 at = threadIdx.x; at < shape.chosen; at += blockDim.x) out[at] = at < seen ? float(at) : 0.0f;
        return;
    }
    given += u64(blockIdx.x) * shape.heads * shape.head_dim, weights += u64(blockIdx.x) * shape.heads;
    angles += u64(blockIdx.x) * 2 * shape.pairs;
    bf16* queries = dynamic_shared<bf16>();
    Candidate* candidates = reinterpret_cast<Candidate*>(queries + values);
    for (u32 at = threadIdx.x; at < values; at += blockDim.x) {
        u32 head = at / QUERY_STRIDE, dim = at % QUERY_STRIDE;
        bool is_real = head < shape.heads && dim < shape.head_dim;
        queries[at] = to_bf16(is_real ? rotated(given + head * shape.head_dim, angles, shape, dim) : 0.0f);
    }
    sync_block();
    Blocks blocks = blocks_of(cache, tables, planes, row.chunk, 0);
    u32 count = 0;
    NO_UNROLL for (u32 start = 0; start < seen; start += shape.tile) {
        u32 tokens = min(shape.tile, seen - start);
        NO_UNROLL for (u32 at = warp_index() * BLOCK_TOKENS; at < tokens; at += blockDim.x / WARP * BLOCK_TOKENS) {
            score_block(queries, weights, blocks, shape, start + at, row.position, candidates + count + at);
        }
        count += tokens;
        sync_block();
        if (count > shape.chosen) thin(candidates, count, shape.chosen), count = shape.chosen;
    }
    for (u32 at = threadIdx.x; at < shape.chosen; at += blockDim.x) out[at] = float(candidates[at].position);
}

EXPORT(store_index_keys) EXPORT(pick_keys)
