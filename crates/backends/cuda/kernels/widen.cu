// Writes a matrix of narrow weights out in BF16, for cuBLASLt to multiply.
#include "weights.cuh"

// The grid is rows by stretches of pieces. Each word of a piece has the same two of every eight columns.
template <class W> KERNEL(256) widen_matrix(const u8* weights, const float* scales, bf16* to, Lines lines) {
    constexpr u32 VALUES = sizeof(Piece) * 8 / Bits<W>::COUNT;
    u32 row = blockIdx.x, piece = blockIdx.y * blockDim.x + threadIdx.x, first = piece * VALUES;
    if (first >= lines.depth) return;
    const u8* line = weights + u64(row) * lines.bytes;
    Piece codes = stream_piece(line + piece * sizeof(Piece));
    float factor = row_factor<W>(weights, scales, lines, row);
    UNROLL for (u32 run = 0; run < VALUES / RUN; run++) {
        Scaling scaling = scaling_of<W>(line, lines, lines.group_of(first + run / 2 * 2 * RUN));
        Piece pairs;
        UNROLL for (u32 word = 0; word < 4; word++) {
            u32 pair = widen<W>(codes.at[word], run, scaling);
            pairs.at[word] = pack_bf16(low_bf16(pair) * factor, high_bf16(pair) * factor);
        }
        store_piece(to + u64(row) * lines.depth + first + run * RUN, pairs);
    }
}

EXPORT(widen_matrix<u8>) EXPORT(widen_matrix<Uint4>) EXPORT(widen_matrix<Uint8>)
EXPORT(widen_matrix<Fp4>) EXPORT(widen_matrix<Fp8>)
