// The host's twin of each primitive, and of the CUDA built-ins that kernels may use.
#include "calls.h"

#define DEVICE inline
#define KERNEL(...) void
#define UNROLL
#define NO_UNROLL
#define SHARED(type, name) \
    static char name##_declaration; \
    Same<type>& name = *static_cast<Same<type>*>(sim::static_shared(&name##_declaration, sizeof(type)))

#define threadIdx sim::thread_index()
#define blockIdx sim::block_index()
#define blockDim sim::block_size()
#define gridDim sim::grid_size()

// What is marked so checks its own accesses, or makes none to the device's memory.
#define UNWATCHED __attribute__((no_sanitize("thread")))

namespace sim {

template <class T> constexpr int size_of = sizeof(T);
template <class T> constexpr int size_of<T*> = POINTER;

template <auto FUNCTION> struct Entry;
template <class... P, void (*FUNCTION)(P...)> struct Entry<FUNCTION> {
    static constexpr int parameters[] = {size_of<P>..., 0};

    template <class T> UNWATCHED static T take(unsigned index) {
        T value;
        parameter(&value, index);
        return value;
    }

    template <unsigned... I> static void run() {
        if constexpr (sizeof...(I) == sizeof...(P)) FUNCTION(take<P>(I)...);
        else run<I..., sizeof...(I)>();
    }
};

}

#define EXPORT(...) EXPORT_NUMBERED(__COUNTER__, __VA_ARGS__)
#define EXPORT_NUMBERED(number, ...) EXPORT_AS(number, __VA_ARGS__)
#define EXPORT_AS(number, ...) \
    sim::Export export_##number{ \
        SOURCE_FILE, #__VA_ARGS__, sim::Entry<__VA_ARGS__>::run<>, sim::Entry<__VA_ARGS__>::parameters, nullptr}; \
    [[maybe_unused]] bool announced_##number = sim::announce(&export_##number);

template <class To, class From> DEVICE To bit_cast(From from) { return __builtin_bit_cast(To, from); }
template <class T> DEVICE T* dynamic_shared() { return static_cast<T*>(sim::dynamic_shared()); }

DEVICE void await_earlier() { sim::await_earlier(); }
DEVICE void prefetch(const void* from, u32 bytes) { sim::prefetch(from, bytes); }

DEVICE void sync_block(int line = __builtin_LINE()) { sim::sync_block(line); }
DEVICE void sync_warp(int line = __builtin_LINE()) { sim::sync_warp(line); }
DEVICE u32 ballot(bool vote, int line = __builtin_LINE()) { return sim::ballot(vote, line); }
DEVICE u32 shuffle_word(u32 word, u32 from) { return sim::shuffle(word, from); }
DEVICE u32 shuffle_word_xor(u32 word, u32 mask) { return sim::shuffle(word, threadIdx.x ^ mask); }

// Threads take turns, so any update is atomic.
#define ATOMIC_TWIN(name, update) \
    template <class T> UNWATCHED T name(T* at, Same<T> value) { \
        sim::touch(at, sizeof(T), sim::ATOMIC); \
        T old = *at; \
        *at = update; \
        return old; \
    }
ATOMIC_TWIN(atomic_add, old + value)
ATOMIC_TWIN(atomic_max, old > value ? old : value)
ATOMIC_TWIN(atomic_min, old < value ? old : value)
ATOMIC_TWIN(atomic_or, old | value)

DEVICE bf16 to_bf16(float value) {
    u32 bits = bit_cast<u32>(value);
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

DEVICE u32 pack_bf16(float low, float high) { return to_bf16(low).bits | u32(to_bf16(high).bits) << 16; }

// It rounds twice unless the result fits a float, which can turn only a near tie.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    auto half = [](u32 pair, u32 shift) { return double(bit_cast<float>(pair >> shift << 16)); };
    return pack_bf16(float(half(a, 0) * half(b, 0) + half(c, 0)), float(half(a, 16) * half(b, 16) + half(c, 16)));
}

DEVICE f16 to_f16(float value) { return {sim::narrow_f16(value)}; }
DEVICE float to_float(f16 value) { return sim::widen_f16(value.bits); }
DEVICE float fast_exp2(float power) { return power < -126.0f ? 0.0f : __builtin_exp2f(power); }

template <int N, class T> UNWATCHED Pack<T, N> load(const T* from) {
    sim::touch(from, sizeof(T) * N, sim::READ);
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T> DEVICE Pack<T, N> load_once(const T* from) { return load<N>(from); }
template <int N, class T> DEVICE Pack<T, N> load_once_in_order(const T* from) { return load<N>(from); }

template <int N, class T> UNWATCHED void store(T* to, Pack<T, N> pack) {
    sim::touch(to, sizeof(T) * N, sim::WRITE);
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

DEVICE void copy_async(void* to, const void* from, bool real = true) { sim::copy_async(to, from, 16, real); }
template <int BYTES> DEVICE void copy_small_async(void* to, const void* from) {
    sim::copy_async(to, from, BYTES, true);
}
DEVICE void commit_copies() { sim::commit_copies(); }
template <int PENDING> DEVICE void wait_copies() { sim::wait_copies(PENDING); }

template <class T, class Four> DEVICE void spread(T (&out)[4], Four four) {
    out[0] = four.at[0], out[1] = four.at[1], out[2] = four.at[2], out[3] = four.at[3];
}

DEVICE void load_matrices(u32 (&out)[4], const void* row, int line = __builtin_LINE()) {
    spread(out, sim::load_matrices(row, false, line));
}

DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row, int line = __builtin_LINE()) {
    spread(out, sim::load_matrices(row, true, line));
}

DEVICE u32 transpose_matrix(u32 pair) {
    u32 row = threadIdx.x % WARP / 4, from = threadIdx.x % 4 * 8 + row / 2, shift = row % 2 * 16;
    u32 low = shuffle_word(pair, from) >> shift, high = shuffle_word(pair, from + 4) >> shift;
    return (low & 0xffff) | high << 16;
}

DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, int line = __builtin_LINE()) {
    spread(d, sim::mma({d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, b0, b1, line));
}

extern "C" {
float fminf(float, float), fmaxf(float, float), fabsf(float), fmaf(float, float, float), sqrtf(float);
float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), tanhf(float), sinf(float), cosf(float);
float rintf(float), floorf(float), ceilf(float), erff(float);
double exp(double), log(double), log1p(double), fma(double, double, double), fmax(double, double), fmin(double, double);
}

template <class T> DEVICE T min(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T max(T a, T b) { return b > a ? b : a; }
DEVICE float min(float a, float b) { return fminf(a, b); }
DEVICE float max(float a, float b) { return fmaxf(a, b); }
DEVICE float rsqrtf(float value) { return 1.0f / sqrtf(value); }
#define sincosf(angle, sine, cosine) (*(sine) = sinf(angle), *(cosine) = cosf(angle))
#define __sinf sinf
#define __cosf cosf
#define __expf(power) fast_exp2((power) * 1.44269504f)
DEVICE float __fmul_rn(float a, float b) { return a * b; }
DEVICE float __fadd_rn(float a, float b) { return a + b; }
DEVICE float __fsub_rn(float a, float b) { return a - b; }
DEVICE float __fdiv_rn(float a, float b) { return a / b; }
DEVICE float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.0f : a / b; }
DEVICE double __dmul_rn(double a, double b) { return a * b; }
DEVICE double __dadd_rn(double a, double b) { return a + b; }
DEVICE double __dsub_rn(double a, double b) { return a - b; }
DEVICE int __popc(u32 word) { return __builtin_popcount(word); }
DEVICE int __clz(int word) { return word ? __builtin_clz(word) : 32; }
DEVICE int __ffs(int word) { return __builtin_ffs(word); }
DEVICE u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 __umul64hi(u64 a, u64 b) { return __uint128_t(a) * b >> 64; }
DEVICE void __threadfence() {}

DEVICE u32 __byte_perm(u32 low, u32 high, u32 picks) {
    u32 word = 0;
    for (u32 i = 0; i < 4; i++) word |= u32((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}
