// The gated delta rule. A prompt takes the same steps as decoding, a token at a time, with the state in registers.
#include "step.cuh"
#include "values.cuh"

// A warp holds a strip of a head's state. Eight neighbouring lanes share four columns, and each has 16 rows of them.
constexpr u32 STRIP = 16, LANE_ROWS = 16, LANE_COLUMNS = 4, SHARERS = 8;

struct Delta { u32 key_heads, value_heads, key_dim, value_dim, strips_per_head, strips_per_plane; float length_eps; };

DEVICE u32 width_of(Delta shape) { return 2 * (shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim); }

// Chunks are in order, and each has at least one of the step's rows.
DEVICE u32 first_row_of(const Row* rows, u32 chunk, u32 spare_rows) {
    u32 low = chunk, high = chunk + spare_rows;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (rows[middle].chunk < chunk) low = middle + 1;
        else high = middle;
    }
    return low;
}

// What a lane reads of a token.
struct Token {
    Piece query[2], key[2];
    Pack<u32, LANE_COLUMNS / 2> value;
    float b, a;
};

DEVICE Floats<LANE_ROWS> widened_rows(const Piece (&pieces)[2]) {
    Floats<RUN> low = widened(pieces[0]), high = widened(pieces[1]);
    Floats<LANE_ROWS> values;
    UNROLL for (u32 i = 0; i < RUN; i++) {
        values.at[i] = low.at[i];
        values.at[RUN + i] = high.at[i];
    }
    return values;
}

DEVICE float squared_length(const Floats<LANE_ROWS>& values) {
    float squares = 0.0f;
    UNROLL for (float value : values.at) squares += value * value;
    return warp_sum<SHARERS>(squares);
}

// The grid is chunks by strips, of which a warp takes one. `out` gets the heads before their norm.
KERNEL(128) delta_rule(const bf16* x, const float* ba, const float* log_rate, const float* step_bias, bf16* out,
                       u8* cache, const Row* rows, const u32* tables, Planes planes, Delta shape, u32 spare_rows) {
    u32 strip = blockIdx.y * (blockDim.x / WARP) + warp_index(), head = strip / shape.strips_per_head;
    u32 first = first_row_of(rows, blockIdx.x, spare_rows);
    Row row = rows[first];
    if (head >= shape.value_heads || row.chunk == PADDING) return;

    u32 top = lane_index() % SHARERS * LANE_ROWS, inset = lane_index() / SHARERS * LANE_COLUMNS;
    u32 column = strip % shape.strips_per_head * STRIP + inset;
    u32 height = shape.key_dim - min(top, shape.key_dim), breadth = shape.value_dim - min(column, shape.value_dim);
    u8* plane = blocks_of(cache, tables, planes, row.chunk, strip / shape.strips_per_plane).at(0);
    float* kept = reinterpret_cast<float*>(plane) + (strip % shape.strips_per_plane * shape.key_dim + top) * STRIP + inset;
    Pack<float, LANE_COLUMNS> state[LANE_ROWS] = {};
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) {
        if (i < height && row.position > 0) state[i] = load<LANE_COLUMNS>(kept + i * STRIP);
    }

    u32 key_width = shape.key_heads * shape.key_dim, outputs = head * shape.value_dim + column;
    u32 queries = head / (shape.value_heads / shape.key_heads) * shape.key_dim + top;
    auto read = [&](u32 at) {
        const bf16* from = x + u64(at) * width_of(shape);
        Token token;
        UNROLL for (u32 half = 0; half < 2; half++) {
            u32 left = height - min(half * RUN, height);
            token.query[half] = read_pairs<RUN>(from + queries + half * RUN, left);
            token.key[half] = read_pairs<RUN>(from + key_width + queries + half * RUN, left);
        }
        token.value = read_pairs<LANE_COLUMNS>(from + 2 * key_width + outputs, breadth);
        token.b = ba[u64(at) * 2 * shape.value_heads + head];
        token.a = ba[(u64(at) * 2 + 1) * shape.value_heads + head];
        return token;
    };

    float rate = expf(log_rate[head]), bias = step_bias[head];
    Token next = read(first);
    NO_UNROLL for (u32 at = first; at <= first + row.after; at++) {
        Floats<LANE_ROWS> query = widened_rows(next.query), key = widened_rows(next.key);
        Floats<LANE_COLUMNS> change = widened(next.value), seen = {};
        float decay = expf(rate * log_sigmoid(-(next.a + bias))), strength = sigmoid(next.b);
        // The next token is on its way while this one is worked on.
        if (at < first + row.after) next = read(at + 1);
        float key_scale = rsqrtf(squared_length(key) + shape.length_eps);
        float query_scale = rsqrtf((squared_length(query) + shape.length_eps) * float(shape.key_dim));
        UNROLL for (u32 c = 0; c < LANE_COLUMNS; c++) {
            float known = 0.0f;
            UNROLL for (u32 i = 0; i < LANE_ROWS; i++) known += state[i].at[c] * key.at[i];
            change.at[c] = (change.at[c] - warp_sum<SHARERS>(known) * decay * key_scale) * strength * key_scale;
        }
        UNROLL for (u32 c = 0; c < LANE_COLUMNS; c++) {
            UNROLL for (u32 i = 0; i < LANE_ROWS; i++) {
                state[i].at[c] = state[i].at[c] * decay + key.at[i] * change.at[c];
                seen.at[c] += state[i].at[c] * query.at[i];
            }
            seen.at[c] = warp_sum<SHARERS>(seen.at[c]) * query_scale;
        }
        if (top == 0) write_run(out + u64(at) * shape.value_heads * shape.value_dim + outputs, seen, breadth);
    }
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) {
        if (i < height) store(kept + i * STRIP, state[i]);
    }
}

// Normalises and gates the heads in place. The grid is rows by heads, of which a warp takes one.
KERNEL(128) gate_heads(const bf16* x, const u16* weight, bf16* out, Delta shape, float eps, float offset, u32 is_f16) {
    u32 head = blockIdx.y * (blockDim.x / WARP) + warp_index(), dim = shape.value_dim;
    if (head >= shape.value_heads) return;
    const bf16* gates = x + u64(blockIdx.x + 1) * width_of(shape) - (shape.value_heads - head) * dim;
    out += (u64(blockIdx.x) * shape.value_heads + head) * dim;
    float squares = 0.0f;
    for (u32 column = lane_index() * LANE_COLUMNS; column < dim; column += WARP * LANE_COLUMNS) {
        Floats<LANE_COLUMNS> values = read_run<LANE_COLUMNS>(out + column, dim - column);
        UNROLL for (float value : values.at) squares += value * value;
    }
    float scale = rsqrtf(warp_sum(squares) / float(dim) + eps);
    for (u32 column = lane_index() * LANE_COLUMNS; column < dim; column += WARP * LANE_COLUMNS) {
        auto run_of = [&](const bf16* from) { return read_run<LANE_COLUMNS>(from + column, dim - column); };
        Floats<LANE_COLUMNS> values = run_of(out), gate = run_of(gates);
        Floats<LANE_COLUMNS> weights = read_weights<LANE_COLUMNS>(weight + column, dim - column, is_f16);
        UNROLL for (u32 i = 0; i < LANE_COLUMNS; i++) {
            values.at[i] = gated(SILU, gate.at[i], values.at[i] * scale * (weights.at[i] + offset));
        }
        write_run(out + column, values, dim - column);
    }
}

EXPORT(delta_rule) EXPORT(gate_heads)
