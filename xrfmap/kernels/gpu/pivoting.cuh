// Lawson and Hanson's active-set method on a swept tableau, by one block of THREADS threads.
// cpu/_pivoting.py explains the tableau.

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr int WARPS = THREADS / 32;

constexpr double DEPENDENT = 1e-11;
constexpr double FREE = -0.5;
constexpr double GRADIENT_TOLERANCE = 1e-12;
constexpr int PIVOTS_PER_COLUMN = 20;

// The block's scratch memory: shared where the card has enough, otherwise a slice of `spill`.
__device__ __forceinline__ char* workspace(char* spill, int64 bytes) {
#if SHARED
    extern __shared__ float4 dynamic_memory[];
    return reinterpret_cast<char*>(dynamic_memory);
#else
    return spill + blockIdx.x * bytes;
#endif
}

// Tells the compiler that the lanes of a warp agree, which spares it their bookkeeping.
__device__ __forceinline__ int warp_index() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

template <typename Number>
__device__ __forceinline__ Number warp_sum(Number value) {
    for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, offset);
    return value;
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

// Gives every thread the sum, and synchronises the block.
__device__ __forceinline__ float block_sum(float value) {
    __shared__ float parts[WARPS];
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < WARPS; ++warp) total += parts[warp];
    __syncthreads();
    return total;
}

// For up to STRIDE columns, an even number. Its memory starts on 16 bytes.
struct Tableau {
    static constexpr int DOUBLES = (STRIDE + 3) * STRIDE + 2;
    static constexpr bool SMALL = STRIDE <= 64;

    double* cells;
    int size;

    __device__ __forceinline__ double& at(int row, int column) const {
        return cells[row * STRIDE + column];
    }
    // A sweep takes lead(row) * factor(column) off each cell.
    __device__ __forceinline__ double& factor(int column) const { return at(STRIDE + 1, column); }
    __device__ __forceinline__ double& lead(int row) const { return at(STRIDE + 2, row); }

    // By one warp: calls use(j) for each j below `size`.
    template <typename Use>
    __device__ __forceinline__ void each_column(Use use) const {
#pragma unroll(SMALL ? 2 : 1)
        for (int first = 0; first < STRIDE; first += 32)
            if (first + int(threadIdx.x) < size) use(first + int(threadIdx.x));
    }

    // By one warp: sets up the sweep of a column whose diagonal is `diagonal`, out if it is free
    // and otherwise in. Its row and column are cleared, so that they need no rule of their own.
    __device__ __forceinline__ void aim(int pivot, double diagonal) const {
        const double inverse = 1 / diagonal, sign = diagonal < FREE ? -1.0 : 1.0;
        __syncwarp();
        each_column([&](int j) {
            const double value = j == pivot ? -sign : at(pivot, j);
            lead(j) = value;
            factor(j) = value * inverse;
            at(pivot, j) = at(j, pivot) = 0;
        });
        if (threadIdx.x == 0) {
            lead(size) = at(size, pivot);
            at(size, pivot) = 0;
        }
    }

    // A thread keeps to two neighbouring columns. The caller synchronises on both sides.
    __device__ __forceinline__ void sweep() const {
        constexpr int ACROSS = STRIDE / 2 < THREADS ? STRIDE / 2 : THREADS, DOWN = THREADS / ACROSS;
        const int first_row = threadIdx.x / ACROSS;
        if (first_row >= DOWN) return;
#pragma unroll 1
        for (int first = 0; first < STRIDE; first += 2 * ACROSS) {
            const int column = first + threadIdx.x % ACROSS * 2;
            if (column >= size) break;
            const double2 by = reinterpret_cast<double2&>(factor(column));
#pragma unroll(SMALL ? 65 : 4)
            for (int top = 0; top <= STRIDE; top += DOWN) {
                const int row = top + first_row;
                if (row > size) continue;
                double2 pair = reinterpret_cast<double2&>(at(row, column));
                pair.x -= lead(row) * by.x;
                pair.y -= lead(row) * by.y;
                reinterpret_cast<double2&>(at(row, column)) = pair;
            }
        }
    }

    // By one warp: moves x and aims the next sweep, or returns false at the optimum.
    __device__ __forceinline__ bool choose(double* x, double tolerance) const {
        // Positive doubles sort as their bits do. A column that must leave outranks all others,
        // and the lowest bits carry the column.
        constexpr uint64 LEAVES = 1ull << 63, COLUMN = 0xffff;
        uint64 best = 0;
        each_column([&](int j) {
            const double value = at(size, j), diagonal = at(j, j);
            uint64 key = 0;
            if (diagonal < FREE && value < 0) key = LEAVES | __double_as_longlong(1 - value / x[j]);
            if (diagonal > DEPENDENT && value > tolerance) key = __double_as_longlong(value);
            if (key) key = (key | COLUMN) - j;
            best = key > best ? key : best;
        });
        best = warp_max(best);
        const int pivot = best ? int(COLUMN - (best & COLUMN)) : -1;
        const double step = best & LEAVES ? x[pivot] / (x[pivot] - at(size, pivot)) : 1.0;
        __syncwarp();
        each_column([&](int j) {
            const double moved = x[j] + step * (at(size, j) - x[j]);
            x[j] = at(j, j) < FREE && moved > 0 && j != pivot ? moved : 0.0;
        });
        if (best) aim(pivot, at(pivot, pivot));
        return best;
    }

    // Moves x to the minimum of x'Gx / 2 - b'x over x >= 0, from 0 if the tableau is `fresh`.
    // Synchronises before and after.
    __device__ __forceinline__ void solve(double* x, bool fresh) const {
        __syncthreads();
        double tolerance = 0;
        if (threadIdx.x < 32) {
            each_column([&](int j) {
                if (fresh) x[j] = 0;
                if (at(size, j) > tolerance) tolerance = at(size, j);
            });
            const uint64 largest = warp_max(__double_as_longlong(tolerance));
            tolerance = __longlong_as_double(largest) * GRADIENT_TOLERANCE;
        }
        for (int turn = 0; turn < PIVOTS_PER_COLUMN * size; ++turn) {
            if (!__syncthreads_or(threadIdx.x < 32 && choose(x, tolerance))) break;
            sweep();
            __syncthreads();
        }
    }
};
