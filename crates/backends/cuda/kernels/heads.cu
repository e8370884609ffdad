// What happens to heads before attention: their norms, their rotation, and the write to the cache; and the product
// for each head that latent attention has on either side.
#include "attention.cuh"

// For queries, keys and values. An `eps` of zero is no norm.
struct Norm { float eps, offset; };
struct Preparation {
    Norm query, key, value;
    // Of keys and values: how many the input has, and how many the cache gets.
    u32 given, stored;
    u32 pairs, interleaved;
    // The types of the norms' weights.
    u32 f16_query, f16_key;
};

// The grid is rows by heads, and a warp takes a head, counted through queries, keys and values. Queries go to `out`.
// With `latent`, that is the key, and a head's last values rotate while the key's others are normalised.
KERNEL(256) prepare_heads(const bf16* input, const bf16* latent, const float* angles, const u16* query_weight,
                          const u16* key_weight, bf16* out, u8* cache, const Row* rows, const u32* tables,
                          CachePlanes planes, Attention shape, Preparation how) {
    await_earlier();
    u32 head = blockIdx.y * (blockDim.x / WARP) + warp_index(), pairs = how.pairs;
    bool is_query = head < shape.queries, is_value = head >= shape.queries + shape.kv;
    Row row = rows[blockIdx.x];
    if (head >= shape.queries + how.stored * shape.kv || (row.chunk == PADDING && !is_query)) return;
    u32 source = is_value && how.given == 1 ? head - shape.kv : head;
    input += u64(blockIdx.x) * shape.input_width + source * shape.head_dim;
    u8* block = nullptr;
    if (!is_query) {
        u32 kv_head = (head - shape.queries) % shape.kv;
        block = head_blocks(cache, tables, planes, shape, row.chunk, kv_head).at(row.position / BLOCK_TOKENS);
        if (latent) input = latent + u64(blockIdx.x) * shape.head_dim;
    }

    bool is_f16 = is_query ? how.f16_query : how.f16_key;
    const u16* weight = is_value ? nullptr : is_query ? query_weight : key_weight;
    float eps = is_value ? how.value.eps : is_query ? how.query.eps : how.key.eps;
    float scale = 1.0f, offset = is_query ? how.query.offset : how.key.offset;
    u32 first_rotated = latent ? shape.head_dim - 2 * pairs : 0, normed_dim = latent ? first_rotated : shape.head_dim;
    if (eps > 0.0f) {
        float squares = 0.0f;
        for (u32 dim = lane_index(); dim < normed_dim; dim += WARP) {
            squares += to_float(input[dim]) * to_float(input[dim]);
        }
        scale = rsqrtf(warp_sum(squares) / float(normed_dim) + eps);
    }
    auto normed = [&](u32 dim) {
        if (dim >= normed_dim) return to_float(input[dim]);
        return to_float(input[dim]) * (weight ? scale * (weight_value(weight[dim], is_f16) + offset) : scale);
    };
    auto keep = [&](u32 place, float value) {
        if (shape.fp8) reinterpret_cast<e4m3*>(block)[place] = to_e4m3(value);
        else reinterpret_cast<bf16*>(block)[place] = to_bf16(value);
    };

    u32 token = row.position % BLOCK_TOKENS;
    // A key that is hidden weighs zero, which only helps if its value is finite. So the last row of the chunk that
    // starts a block clears the rest of it.
    u32 cleared_end = (is_value || latent) && row.after == 0 && row.before >= token ? BLOCK_TOKENS : 0;
    auto put = [&](u32 dim, float value) {
        if (is_query) {
            if (dim < shape.head_dim) out[Head{blockIdx.x, head, row.position}.place(shape) + dim] = to_bf16(value);
            return;
        }
        auto place = [&](u32 at) {
            return is_value ? value_place(shape.fp8, shape.stored_dim, at, dim) : key_place(shape.fp8, at, dim);
        };
        keep(place(token), value);
        NO_UNROLL for (u32 later = token + 1; later < cleared_end; later++) keep(place(later), 0.0f);
    };
    u32 rotated = is_value ? 0 : pairs;
    for (u32 pair = lane_index(); pair < rotated; pair += WARP) {
        const float* angle = angles + u64(blockIdx.x) * 2 * pairs + pair;
        u32 low = first_rotated + (how.interleaved ? 2 * pair : pair), high = low + (how.interleaved ? 1 : pairs);
        float x = normed(low), y = normed(high), cosine = angle[0], sine = angle[pairs];
        put(low, x * cosine - y * sine);
        put(high, y * cosine + x * sine);
    }
    for (u32 nth = lane_index(); nth + 2 * rotated < shape.stored_dim; nth += WARP) {
        u32 dim = nth < first_rotated ? nth : nth + 2 * rotated;
        put(dim, dim < shape.head_dim ? normed(dim) : 0.0f);
    }
}

// A head has `width` values, and its matrix `outputs` rows of `depth`, which lie `stride` apart.
struct PerHead { u32 rows, width, depth, stride, outputs, kept, is_f16; };

constexpr u32 HEAD_ROWS = 32, HEAD_WARPS = 4;

// The grid is stretches of rows, by stretches of outputs, by heads. A warp takes a slab of outputs, and its lanes
// have neighbouring terms and outputs as they do in attention.
KERNEL(HEAD_WARPS * WARP) per_head(const bf16* x, const bf16* weights, bf16* out, PerHead shape) {
    await_earlier();
    u32 lane = lane_index(), first_output = (blockIdx.y * HEAD_WARPS + warp_index()) * SLAB;
    if (first_output >= shape.outputs) return;
    auto row_of = [&](u32 eighth) { return blockIdx.x * HEAD_ROWS + 8 * eighth + lane / 4; };
    auto head_of = [&](u32 eighth) { return u64(min(row_of(eighth), shape.rows - 1)) * gridDim.z + blockIdx.z; };
    float sums[HEAD_ROWS / 16][4][4] = {};
    for (u32 start = 0; start < shape.depth; start += SLAB) {
        u32 at = start + lane % 4 * RUN, left = shape.depth - min(shape.depth, at);
        Piece inputs[HEAD_ROWS / 8];
        UNROLL for (u32 i = 0; i < HEAD_ROWS / 8; i++) {
            inputs[i] = read_pairs<RUN>(x + head_of(i) * shape.width + at, left);
        }
        UNROLL for (u32 tile = 0; tile < 4; tile++) {
            u32 output = min(first_output + lane / 8 * RUN + 2 * tile + lane / 4 % 2, shape.outputs - 1);
            Piece row = read_pairs<RUN>(weights + (u64(blockIdx.z) * shape.outputs + output) * shape.stride + at, left);
            Piece rest = {};
            UNROLL for (u32 i = 0; i < 4; i++) {
                if (shape.is_f16) rest.at[i] = split_f16(row.at[i]);
            }
            UNROLL for (u32 i = 0; i < HEAD_ROWS / 8; i++) {
                const Piece &upper = inputs[i / 2 * 2], &lower = inputs[i / 2 * 2 + 1];
                u32 pair = i % 2 * 2;
                u32 tall[4] = {upper.at[pair], lower.at[pair], upper.at[pair + 1], lower.at[pair + 1]};
                if (shape.is_f16) mma(sums[i / 2][tile], tall, rest.at[pair], rest.at[pair + 1]);
                mma(sums[i / 2][tile], tall, row.at[pair], row.at[pair + 1]);
            }
        }
    }
    UNROLL for (u32 eighth = 0; eighth < HEAD_ROWS / 8; eighth++) {
        if (row_of(eighth) >= shape.rows) return;
        Floats<RUN> values;
        UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = sums[eighth / 2][i / 2][eighth % 2 * 2 + i % 2];
        bf16* head = out + head_of(eighth) * (shape.outputs + shape.kept);
        u32 output = first_output + lane % 4 * RUN;
        write_run(head + output, values, shape.outputs - min(shape.outputs, output));
        const bf16* kept = x + (head_of(eighth) + 1) * shape.width - shape.kept;
        NO_UNROLL for (u32 at = lane % 4 * RUN; first_output == 0 && at < shape.kept; at += SLAB) {
            write_pairs(head + shape.outputs + at, read_pairs<RUN>(kept + at, shape.kept - at), shape.kept - at);
        }
    }
}

EXPORT(prepare_heads) EXPORT(per_head)
