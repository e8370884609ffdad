// What the lanes of a warp do together, with the layouts that the PTX manual gives.
#include <math.h>
#include <string.h>

#include "machine.h"

namespace sim {
namespace {

void unpack(unsigned pair, float& first, float& second) {
    first = __builtin_bit_cast(float, pair << 16), second = __builtin_bit_cast(float, pair & 0xffff0000u);
}

void multiply(Thread* lanes) {
    float a[16][16], b[16][8], d[16][8] = {};
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned g = lane / 4, c = lane % 4 * 2;
        for (unsigned i = 0; i < 4; i++) {
            float* pair = &a[g + i % 2 * 8][c + i / 2 * 8];
            unpack(lanes[lane].a.at[i], pair[0], pair[1]);
        }
        for (unsigned i = 0; i < 2; i++) unpack(lanes[lane].b[i], b[c + 8 * i][g], b[c + 8 * i + 1][g]);
    }
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned k = 0; k < 16; k++) {
            for (unsigned column = 0; column < 8; column++) d[row][column] += a[row][k] * b[k][column];
        }
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
        for (unsigned i = 0; i < 4; i++) lanes[lane].d.at[i] += d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

void deal_matrices(Thread* lanes, bool transposed) {
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        uint16_t values[8][8];
        for (unsigned row = 0; row < 8; row++) memcpy(values[row], lanes[8 * matrix + row].row, 16);
        for (unsigned lane = 0; lane < LANES; lane++) {
            unsigned g = lane / 4, c = lane % 4 * 2;
            unsigned low = transposed ? values[c][g] : values[g][c];
            unsigned high = transposed ? values[c + 1][g] : values[g][c + 1];
            lanes[lane].a.at[matrix] = low | high << 16;
        }
    }
}

}

void perform(Wait wait, Thread* lanes) {
    unsigned words[LANES], votes = 0;
    switch (wait) {
    case WARP_BARRIER:
        machine->warp_synced[lanes->index / LANES] = ++machine->now;
        break;
    case BALLOT:
        for (unsigned lane = 0; lane < LANES; lane++) votes |= lanes[lane].word << lane;
        for (unsigned lane = 0; lane < LANES; lane++) lanes[lane].word = votes;
        break;
    case SHUFFLE:
        for (unsigned lane = 0; lane < LANES; lane++) words[lane] = lanes[lane].word;
        for (unsigned lane = 0; lane < LANES; lane++) lanes[lane].word = words[lanes[lane].from % LANES];
        break;
    case MMA:
        multiply(lanes);
        break;
    default:
        deal_matrices(lanes, wait == TRANSPOSED);
    }
}

void sync_block(int line) { wait_for(BARRIER, line); }
void sync_warp(int line) { wait_for(WARP_BARRIER, line); }

unsigned ballot(bool vote, int line) {
    Thread& thread = *machine->thread;
    thread.word = vote;
    wait_for(BALLOT, line);
    return thread.word;
}

unsigned shuffle(unsigned word, unsigned from) {
    Thread& thread = *machine->thread;
    thread.word = word, thread.from = from;
    wait_for(SHUFFLE, 0);
    return thread.word;
}

Words load_matrices(const void* row, bool transposed, int line) {
    Thread& thread = *machine->thread;
    if (uintptr_t(row) % 16) fail("gives load_matrices a row that is not aligned to 16 bytes (line %d)", line);
    touch_shared(row, 16, READ, __builtin_return_address(0));
    thread.row = row;
    wait_for(transposed ? TRANSPOSED : MATRICES, line);
    return thread.a;
}

Floats mma(Floats d, Words a, unsigned b0, unsigned b1, int line) {
    Thread& thread = *machine->thread;
    thread.d = d, thread.a = a, thread.b[0] = b0, thread.b[1] = b1;
    wait_for(MMA, line);
    return thread.d;
}

unsigned short narrow_f16(float value) {
    if (value != value) return 0x7fff;
    float size = fminf(fabsf(value), 65536.0f);
    unsigned bits = __builtin_bit_cast(unsigned, size);
    unsigned normal = ((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10);
    return (signbit(value) ? 0x8000 : 0) | (size < 0x1p-14f ? unsigned(rintf(size * 0x1p24f)) : normal);
}

float widen_f16(unsigned short bits) {
    unsigned moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
    bool finite = (bits & 0x7c00) != 0x7c00;
    return finite ? __builtin_bit_cast(float, moved) * 0x1p112f : __builtin_bit_cast(float, moved | 0x7f800000u);
}

}
