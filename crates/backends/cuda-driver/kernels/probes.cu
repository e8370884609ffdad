// One kernel for each kind of primitive. src/selftest.rs says what each must give.

KERNEL(64) lanes(u32* out) {
    await_earlier();
    u32 t = threadIdx.x, value = t * t + 1;
    u64 wide = shuffle(u64(value) << 32 | t, t + 5);
    u32 results[] = {
        u32(wide >> 32), u32(wide), shuffle_xor(value, 9), ballot(t % 3 == 0), warp_sum<8>(value), warp_max(value),
    };
    UNROLL for (u32 i = 0; i < 6; i++) out[6 * t + i] = results[i];
}

// Turns a block's values round through static memory, and swaps neighbours through the far end of dynamic memory.
KERNEL(128) barriers(u32* out, u32 skipped) {
    await_earlier();
    SHARED(u32[128], near);
    u32* far = dynamic_shared<u32>() + skipped;
    u32 t = threadIdx.x, block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    near[t] = block * blockDim.x + t;
    sync_block();
    far[t] = near[127 - t];
    sync_warp();
    out[block * blockDim.x + t] = far[t ^ 1];
}

KERNEL(64) atomics(u32* words, u64* wide, float* real) {
    await_earlier();
    SHARED(u32, count);
    u32 t = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0) count = 0;
    sync_block();
    atomic_add(words, atomic_add(&count, 1));
    atomic_max(words + 1, t);
    atomic_min(reinterpret_cast<i32*>(words + 2), -i32(t));
    atomic_or(words + 3, 1u << t % 31);
    atomic_add(wide, u64(t) << 30);
    atomic_add(real, 0.5f);
}

KERNEL(32) conversions(const float* in, u32* out) {
    await_earlier();
    u32 t = blockIdx.x * WARP + threadIdx.x;
    float value = in[t];
    u32 pair = pack_bf16(value, -value);
    float widened[] = {
        to_float(to_bf16(value)), low_bf16(pair), high_bf16(pair), to_float(to_f16(value)), to_float(to_e4m3(value)),
    };
    UNROLL for (u32 i = 0; i < 5; i++) out[5 * t + i] = bit_cast<u32>(widened[i]);
}

KERNEL(32) pairs(const u32* a, const u32* b, u32* out) {
    await_earlier();
    out[threadIdx.x] = multiply_pairs(a[threadIdx.x], b[threadIdx.x]);
    // As 4-bit codes are widened: every term is subnormal.
    out[WARP + threadIdx.x] = fma_pairs(threadIdx.x % 16 * 0x100010, 0x3d803d80, 0x80038008);
}

// The struct has padding in its middle and at its end.
struct Powers { const float* in; u32 skipped; float* out; float factor; };

KERNEL(32) powers(Powers p) {
    await_earlier();
    Pack<float, 4> values = load_once<4>(p.in + p.skipped + 4 * threadIdx.x);
    UNROLL for (float& value : values.at) value = p.factor * fast_exp2(value);
    store(p.out + 4 * threadIdx.x, values);
}

// Two groups of 32 packs, of which every fourth is zeros, come out in reverse. The second is in small copies.
KERNEL(32) copies(const u32* in, u32* out) {
    await_earlier();
    SHARED(u32[2][WARP][4], stages);
    u32 t = threadIdx.x;
    copy_async(stages[0][t], in + 4 * t, t % 4 != 0);
    commit_copies();
    u32* to = stages[1][t];
    const u32* from = in + 4 * (WARP + t);
    if (t % 4 == 0) {
        copy_async(to, from, false);
    } else {
        copy_small_async<8>(to, from);
        UNROLL for (u32 word = 2; word < 4; word++) copy_small_async<4>(to + word, from + word);
    }
    commit_copies();
    wait_copies<1>();
    sync_block();
    store(out + 4 * t, load<4>(stages[0][31 - t]));
    wait_copies<0>();
    sync_block();
    store(out + 4 * (WARP + t), load<4>(stages[1][31 - t]));
}

template <bool TRANSPOSED> KERNEL(32) matrices(u32* out) {
    await_earlier();
    SHARED(u16[WARP][8], rows);
    u32 t = threadIdx.x, held[4];
    UNROLL for (u32 i = 0; i < 8; i++) rows[t][i] = 8 * t + i;
    sync_warp();
    TRANSPOSED ? load_matrices_transposed(held, rows[t]) : load_matrices(held, rows[t]);
    UNROLL for (u32 i = 0; i < 4; i++) out[4 * t + i] = held[i];
}

KERNEL(32) transposition(u32* out) {
    await_earlier();
    u32 first = 2 * threadIdx.x;
    out[threadIdx.x] = transpose_matrix(first | (first + 1) << 16);
}

// D += A B, where `b` holds B's columns.
KERNEL(32) tensor_cores(const bf16* a, const bf16* b, float* d) {
    await_earlier();
    u32 g = threadIdx.x / 4, c = threadIdx.x % 4 * 2;
    auto pair = [&](const bf16* matrix, u32 row, u32 column) {
        return bit_cast<u32>(load<2>(matrix + 16 * row + column));
    };
    u32 left[] = {pair(a, g, c), pair(a, g + 8, c), pair(a, g, c + 8), pair(a, g + 8, c + 8)};
    float sums[4];
    UNROLL for (u32 i = 0; i < 4; i++) sums[i] = d[8 * (g + i / 2 * 8) + c + i % 2];
    mma(sums, left, pair(b, g, c), pair(b, g, c + 8));
    UNROLL for (u32 i = 0; i < 4; i++) d[8 * (g + i / 2 * 8) + c + i % 2] = sums[i];
}

EXPORT(lanes) EXPORT(barriers) EXPORT(atomics) EXPORT(conversions) EXPORT(powers) EXPORT(copies)
EXPORT(pairs) EXPORT(matrices<false>) EXPORT(matrices<true>) EXPORT(transposition) EXPORT(tensor_cores)
