// Moves decoded chunks of T to their place in the output, unshuffling and clipping on the way.
//
// A thread takes a group at a time: 16 bytes along the last axis, the one written in sequence.
//
// check: T=uint8
// check: T=uint16
// check: T=uint32
// check: T=uint64

#include "inflate_chunk.cuh"

constexpr int WIDTH = sizeof(T), GROUP = 16 / WIDTH, LAST = RANK - 1;

struct Geometry {
    int64 chunk[RANK], steps[RANK];    // a chunk's shape, and its strides in values
    int64 shape[RANK], strides[RANK];  // the output's, in bytes
};

struct alignas(16) Group {
    T values[GROUP];
};

// One byte of each value of a group.
struct alignas(GROUP) Slice {
    uint8 bytes[GROUP];
};

// The `count` values from `index` on, `step` apart. `plane` is the number of values in a shuffled
// chunk, and 0 in another.
__device__ __forceinline__ Group load(const uint8* chunk, uint32 index, uint32 step, int count,
                                      uint32 plane) {
    Group group = {};
    const bool in_a_row = count == GROUP && step == 1 && index % GROUP == 0 && plane % GROUP == 0;
    if (in_a_row && !plane) return reinterpret_cast<const Group*>(chunk)[index / GROUP];
    if (in_a_row) {
#pragma unroll
        for (int byte = 0; byte < WIDTH; ++byte) {
            const Slice slice = *reinterpret_cast<const Slice*>(chunk + byte * plane + index);
#pragma unroll
            for (int i = 0; i < GROUP; ++i) group.values[i] |= T(slice.bytes[i]) << 8 * byte;
        }
        return group;
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i, index += step) {
        if (i >= count) break;
        if (!plane) group.values[i] = reinterpret_cast<const T*>(chunk)[index];
#pragma unroll
        for (int byte = 0; byte < WIDTH; ++byte)
            if (plane) group.values[i] |= T(chunk[byte * plane + index]) << 8 * byte;
    }
    return group;
}

// blockIdx.x is the chunk, whose `decoded` is aligned. `shuffle` is that filter's bit in `skipped`.
extern "C" __global__ void place(const int64* table, const int32* outcomes, Geometry geometry,
                                 int64 shuffle, uint8* out) {
    const Chunk chunk = chunk_of_block(table);
    if (chunk.at_home || outcomes[blockIdx.x] != DECODED) return;
    uint32 kept[RANK], origin = 0, values = 1, groups = 1;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
        const int64 corner = chunk.corner[axis], first = max(corner, int64(0));
        const int64 stop = min(corner + geometry.chunk[axis], geometry.shape[axis]);
        if (stop <= first) return;
        kept[axis] = stop - first;
        origin += (first - corner) * geometry.steps[axis];
        out += first * geometry.strides[axis];
        values *= geometry.chunk[axis];
        groups *= axis == LAST ? (kept[axis] + GROUP - 1) / GROUP : kept[axis];
    }
    const uint32 across = (kept[LAST] + GROUP - 1) / GROUP, step = geometry.steps[LAST];
    const uint32 plane = shuffle & ~chunk.skipped ? values : 0;
    const int64 stride = geometry.strides[LAST];

    const uint32 share = (groups + gridDim.y - 1) / gridDim.y;
    const uint32 stop = min((blockIdx.y + 1) * share, groups);
    for (uint32 number = blockIdx.y * share + threadIdx.x; number < stop; number += blockDim.x) {
        const uint32 column = number % across * GROUP;
        uint32 rest = number / across, index = origin + column * step;
        uint8* target = out + column * stride;
#pragma unroll
        for (int axis = LAST - 1; axis >= 0; --axis) {
            const bool outermost = axis == 0 || rest < kept[axis];  // which saves a division
            const uint32 above = outermost ? 0 : rest / kept[axis], at = rest - above * kept[axis];
            index += at * uint32(geometry.steps[axis]);
            target += at * geometry.strides[axis];
            rest = above;
        }
        const int count = min(kept[LAST] - column, uint32(GROUP));
        const Group group = load(chunk.decoded, index, step, count, plane);
        if (count == GROUP && stride == WIDTH && uint64(target) % 16 == 0) {
            *reinterpret_cast<Group*>(target) = group;
            continue;
        }
#pragma unroll
        for (int i = 0; i < GROUP; ++i)
            if (i < count) *reinterpret_cast<T*>(target + i * stride) = group.values[i];
    }
}
