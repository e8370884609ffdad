// A stretch of one row of logits, adjusted in shared memory. The arithmetic repeats that of the sampler's crate to the
// bit, so every product is `__fmul_rn`, which is never fused.
#pragma once

constexpr u32 THREADS = 128;
constexpr u32 CHUNK = 4096;
constexpr float LARGEST = 0x1.fffffep127f;

// What a row needs next. The host starts it as one of the four after IDLE, and the kernels move it on:
//     BEST, DRAW -> IDLE        KNOWN -> ABOVE -> IDLE        PEAK -> COUNT (top-k) -> MASS (top-p) -> DRAW
enum Kind : u32 { IDLE, BEST, KNOWN, DRAW, PEAK, ABOVE, COUNT, MASS };
constexpr u32 NONE = ~0u;

struct Query {
    u32 kind;
    // The slot whose history gets the token, or NONE.
    u32 slot;
    // Whether the slot's rules apply, and how many draft tokens follow its history. Those are the `token` of this query
    // and of the ones before it, newest first.
    u16 is_ruled, supposed;
    // The row of the masks, and the alternatives to report. Either may be NONE.
    u32 mask, top;
    u32 position;
    // Where the reply starts, in words of 64 bits.
    u32 reply;
    u32 token, noise[2];
    float scale;
    u32 top_k;
    float top_p;
    // The row's peak, or a known token's.
    float logit;
    // The lowest key that is kept so far. The cut's key shares its bytes above the one that starts at bit `shift`.
    u32 floor, shift;
    // How far below the peak min-p reaches.
    double depth;
    // The count or mass still to be taken from the keys that share those bytes.
    u64 wanted;

    DEVICE bool is_tally() const { return kind >= ABOVE; }
    DEVICE u32 unknown_bits() const { return ~0u >> (24 - shift); }
};
static_assert(sizeof(Query) == 80, "the host's are laid out otherwise");

// Rows are `width` apart, and hold `tokens` real tokens from `first` on.
struct Shard { u32 first, tokens, width; };

constexpr u32 WORD_END = 1u << 31;
constexpr u32 RECENT = 32;

struct Rules {
    float repetition, frequency, presence;
    u32 first_stop;
    u32 stop_count, bad_word_count, allowed_count, bias_count;
    u32 recent[RECENT], stops[128], bad_words[1024], allowed[1024];
    struct { u32 token; float amount; } biases[1024];
};
static_assert(sizeof(Rules) == 17056, "the host's are laid out otherwise");

DEVICE bool has_penalties(const Rules& rules) {
    return rules.repetition != 1.0f || rules.frequency != 0.0f || rules.presence != 0.0f;
}

// A token's history has the count in the output above its lowest bit.
DEVICE u32 once_more(u32 history) { return history < 0xfffe ? history + 2 : history; }

// The tokens that a row supposes to follow its slot's history.
struct Draft {
    const Query* newest;
    u32 count;

    DEVICE u32 token(u32 back) const { return (newest - back)->token; }
};

DEVICE float clean(float logit) {
    logit = logit > -infinity() ? logit : -infinity();
    return logit == 0.0f ? 0.0f : logit < LARGEST ? logit : LARGEST;
}

// Of a clean logit.
DEVICE u32 key(float logit) {
    u32 bits = bit_cast<u32>(logit);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float from_key(u32 key) { return bit_cast<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

// A block's columns. Once it is staged, a thread reads only those that are a multiple of THREADS from its own index.
struct Chunk {
    float* values;
    const float* raw;
    // The first column, its token, and the count of real ones.
    u32 start, first, count;

    DEVICE Chunk(float* shared, const float* logits, Shard shard)
        : values(shared), raw(logits + u64(blockIdx.y) * shard.width + blockIdx.x * CHUNK),
          start(blockIdx.x * CHUNK), first(shard.first + start),
          count(start < shard.tokens ? min(shard.tokens - start, CHUNK) : 0) {}

    DEVICE u64 entry(u32 at) const { return u64(key(values[at])) << 32 | ~(first + at); }

    DEVICE void stage_raw() const {
        for (u32 at = threadIdx.x; at < count; at += THREADS) values[at] = clean(raw[at]);
    }

    DEVICE void stage(const Query& query, const Query* queries, Shard shard, const Rules* rules, const u16* seen,
                      const u32* masks) const {
        if (!query.is_ruled) {
            stage_raw();
        } else {
            const Draft draft = {queries + blockIdx.y, query.supposed};
            apply_lists(rules[query.slot], draft, query.position);
            penalise(rules[query.slot], draft, seen + u64(query.slot) * shard.width + start);
        }
        if (query.mask == NONE) return;
        const u32* mask = masks + u64(query.mask) * ((shard.width + 31) / 32) + start / 32;
        for (u32 at = threadIdx.x; at < count; at += THREADS) {
            if ((mask[at / 32] >> at % 32 & 1) == 0) values[at] = -infinity();
        }
    }

    DEVICE void apply_lists(const Rules& rules, Draft draft, u32 position) const {
        u32 allowed = rules.allowed_count, stops = position < rules.first_stop ? rules.stop_count : 0;
        for (u32 at = threadIdx.x; at < count; at += THREADS) values[at] = allowed ? -infinity() : raw[at];
        sync_block();
        for (u32 index = threadIdx.x; index < allowed; index += THREADS) {
            u32 at = rules.allowed[index] - first;
            if (at < count) values[at] = raw[at];
        }
        sync_block();
        for (u32 index = threadIdx.x; index < rules.bias_count; index += THREADS) {
            u32 at = rules.biases[index].token - first;
            if (at < count) values[at] += rules.biases[index].amount;
        }
        sync_block();
        for (u32 index = threadIdx.x; index < stops; index += THREADS) ban(rules.stops[index]);
        for (u32 index = threadIdx.x; index < rules.bad_word_count; index += THREADS) {
            if (completes(rules, draft, index)) ban(rules.bad_words[index] & ~WORD_END);
        }
        sync_block();
    }

    // Several threads may ban one token. No number has greater bits than minus infinity.
    DEVICE void ban(u32 token) const {
        u32 at = token - first;
        if (at < count) atomic_max(reinterpret_cast<u32*>(values + at), bit_cast<u32>(-infinity()));
    }

    // Whether a bad word ends at `last`, and the output ends with the rest of it.
    static DEVICE bool completes(const Rules& rules, Draft draft, u32 last) {
        if ((rules.bad_words[last] & WORD_END) == 0) return false;
        for (u32 back = 0; back < last; back++) {
            u32 token = rules.bad_words[last - 1 - back];
            if (token & WORD_END) break;
            if (back == RECENT) return false;
            if (token != (back < draft.count ? draft.token(back) : rules.recent[back - draft.count])) return false;
        }
        return true;
    }

    DEVICE void penalise(const Rules& rules, Draft draft, const u16* seen) const {
        bool any = has_penalties(rules);
        float repetition = rules.repetition, frequency = rules.frequency, presence = rules.presence;
        for (u32 at = threadIdx.x; at < count; at += THREADS) {
            float logit = values[at];
            u32 history = any ? seen[at] : 0;
            NO_UNROLL for (u32 back = 0; any && back < draft.count; back++) {
                if (draft.token(back) == first + at) history = once_more(history);
            }
            if (history > 0) logit = logit > 0.0f ? logit / repetition : __fmul_rn(logit, repetition);
            if (history > 1) logit = logit - __fmul_rn(frequency, float(history >> 1)) - presence;
            values[at] = clean(logit);
        }
    }
};

// A token's weight in units of 2^-40 of the likeliest's.
DEVICE u64 mass(float logit, float peak, float scale) {
    constexpr float ROUNDER = 12582912.0f;
    float x = __fmul_rn(logit - peak, scale);
    float power = __fmul_rn(x > -40.0f ? x : -40.0f, 1.44269504088896340736f);
    float rounded = power + ROUNDER;
    float r = __fmul_rn(power - (rounded - ROUNDER), 0.693147180559945309417f);
    float tail = 1.0f / 6 + __fmul_rn(r, 1.0f / 24 + __fmul_rn(r, 1.0f / 120 + __fmul_rn(r, 1.0f / 720)));
    float series = 1.0f + __fmul_rn(r, 1.0f + __fmul_rn(r, 0.5f + __fmul_rn(r, tail)));
    return u64(rintf(bit_cast<float>(bit_cast<u32>(series) + (bit_cast<u32>(rounded) << 23)) * 0x1p40f));
}

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE u32 noise_bits(const Query& query, u32 token) { return mix(mix(token + query.noise[0]) ^ query.noise[1]); }

DEVICE double gumbel(u32 bits) { return -log(-log1p(-__dmul_rn(double(bits) + 0.5, 0x1p-32))); }

// Within 1e-5. A float has no digits to spare near 1, so the upper half is counted from there.
DEVICE float rough_gumbel(u32 bits) {
    float near_end = (float(min(bits, ~bits)) + 0.5f) * 0x1p-32f;
    return -logf(bits >> 31 ? -logf(near_end) : -log1pf(-near_end));
}
