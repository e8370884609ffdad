// What a kernel that was built for the host asks of the simulator.
#pragma once

namespace sim {

struct Index { unsigned x, y, z; };
struct Words { unsigned at[4]; };
struct Floats { float at[4]; };
enum Access { READ, WRITE, ATOMIC };

struct Export {
    const char* file;
    const char* name;
    void (*run)();
    // Each parameter's size, or POINTER, and then a zero.
    const int* parameters;
    Export* next;
};
constexpr int POINTER = -1;

bool announce(Export* kernel);
void parameter(void* to, unsigned index);
void bound_threads(unsigned most, unsigned blocks = 0);

// These are constant for a thread, which has a stack of its own.
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] Index block_size();
[[gnu::const]] Index grid_size();
[[gnu::const]] void* dynamic_shared();
void* static_shared(const void* declaration, unsigned bytes);

// Checks the bounds, the alignment and, in shared memory, the other threads' accesses.
void touch(const void* at, unsigned bytes, Access access);

void await_earlier();
void prefetch(const void* from, unsigned bytes);

void sync_block(int line);
void sync_warp(int line);
unsigned ballot(bool vote, int line);
unsigned shuffle(unsigned word, unsigned from);
Words load_matrices(const void* row, bool transposed, int line);
Floats mma(Floats d, Words a, unsigned b0, unsigned b1, int line);

void copy_async(void* to, const void* from, unsigned bytes, bool real);
void commit_copies();
void wait_copies(unsigned pending);

unsigned short narrow_f16(float value);
float widen_f16(unsigned short bits);

}
