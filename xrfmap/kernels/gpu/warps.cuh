// A block of THREADS threads fits PIXELS pixels at a time. All its warps share the work on the
// channels, so that each value of a column is read once for all the pixels. Then each pixel's
// small system of equations is solved by one warp.

constexpr int PIXELS = 4, WARPS = THREADS / 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

// One number for each pixel, read and written as a whole.
struct alignas(16) ByPixel {
    float of[PIXELS];
};

// The block's scratch memory: shared where the card has enough, otherwise a slice of `spill`.
template <typename Scratch>
__device__ __forceinline__ Scratch& workspace(char* spill) {
    static_assert(sizeof(Scratch) <= WORKSPACE_BYTES);
#if SHARED
    extern __shared__ float4 dynamic_memory[];
    return *reinterpret_cast<Scratch*>(dynamic_memory);
#else
    return *reinterpret_cast<Scratch*>(spill + int64(blockIdx.x) * WORKSPACE_BYTES);
#endif
}

// Calls fit(first pixel) for this block's pixels. Only blocks that spill are too few for one turn
// each, and the others are better off without a loop for the compiler to hoist values out of.
template <typename Fit>
__device__ __forceinline__ void each_turn(int64 pixels, Fit fit) {
    int64 first = int64(blockIdx.x) * PIXELS;
    do fit(first);
    while (!SHARED && (first += gridDim.x * PIXELS) < pixels);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that the lanes of a warp agree, which spares it their bookkeeping.
__device__ __forceinline__ int warp_index() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

// The sum over the lanes whose numbers differ only in the bits from `lowest` to `highest`.
template <typename Number>
__device__ __forceinline__ Number warp_sum(Number value, int lowest = 1, int highest = 16) {
#pragma unroll
    for (int bit = highest; bit >= lowest; bit /= 2)
        value += __shfl_xor_sync(WHOLE_WARP, value, bit);
    return value;
}

// Two sums for one shuffle: of `first` in the lane without `bit`, of `second` in the lane with it.
template <typename Number>
__device__ __forceinline__ Number paired_sums(Number first, Number second, int bit) {
    const bool upper = threadIdx.x & bit;
    return (upper ? second : first) + __shfl_xor_sync(WHOLE_WARP, upper ? first : second, bit);
}

// Sums over eight neighbouring lanes, of which 2p and 2p + 1 get that of pixel p.
template <typename Number>
__device__ __forceinline__ Number sums_of_eight(const Number (&values)[PIXELS]) {
    const Number even = paired_sums(values[0], values[2], 4);
    const Number odd = paired_sums(values[1], values[3], 4);
    return warp_sum(paired_sums(even, odd, 2), 1, 1);
}

__device__ __forceinline__ uint64 warp_max(uint64 value) {
#if __CUDA_ARCH__ >= 800
    const unsigned high = __reduce_max_sync(WHOLE_WARP, unsigned(value >> 32));
    const unsigned low = __reduce_max_sync(WHOLE_WARP, value >> 32 == high ? unsigned(value) : 0u);
    return uint64(high) << 32 | low;
#else
    for (int offset = 16; offset; offset /= 2) {
        const uint64 other = __shfl_xor_sync(WHOLE_WARP, value, offset);
        value = other > value ? other : value;
    }
    return value;
#endif
}

// By one warp: calls use(j) for each j below STRIDE, the padded number of columns.
template <typename Use>
__device__ __forceinline__ void each_column(Use use) {
    constexpr int UNROLLED = STRIDE <= 64 ? 2 : 1;
#pragma unroll UNROLLED
    for (int first = 0; first < STRIDE; first += 32)
        if (first + lane_index() < STRIDE) use(first + lane_index());
}
