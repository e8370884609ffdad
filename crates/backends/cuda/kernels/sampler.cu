// The sampler's passes. Each row of logits has a query, which is also the state of its search. A block that reads
// logits takes one chunk of one row, so that even a single row spreads over the card.
#include "sampler_rows.cuh"

constexpr u32 BINS = 256;
// For each multiprocessor. Left to choose, the compiler spills a register to fit in a few more.
constexpr u32 BLOCKS = 8;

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
        bool runs = key(chunk.values[at]) >= query.floor && gap > HOPELESS;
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
KERNEL(THREADS, BLOCKS) survey_chunks(const Query* queries, const float* logits, Shard shard, const Rules* rules,
                                      const u16* seen, const u32* masks, u64* parts) {
    await_earlier();
    SHARED(float[CHUNK], values);
    SHARED(u64[THREADS / WARP], lanes);
    const Query query = queries[blockIdx.y];
    if (query.kind == IDLE) return;
    const Chunk chunk(values, logits, shard);
    u64* reply = parts + u64(query.reply) * gridDim.x + blockIdx.x * reply_words(query);
    auto entry = [&](u32 at) { return chunk.entry(at); };

    Pick pick = {0.0, query.token, 0.0f};
    if (query.kind != KNOWN && chunk.count > 0) {
        chunk.stage(query, queries, shard, rules, seen, masks);
        u64 best = block_max(best_below(~0ull, chunk.count, entry), lanes);
        float peak = from_key(u32(best >> 32));
        pick = query.kind == DRAW ? draw(chunk, query, peak, lanes) : Pick{double(peak), ~u32(best), 0.0f};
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

// A block for each query makes one reply of `count`. Those of the ranks lie `apart` words from each other. Those of
// the chunks lie side by side, and then `apart` is zero.
KERNEL(THREADS, BLOCKS) merge_surveys(const Query* queries, const u64* parts, u32 count, u32 apart, u64* replies) {
    await_earlier();
    SHARED(u64[THREADS / WARP], lanes);
    const Query query = queries[blockIdx.x];
    if (query.kind == IDLE) return;
    const u32 words = apart > 0 ? apart : reply_words(query), top = query.top;
    parts += u64(query.reply) * (apart > 0 ? 1 : count);
    u64* reply = replies + query.reply;

    Pick mine = no_pick();
    for (u32 at = threadIdx.x; at < count; at += THREADS) {
        mine = better(mine, *reinterpret_cast<const Pick*>(parts + at * words));
    }
    u32 token = block_best(mine, lanes).token;
    if (token == NONE ? threadIdx.x == 0 : token == mine.token) *reinterpret_cast<Pick*>(reply) = mine;
    if (top == NONE) return;

    auto norm = [&](u32 at) { return bit_cast<Norm>(parts[at * words + 2]); };
    float peak = -LARGEST, sum = 0.0f;
    for (u32 at = threadIdx.x; at < count; at += THREADS) peak = fmaxf(peak, norm(at).peak);
    peak = block_max(peak, lanes);
    for (u32 at = threadIdx.x; at < count; at += THREADS) sum += norm(at).sum * expf(norm(at).peak - peak);
    sum = block_sum(sum, lanes);
    if (threadIdx.x == 0) reply[2] = bit_cast<u64>(Norm{peak, sum});
    list_best(reply + 3, top, count * top, lanes, [&](u32 at) { return parts[at / top * words + 3 + at % top]; });
}

// Adds each chunk's count or histogram to `histograms`, which start as zeros. Sums of integers have no order.
KERNEL(THREADS) tally_chunks(const Query* queries, const float* logits, Shard shard, const Rules* rules,
                             const u16* seen, const u32* masks, u64* histograms) {
    await_earlier();
    SHARED(float[CHUNK], values);
    // Shared memory adds 32 bits at a time in one instruction, and 64 only in a loop.
    SHARED(u32[BINS], lows);
    SHARED(u32[BINS], highs);
    const Query query = queries[blockIdx.y];
    if (!query.is_tally()) return;
    const Chunk chunk(values, logits, shard);
    u64* bins = histograms + blockIdx.y * BINS;

    if (query.kind == ABOVE) {
        u32 above = 0;
        for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) above += clean(chunk.raw[at]) > query.logit;
        above = warp_sum(above);
        if (lane_index() == 0 && above > 0) atomic_add(bins, u64(above));
        return;
    }
    for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) lows[bin] = highs[bin] = 0;
    chunk.stage(query, queries, shard, rules, seen, masks);
    sync_block();
    for (u32 at = threadIdx.x; at < chunk.count; at += THREADS) {
        u32 place = key(values[at]), bin = place >> query.shift & (BINS - 1);
        if (place < query.floor || place > (query.floor | query.unknown_bits())) continue;
        u64 amount = query.kind == COUNT ? 1 : mass(values[at], query.logit, query.scale);
        if (amount == 0) continue;
        u32 carry = u32((amount + atomic_add(&lows[bin], u32(amount))) >> 32);
        if (carry > 0) atomic_add(&highs[bin], carry);
    }
    sync_block();
    for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) {
        u64 total = u64(highs[bin]) << 32 | lows[bin];
        if (total > 0) atomic_add(bins + bin, total);
    }
}

DEVICE void seek_next_cut(Query& query) {
    bool counts = query.kind == PEAK && query.top_k > 0, weighs = query.kind != MASS && query.top_p < 1.0f;
    query.kind = counts ? COUNT : weighs ? MASS : DRAW;
    query.shift = 24;
}

// The mass that top-p must reach.
DEVICE u64 nucleus_mass(float top_p, u64 total) {
    double exact = __dmul_rn(double(top_p), double(total));
    u64 whole = u64(exact);
    return max(whole + (double(whole) < exact), 1ull);
}

// Whether all of the bin that starts at the floor is kept, so that the remaining rounds need not read the row.
DEVICE bool keeps_whole(const Query& query, u64 bin) {
    if (query.kind == COUNT) return bin == query.wanted;
    u64 lightest = mass(from_key(query.floor), query.logit, query.scale);
    return lightest >= 8 && bin < lightest + lightest / 2;
}

// A warp for each query takes its histogram, summed over the ranks, and leaves zeros for the next round. It repeats
// `cut.rs` of the sampler's crate.
KERNEL(WARP) narrow_cuts(Query* queries, u64* histograms, u64* replies) {
    await_earlier();
    constexpr u32 EACH = BINS / WARP;
    Query query = queries[blockIdx.x];
    if (!query.is_tally()) return;
    sync_warp();
    const u32 lane = threadIdx.x, highest = BINS - 1 - lane * EACH;
    u64 bins[EACH], mine = 0;
    UNROLL for (u32 i = 0; i < EACH; i++) {
        u64& bin = histograms[blockIdx.x * BINS + highest - i];
        mine += bins[i] = bin;
        bin = 0;
    }
    u64 above = 0, total = mine;
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) {
        u64 other = shuffle_xor(total, mask);
        if (lane & mask) above += other;
        total += other;
    }

    if (query.kind == ABOVE) {
        if (lane > 0) return;
        replies[query.reply] = total;
        queries[blockIdx.x].kind = IDLE;
        return;
    }
    if (query.shift == 24) query.wanted = query.kind == COUNT ? query.top_k : nucleus_mass(query.top_p, total);
    if (total < query.wanted) {
        // There are fewer tokens than top-k would keep.
        if (lane > 0) return;
        seek_next_cut(query);
    } else {
        if (query.wanted <= above || query.wanted > above + mine) return;
        query.wanted -= above;
        u32 digit = 0;
        u64 bin = 0;
        UNROLL for (u32 i = 0; i < EACH; i++) {
            if (bin > 0) continue;
            if (bins[i] < query.wanted) query.wanted -= bins[i];
            else bin = bins[i], digit = highest - i;
        }
        query.floor = max(query.floor, (query.floor & ~query.unknown_bits()) | digit << query.shift);
        if (query.shift == 0 || keeps_whole(query, bin)) seek_next_cut(query);
        else query.shift -= 8;
    }
    queries[blockIdx.x] = query;
}

// A whole warp adds a token to a slot's output.
DEVICE void record(u32 token, Shard shard, Rules& rules, u16* seen) {
    static_assert(RECENT == WARP, "a lane moves each of the recent tokens");
    const u32 lane = threadIdx.x, column = token - shard.first;
    u32 newer = lane == 0 ? token : rules.recent[lane - 1];
    sync_warp();
    rules.recent[lane] = newer;
    if (lane == 0 && column < shard.tokens && has_penalties(rules)) seen[column] = u16(once_more(seen[column]));
    sync_warp();
}

// Takes the pick of all ranks. Either that starts a search, or the token is final.
DEVICE void settle(Query& query, Pick pick) {
    if (query.kind == KNOWN) {
        query.kind = ABOVE;
        query.logit = pick.raw_logit;
    } else if (query.kind == PEAK && pick.score >= -LARGEST) {
        // A row that is all masked has nothing to cut, and keeps its first token.
        query.logit = float(pick.score);
        query.floor = key(clean(fmaxf(float(pick.score - query.depth), -LARGEST)));
        // The second survey leaves the first one's logprobs alone.
        query.top = NONE;
        seek_next_cut(query);
    } else {
        query.kind = IDLE;
    }
}

// A warp for each query. That of a draw also takes the rows that verify its draft. They all read the slot's history, so
// it records nothing until all are final, and then the tokens up to the first that differs from the draft.
KERNEL(WARP) settle_rows(Query* queries, const u64* replies, Shard shard, Rules* rules, u16* seen, u32* drawn) {
    await_earlier();
    if (queries[blockIdx.x].supposed > 0) return;
    auto pick_of = [&](u32 row) { return *reinterpret_cast<const Pick*>(replies + queries[row].reply); };
    const u32 slot = queries[blockIdx.x].slot, is_ruled = queries[blockIdx.x].is_ruled;
    u32 end = blockIdx.x;
    bool was_open = false, is_open = false;
    do {
        Query query = queries[end];
        if (query.kind == IDLE) continue;
        settle(query, pick_of(end));
        was_open = true;
        is_open |= query.kind != IDLE;
        sync_warp();
        if (threadIdx.x == 0) queries[end] = query;
    } while (++end < gridDim.x && queries[end].supposed > 0);
    if (!was_open || is_open || slot == NONE) return;
    sync_warp();
    u32 row = blockIdx.x, token;
    do {
        token = pick_of(row).token;
        if (is_ruled) record(token, shard, rules[slot], seen + u64(slot) * shard.width);
    } while (++row < end && queries[row].token == token);
    if (threadIdx.x == 0) drawn[slot] = token;
}

EXPORT(survey_chunks) EXPORT(merge_surveys) EXPORT(settle_rows) EXPORT(tally_chunks) EXPORT(narrow_cuts)
