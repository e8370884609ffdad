// The sampler's passes. A block takes one chunk of one query's row, so that even a single row spreads over the card.
#include "sampler_rows.cuh"

constexpr u32 BINS = 256;

struct Pick { double score; u32 token; float raw_logit; };
struct Norm { float peak, sum; };

// Every thread gets the same result. `lanes` has a word for each warp.
template <class T, class Join> DEVICE T block_join(T value, u64* lanes, Join join) {
    UNROLL for (u32 mask = WARP / 2; mask > 0; mask /= 2) value = join(value, shuffle_xor(value, mask));
    T* warps = reinterpret_cast<T*>(lanes);
    if (lane_index() == 0) warps[warp_index()] = value;
    sync_block();
    value = warps[0];
    UNROLL for (u32 warp = 1; warp < THREADS / WARP; warp++) value = join(value, warps[warp]);
    sync_block();
    return value;
}

template <class T> DEVICE T block_max(T value, u64* lanes) {
    return block_join(value, lanes, [](T a, T b) { return a > b ? a : b; });
}

template <class T> DEVICE T block_sum(T value, u64* lanes) {
    return block_join(value, lanes, [](T a, T b) { return a + b; });
}

DEVICE Pick no_pick() { return {-double(infinity()), NONE, -infinity()}; }

DEVICE Pick better(Pick a, Pick b) { return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a; }

// The best score and its token. The raw logit stays the thread's own.
DEVICE Pick block_best(Pick mine, u64* lanes) {
    double score = block_max(mine.score, lanes);
    return {score, ~block_max(mine.score == score ? ~mine.token : 0u, lanes), mine.raw_logit};
}

template <class Entry> DEVICE u64 best_below(u64 bar, u32 count, Entry entry) {
    u64 best = 0;
    for (u32 at = threadIdx.x; at < count; at += THREADS) {
        u64 candidate = entry(at);
        if (candidate < bar && candidate > best) best = candidate;
    }
    return best;
}

// Writes the `top` greatest of `count` entries, which differ unless they are zero, and zeros where those run out.
template <class Entry> DEVICE void list_best(u64* list, u32 top, u32 count, u64* lanes, Entry entry) {
    u64 mine = best_below(~0ull, count, entry), winner = 1;
    for (u32 place = 0; place < top; place++) {
        if (winner > 0) winner = block_max(mine, lanes);
        if (threadIdx.x == 0) list[place] = winner;
        if (mine == winner && winner > 0) mine = best_below(winner, count, entry);
    }
}

// Most cards are slow in double precision. So scores are first taken in floats, against the chunk's likeliest token,
// and only the few that come close to the best are taken again.
DEVICE Pick draw(const Chunk& chunk, const Query& query, float peak, u64* lanes) {
    // More than the noise's whole range.
    constexpr float HOPELESS = -27.0f;
    auto rough = [&](u32 at) {
        float gap = (chunk.values[at] * 0.5f - peak * 0.5f) * query.scale * 2.0f;
        bool runs = key(chunk.values[at]) >= query.low && gap > HOPELESS;
        return runs ? gap + rough_gumbel(noise_bits(query, chunk.first + at)) : -infinity();
    };
    float mine = -infinity();
    for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) mine = fmaxf(mine, rough(at));
    // A huge score swallows its noise even as a double, and the lowest of the tokens that then tie must win.
    float bar = fmaxf(block_max(mine, lanes) - 0.01f - fabsf(peak) * 0x1p-50f * query.scale, -LARGEST);
    Pick pick = {-double(infinity()), chunk.first, 0.0f};
    for (u32 at = threadIdx.x; mine >= bar && at < chunk.count; at += THREADS) {
        if (rough(at) < bar) continue;
        u32 token = chunk.first + at;
        double score = __dmul_rn(double(chunk.values[at]), double(query.scale)) + gumbel(noise_bits(query, token));
        pick = better(pick, {score, token, 0.0f});
    }
    return block_best(pick, lanes);
}

DEVICE u32 reply_words(const Query& query) { return query.top == NONE ? 2 : 3 + query.top; }

// Leaves in `parts` each chunk's reply: a pick, and if it is asked for, the raw row's norm and best entries.
KERNEL(THREADS) survey_chunks(const Query* queries, const float* logits, Shard shard, const Rules* rules,
                              const u16* seen, const u32* masks, u64* parts) {
    SHARED(float[CHUNK], values);
    SHARED(u64[THREADS / WARP], lanes);
    const Query query = queries[blockIdx.y];
    if (query.kind == IDLE) return;
    const Chunk chunk(values, logits, shard, query.row);
    u64* reply = parts + u64(query.reply) * gridDim.x + blockIdx.x * reply_words(query);
    auto entry = [&](u32 at) { return chunk.entry(at); };

    Pick pick = {0.0, query.token, 0.0f};
    if (query.kind != KNOWN && chunk.count > 0) {
        chunk.stage(query, shard, rules, seen, masks);
        u64 best = block_max(best_below(~0ull, chunk.count, entry), lanes);
        float peak = from_key(u32(best >> 32));
        pick = query.kind == BEST ? Pick{double(peak), ~u32(best), 0.0f} : draw(chunk, query, peak, lanes);
    }
    if (threadIdx.x == 0) {
        u32 at = pick.token - chunk.first;
        pick = at < chunk.count ? Pick{pick.score, pick.token, clean(chunk.raw[at])} : no_pick();
        *reinterpret_cast<Pick*>(reply) = pick;
    }
    if (query.top == NONE) return;

    chunk.stage_raw();
    float peak = -LARGEST, sum = 0.0f;
    for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) peak = fmaxf(peak, values[at]);
    peak = block_max(peak, lanes);
    for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) sum += expf(values[at] - peak);
    sum = block_sum(sum, lanes);
    if (threadIdx.x == 0) reply[2] = bit_cast<u64>(Norm{peak, sum});
    list_best(reply + 3, query.top, chunk.count, lanes, entry);
}

// A block for each query makes the shard's reply of its chunks'.
KERNEL(THREADS) merge_surveys(const Query* queries, const u64* parts, u32 chunks, u64* replies) {
    SHARED(u64[THREADS / WARP], lanes);
    const Query query = queries[blockIdx.x];
    if (query.kind == IDLE) return;
    const u32 words = reply_words(query), top = query.top;
    parts += u64(query.reply) * chunks;
    u64* reply = replies + query.reply;

    Pick mine = no_pick();
    for (u32 at = threadIdx.x; at < chunks; at += THREADS) {
        mine = better(mine, *reinterpret_cast<const Pick*>(parts + at * words));
    }
    u32 token = block_best(mine, lanes).token;
    if (token == NONE ? threadIdx.x == 0 : token == mine.token) *reinterpret_cast<Pick*>(reply) = mine;
    if (top == NONE) return;

    auto norm = [&](u32 at) { return bit_cast<Norm>(parts[at * words + 2]); };
    float peak = -LARGEST, sum = 0.0f;
    for (u32 at = threadIdx.x; at < chunks; at += THREADS) peak = fmaxf(peak, norm(at).peak);
    peak = block_max(peak, lanes);
    for (u32 at = threadIdx.x; at < chunks; at += THREADS) sum += norm(at).sum * expf(norm(at).peak - peak);
    sum = block_sum(sum, lanes);
    if (threadIdx.x == 0) reply[2] = bit_cast<u64>(Norm{peak, sum});
    list_best(reply + 3, top, chunks * top, lanes, [&](u32 at) { return parts[at / top * words + 3 + at % top]; });
}

// Adds each chunk's count or histogram to `replies`, which start as zeros. Sums of integers have no order.
KERNEL(THREADS) tally_chunks(const Query* queries, const float* logits, Shard shard, const Rules* rules,
                             const u16* seen, const u32* masks, u64* replies) {
    SHARED(float[CHUNK], values);
    // Shared memory adds 32 bits at a time in one instruction, and 64 only in a loop.
    SHARED(u32[BINS], lows);
    SHARED(u32[BINS], highs);
    const Query query = queries[blockIdx.y];
    if (query.kind == IDLE) return;
    const Chunk chunk(values, logits, shard, query.row);
    u64* reply = replies + query.reply;

    if (query.kind == ABOVE) {
        u32 above = 0;
        for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) above += clean(chunk.raw[at]) > query.logit;
        above = warp_sum(above);
        if (lane_index() == 0 && above > 0) atomic_add(reply, u64(above));
        return;
    }
    for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) lows[bin] = highs[bin] = 0;
    chunk.stage(query, shard, rules, seen, masks);
    sync_block();
    for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) {
        u32 place = key(values[at]), bin = place >> query.shift & (BINS - 1);
        if (place < query.low || place > query.high) continue;
        u64 amount = query.kind == COUNT ? 1 : mass(values[at], query.logit, query.scale);
        if (amount == 0) continue;
        u32 carry = u32((amount + atomic_add(&lows[bin], u32(amount))) >> 32);
        if (carry > 0) atomic_add(&highs[bin], carry);
    }
    sync_block();
    for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) {
        u64 total = u64(highs[bin]) << 32 | lows[bin];
        if (total > 0) atomic_add(reply + bin, total);
    }
}

// A warp for each query adds its token to its slot's output.
KERNEL(WARP) record_draws(const Query* queries, Shard shard, Rules* all, u16* seen) {
    static_assert(RECENT == WARP, "a lane moves each of the recent tokens");
    const u32 slot = queries[blockIdx.x].slot, token = queries[blockIdx.x].token, lane = threadIdx.x;
    Rules& rules = all[slot];
    u32 newer = lane == 0 ? token : rules.recent[lane - 1];
    sync_warp();
    rules.recent[lane] = newer;
    if (lane > 0 || token - shard.first >= shard.tokens || !has_penalties(rules)) return;
    u16& history = seen[u64(slot) * shard.width + (token - shard.first)];
    if (history < 0xfffe) history += 2;
}

EXPORT(survey_chunks) EXPORT(merge_surveys) EXPORT(tally_chunks) EXPORT(record_draws)
