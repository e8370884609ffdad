// Writes rows of narrow weights out in BF16: a matrix for cuBLASLt to multiply, or the embeddings of a step's tokens.
#include "lossless.cuh"
#include "planar.cuh"
#include "step.cuh"

// Each of these writes the first `width` columns of one row, on a whole block.

// Each word of a piece has the same two of every eight columns.
template <class W> DEVICE void widen_packed(const u8* line, const Lines& lines, float factor, bf16* to, u32 width) {
    constexpr u32 VALUES = Bits<W>::COUNT == 8 ? 16 : 32;
    NO_UNROLL for (u32 first = threadIdx.x * VALUES; first < width; first += blockDim.x * VALUES) {
        auto write = [&](u32 run, Piece pairs) {
            UNROLL for (u32& pair : pairs.at) pair = pack_bf16(low_bf16(pair) * factor, high_bf16(pair) * factor);
            u32 column = first + run * RUN;
            if (column < width) write_pairs(to + column, pairs, width - column);
        };
        Piece pairs;
        if constexpr (IsPlanar<W>::VALUE) {
            auto codes = PlanarCodes<W>::of(line, lines, first);
            GroupScale scales[VALUES / 16];
            UNROLL for (u32 i = 0; i < VALUES / 16; i++) scales[i] = group_scale_of<W>(line, lines, first + 16 * i);
            UNROLL for (u32 run = 0; run < VALUES / RUN; run++) {
                UNROLL for (u32 word = 0; word < 4; word++) pairs.at[word] = codes.pair(run, word, scales[run / 2]);
                write(run, pairs);
            }
        } else {
            Piece codes = stream_piece(line + first / 8 * Bits<W>::COUNT);
            UNROLL for (u32 run = 0; run < VALUES / RUN; run++) {
                Scaling scaling = scaling_of<W>(line, lines, lines.group_of(first + run / 2 * 2 * RUN));
                UNROLL for (u32 word = 0; word < 4; word++) pairs.at[word] = widen<W>(codes.at[word], run, scaling);
                write(run, pairs);
            }
        }
    }
}

DEVICE void widen_lossless(const u8* line, const Lines& lines, LosslessHeader header, const u16* pool, bf16* to,
                           u32 width) {
    NO_UNROLL for (u32 piece = threadIdx.x; piece / 4 * STRETCH < width; piece += blockDim.x) {
        Piece bytes = stream_piece(line + piece * sizeof(Piece));
        Pack<u32, 2> nibbles = load<2>(reinterpret_cast<const u32*>(line + nibbles_at(lines)) + 2 * piece);
        UNROLL for (u32 nth = 0; nth < 2; nth++) {
            u32 column = piece / 4 * STRETCH + (4 * nth + piece % 4) * RUN;
            Piece run = restore_run(bytes, nibbles, nth, header.base);
            if (column + RUN > lines.columns) run = without_padding(run, column, lines);
            if (column < width) write_pairs(to + column, run, width - column);
        }
    }
    if (header.first == header.end) return;
    sync_block();
    if (warp_index() > 0) return;
    u32 lane = lane_index(), passed = 0;
    NO_UNROLL for (u32 first = header.first; first < header.end; first += WARP) {
        u32 escape = first + lane < header.end ? pool[first + lane] : 0, column = escape / 16;
        UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
            u32 before = shuffle(column, lane - distance);
            if (lane >= distance) column += before;
        }
        column += passed;
        passed = shuffle(column, WARP - 1);
        if (escape % 16) to[column].bits = u16(mended(to[column].bits, 0, escape));
    }
}

// A block writes a row of `width`. With `rows`, that is its token's, and the table has `count` tokens from `first` on.
template <class W>
KERNEL(256) widen_rows(const u8* weights, const float* scales, const u16* pool, const Row* rows, const u32* drawn,
                       bf16* to, Lines lines, u32 first, u32 count, u32 width) {
    await_earlier();
    u32 row = first + blockIdx.x;
    to += u64(blockIdx.x) * width;
    if (rows) {
        u32 token = rows[blockIdx.x].token;
        row = (token & LAST_DRAWN ? drawn[token ^ LAST_DRAWN] : token) - first;
    }
    if (rows && row >= count) {
        for (u32 column = threadIdx.x; column < width; column += blockDim.x) to[column] = bf16{0};
        return;
    }
    const u8* line = weights + u64(row) * lines.bytes;
    if constexpr (IsLossless<W>::VALUE) widen_lossless(line, lines, LosslessHeader::of(scales, row), pool, to, width);
    else widen_packed<W>(line, lines, row_factor<W>(weights, scales, lines, row), to, width);
}

EXPORT(widen_rows<u8>) EXPORT(widen_rows<Uint4>) EXPORT(widen_rows<Uint8>) EXPORT(widen_rows<Fp4>)
EXPORT(widen_rows<Fp8>) EXPORT(widen_rows<Planar2>) EXPORT(widen_rows<Planar3>) EXPORT(widen_rows<Planar4>)
EXPORT(widen_rows<Planar5>) EXPORT(widen_rows<Planar6>) EXPORT(widen_rows<Planar8>) EXPORT(widen_rows<PlanarIq4>)
EXPORT(widen_rows<Lossless>)
