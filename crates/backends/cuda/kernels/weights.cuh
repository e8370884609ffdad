// The types of a matrix's weights, and how those of fewer than 16 bits are widened in registers. `src/packed.rs` says
// where a packed row keeps what.
#pragma once
#include "values.cuh"

enum Code : u32 { UINT4, UINT8, FP4, FP8, NOT_PACKED };

template <u32 CODE> struct Packed { u8 bits; };
using Uint4 = Packed<UINT4>;
using Uint8 = Packed<UINT8>;
using Fp4 = Packed<FP4>;
using Fp8 = Packed<FP8>;

template <class W> struct Bits { static constexpr u32 CODE = NOT_PACKED, COUNT = 8 * sizeof(W); };
template <u32 C> struct Bits<Packed<C>> { static constexpr u32 CODE = C, COUNT = C == UINT4 || C == FP4 ? 4 : 8; };

template <class W> struct IsF16 { static constexpr bool VALUE = false; };
template <> struct IsF16<f16> { static constexpr bool VALUE = true; };

// The rows of a matrix.
struct Lines {
    // In values, and in bytes.
    u32 depth, bytes;
    // Of a packed row: how many scales it has, whether it has as many zeros, and 2^31 over a group's runs of 16.
    u32 groups, zeros, per_group;

    DEVICE u32 group_of(u32 column) const { return min(u32(u64(column / 16) * per_group >> 31), groups - 1); }
};

// For one group, as pairs of BF16: what is added to a code's number, and what the sum is multiplied by.
struct Scaling { u32 shift, factor; };

template <class W> DEVICE Scaling scaling_of(const u8* line, const Lines& lines, u32 group) {
    constexpr u32 CODE = Bits<W>::CODE, TWICE = 0x10001;
    const u8* scales = line + lines.depth / 8 * Bits<W>::COUNT;
    if constexpr (CODE == NOT_PACKED) {
        return {};
    } else if constexpr (CODE == FP4) {
        // The largest exponent, 31, comes to 2^126.
        return {0, (u32(scales[group]) * 16 + (253 - 31) * 128) * TWICE};
    } else {
        u32 factor = reinterpret_cast<const u16*>(scales)[group] * TWICE;
        if constexpr (CODE == FP8) return {0, factor};
        u32 zero = lines.zeros ? scales[2 * lines.groups + group] : CODE == UINT4 ? 8 : 128;
        float shift = INT8_BIAS - float(zero);
        return {CODE == UINT4 ? (0xc300 + zero) * TWICE : pack_bf16(shift, shift), factor};
    }
}

// What a row's sums are multiplied by.
template <class W> DEVICE float row_factor(const u8* weights, const float* scales, const Lines& lines, u32 row) {
    if constexpr (Bits<W>::COUNT == 16) return 1.0f;
    else if constexpr (Bits<W>::CODE == NOT_PACKED) return scales[row];
    else return reinterpret_cast<const float*>(weights + u64(row + 1) * lines.bytes)[-1];
}

// Two of a word's four weights. As the last byte of the float 2^23, a byte adds just its value.
DEVICE u32 widen_int8(u32 word, u32 pair) {
    float low = bit_cast<float>(__byte_perm(word, 0x4b000000u, 0x7650 + 2 * pair)) - (0x1p23f + INT8_BIAS);
    float high = bit_cast<float>(__byte_perm(word, 0x4b000000u, 0x7651 + 2 * pair)) - (0x1p23f + INT8_BIAS);
    return __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
}

// Two of a word's weights, as BF16. In 4 bits, a pair is the same nibble of each half of the word.
template <class W> DEVICE u32 widen(u32 word, u32 pair, Scaling scaling) {
    constexpr u32 CODE = Bits<W>::CODE;
    if constexpr (CODE == NOT_PACKED) {
        return widen_int8(word, pair);
    } else if constexpr (CODE == UINT4 || CODE == UINT8) {
        // As the last bits of 128, a nibble adds just its value.
        u32 numbers = CODE == UINT4 ? (word >> 4 * pair & 0x000f000f) | 0x43004300 : widen_int8(word, pair);
        return multiply_pairs(add_pairs(numbers, scaling.shift), scaling.factor);
    } else {
        // With its exponent in BF16's lowest bits, a float is too small by a power of two that the factor holds.
        u32 top = CODE == FP4 ? word << (12 - 4 * pair) : __byte_perm(word, 0, 0x1404 + 0x2020 * pair);
        u32 size = CODE == FP4 ? (top & 0x70007000) >> 6 : (top & 0x7f007f00) >> 4;
        return multiply_pairs((top & 0x80008000) | size, scaling.factor);
    }
}
