// The warp as the decoder sees it. Nothing else in the decoder names a CUDA intrinsic, so the
// tests can put a loop over arrays in this file's place and fuzz the same source on the host.
//
// A plain variable holds the same value in every lane and only a Lanes<T> differs between them.
// Code under EACH_LANE writes no plain variable from outside it and calls no function that takes
// a Lanes<T>. The lanes therefore meet at every exchange, whatever the input.

#ifdef __CUDACC__

constexpr int WARP = 32;
constexpr uint32 ALL_LANES = ~0u;

#define EACH_LANE if (const int lane = threadIdx.x; true)
#define DEVICE __device__ __forceinline__

template <class T>
struct Lanes {
    T own;
    DEVICE T& operator[](int) { return own; }
    DEVICE T operator[](int) const { return own; }
};

// Makes what the lanes wrote to memory visible to one another.
DEVICE void synchronise() { __syncwarp(); }

DEVICE uint32 ballot(Lanes<bool> holds) { return __ballot_sync(ALL_LANES, holds.own); }

DEVICE int of_lane(Lanes<int> values, int source) {
    return __shfl_sync(ALL_LANES, values.own, source);
}

DEVICE Lanes<int> gather(Lanes<int> values, Lanes<int> sources) {
    return {__shfl_sync(ALL_LANES, values.own, sources.own)};
}

// For each lane, the mask of the lanes with the same value.
DEVICE Lanes<uint32> peers(Lanes<int> values) { return {__match_any_sync(ALL_LANES, values.own)}; }

// Each lane's value plus those of the lanes before it.
DEVICE Lanes<int> running_sum(Lanes<int> values) {
#pragma unroll
    for (int reach = 1; reach < WARP; reach *= 2)
        asm volatile(
            "{ .reg .s32 before; .reg .pred exists;"
            "  shfl.sync.up.b32 before|exists, %0, %1, 0, -1;"
            "  @exists add.s32 %0, %0, before; }"
            : "+r"(values.own)
            : "r"(reach));
    return values;
}

// The mask with bit places[lane] set for each lane whose place is from 0 to 31.
DEVICE uint32 mask_of(Lanes<int> places) {
    uint32 mask;
    asm("shl.b32 %0, 1, %1;" : "=r"(mask) : "r"(places.own));  // 0 where C++ is undefined
#if __CUDA_ARCH__ >= 800
    return __reduce_or_sync(ALL_LANES, mask);
#else
    for (int reach = 1; reach < WARP; reach *= 2) mask |= __shfl_xor_sync(ALL_LANES, mask, reach);
    return mask;
#endif
}

DEVICE int count_ones(uint32 bits) { return __popc(bits); }

// -1 if there is none.
DEVICE int lowest_one(uint32 bits) { return __ffs(bits) - 1; }

DEVICE uint32 reversed(uint32 bits) { return __brev(bits); }

// The 32 bits of high:low from bit `shift` % 32 on.
DEVICE uint32 funnel(uint32 low, uint32 high, uint32 shift) {
    return __funnelshift_r(low, high, shift);
}

// `sum` plus the dot product of two vectors of four bytes.
DEVICE uint32 dot(uint32 a, uint32 b, uint32 sum) { return __dp4a(a, b, sum); }

DEVICE void increment(int& counter) { atomicAdd(&counter, 1); }

#endif
