// All that a kernel may use beyond plain C++17. It needs no other header, and only it holds PTX. Whatever is defined
// for NVRTC alone has a twin in shim/twins.h, as do the CUDA built-ins that are listed there.
//
//     template <int N> KERNEL(256) scale(float* x, u32 count) { ... }     at most 256 threads to a block
//     EXPORT(scale<4>) EXPORT(scale<8>)                                   at the start of a line
//
// Every thread calls `await_earlier` before it touches global memory or returns.
// All 32 lanes of a warp must reach a warp's operation together, and every thread that has not returned a barrier.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };

// What one instruction loads or stores: 2, 4, 8 or 16 bytes, aligned to their size.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <class T> struct Undeduced { using Type = T; };
template <class T> using Same = typename Undeduced<T>::Type;

constexpr u32 WARP = 32;

#ifdef __CUDACC_RTC__

#define DEVICE __device__ __forceinline__
#define KERNEL(...) __global__ void __launch_bounds__(__VA_ARGS__)
#define EXPORT(...)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// As in SHARED(float[32], sums). A kernel may have 48 KiB of these, and each is aligned to 16 bytes.
#define SHARED(type, name) __shared__ __align__(16) Same<type> name

template <class To, class From> DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// The launch's `shared_bytes`, aligned to 16.
template <class T> DEVICE T* dynamic_shared() {
    extern __shared__ __align__(16) u8 dynamic_bytes[];
    return reinterpret_cast<T*>(dynamic_bytes);
}

// From sm_90 on, a kernel's blocks start while the kernel before it still runs, which hides the cost of a launch. This
// waits until all earlier work is done, and lets the next kernel start. Letting it start before the wait is slower.
DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Asks for whole aligned pieces of 16 bytes to be brought into the L2 cache. It may come before `await_earlier`.
DEVICE void prefetch(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(__cvta_generic_to_global(from)), "r"(bytes));
#endif
}

DEVICE void sync_block() { __syncthreads(); }
// Lanes need it between a write to memory and another lane's read. A shuffle does not do instead.
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 shuffle_word(u32 word, u32 from) { return __shfl_sync(~0u, word, from); }
DEVICE u32 shuffle_word_xor(u32 word, u32 mask) { return __shfl_xor_sync(~0u, word, mask); }

// In global or shared memory, and each gives the old value. Sums take u32, i32, u64 and float; the others no float.
template <class T> DEVICE T atomic_add(T* at, Same<T> value) { return atomicAdd(at, value); }
template <class T> DEVICE T atomic_max(T* at, Same<T> value) { return atomicMax(at, value); }
template <class T> DEVICE T atomic_min(T* at, Same<T> value) { return atomicMin(at, value); }
template <class T> DEVICE T atomic_or(T* at, Same<T> value) { return atomicOr(at, value); }

// Conversions round to the nearest, and to even.
DEVICE bf16 to_bf16(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return {bits};
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// `a * b + c` for pairs of BF16, rounded once. Subnormals count.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE f16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return {bits};
}

DEVICE float to_float(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// Within two units in the last place. It is zero at minus infinity, and for what would be subnormal.
DEVICE float fast_exp2(float power) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
    return value;
}

template <int BYTES> struct Carrier;
template <> struct Carrier<1> { using Type = u8; };
template <> struct Carrier<2> { using Type = u16; };
template <> struct Carrier<4> { using Type = u32; };
template <> struct Carrier<8> { using Type = uint2; };
template <> struct Carrier<16> { using Type = uint4; };

template <int N, class T> DEVICE Pack<T, N> load(const T* from) {
    return bit_cast<Pack<T, N>>(*reinterpret_cast<const typename Carrier<sizeof(T) * N>::Type*>(from));
}

// From global memory that no thread of the launch writes, and that is not worth a place in the nearest cache.
template <int N, class T> DEVICE Pack<T, N> load_once(const T* from) {
    static_assert(sizeof(T) * N == 16, "it loads 16 bytes");
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(__cvta_generic_to_global(from)));
    return bit_cast<Pack<T, N>>(words);
}

// The same, but it is an ordinary load to the compiler, which therefore cannot move it past a barrier.
template <int N, class T> DEVICE Pack<T, N> load_once_in_order(const T* from) {
    static_assert(sizeof(T) * N == 16, "it loads 16 bytes");
    uint4 words;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(__cvta_generic_to_global(from)));
    return bit_cast<Pack<T, N>>(words);
}

template <int N, class T> DEVICE void store(T* to, Pack<T, N> pack) {
    using Whole = typename Carrier<sizeof(T) * N>::Type;
    *reinterpret_cast<Whole*>(to) = bit_cast<Whole>(pack);
}

DEVICE u32 shared_address(const void* at) { return static_cast<u32>(__cvta_generic_to_shared(at)); }

// Starts to copy 16 aligned bytes from global to shared memory. Unless `real`, it reads nothing and writes zeros.
DEVICE void copy_async(void* to, const void* from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(real ? 16 : 0) : "memory");
}

// The same for 4, 8 or 16 aligned bytes, which pass through the nearest cache.
template <int BYTES> DEVICE void copy_small_async(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES) : "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but this thread's latest PENDING groups. Other threads see the bytes after a barrier.
template <int PENDING> DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// Loads four 8x8 matrices of 16-bit values from shared memory. Lane 8m + r points to row r of matrix m: 16 aligned
// bytes. With g = lane / 4 and c = 2 (lane % 4), `out[m]` gets row g, columns c and c + 1, the first in its low half.
DEVICE void load_matrices(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

// The same, but `out[m]` gets column g, rows c and c + 1.
DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(shared_address(row)) : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which a lane holds row g, columns c and c + 1.
DEVICE u32 transpose_matrix(u32 pair) {
    u32 turned;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(pair));
    return turned;
}

// D (16x8) += A (16x16) B (16x8), in pairs of BF16. With g and c as above, a lane holds:
//     a = A[g][c, c+1], A[g+8][c, c+1], A[g][c+8, c+9], A[g+8][c+8, c+9]
//     b0 = B[c, c+1][g] and b1 = B[c+8, c+9][g]
//     d = D[g][c], D[g][c+1], D[g+8][c], D[g+8][c+1]
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#else
#include "twins.h"
#endif

DEVICE u32 lane_index() { return threadIdx.x % WARP; }
DEVICE u32 warp_index() { return threadIdx.x / WARP; }
DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }

// The value, of any whole number of words, that lane `from % 32` has.
template <class T> DEVICE T shuffle(T value, u32 from) {
    struct Words { u32 at[sizeof(T) / 4]; } words = bit_cast<Words>(value);
    UNROLL for (u32& word : words.at) word = shuffle_word(word, from);
    return bit_cast<T>(words);
}

template <class T> DEVICE T shuffle_xor(T value, u32 mask) {
    struct Words { u32 at[sizeof(T) / 4]; } words = bit_cast<Words>(value);
    UNROLL for (u32& word : words.at) word = shuffle_word_xor(word, mask);
    return bit_cast<T>(words);
}

// Every lane gets the result for its run of LANES.
template <u32 LANES = WARP, class T> DEVICE T warp_sum(T value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <u32 LANES = WARP, class T> DEVICE T warp_max(T value) {
    UNROLL for (u32 mask = LANES / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, 0x80008000u); }

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }
DEVICE float low_bf16(u32 pair) { return bit_cast<float>(pair << 16); }
DEVICE float high_bf16(u32 pair) { return bit_cast<float>(pair & 0xffff0000u); }

// Ampere has no instruction for E4M3. Times 2^-120, its values have a float's own exponent and leading bits.
DEVICE float to_float(e4m3 value) {
    return bit_cast<float>(u32(value.bits & 0x80) << 24 | u32(value.bits & 0x7f) << 20) * 0x1p120f;
}

// It stops at 448, and so never makes the code for NaN.
DEVICE e4m3 to_e4m3(float value) {
    float size = fminf(fabsf(value), 448.0f);
    u32 bits = bit_cast<u32>(size);
    u32 code = size < 0x1p-6f ? u32(rintf(size * 512.0f)) : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return {u8((bit_cast<u32>(value) >> 24 & 0x80) | code)};
}
