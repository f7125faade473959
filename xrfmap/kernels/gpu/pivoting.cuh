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

template <typename Number>
__device__ __forceinline__ Number warp_sum(Number value) {
    for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, offset);
    return value;
}

template <typename Number>
__device__ __forceinline__ Number warp_max(Number value) {
    for (int offset = 16; offset; offset /= 2) {
        const Number other = __shfl_xor_sync(WHOLE_WARP, value, offset);
        value = other > value ? other : value;
    }
    return value;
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

struct Tableau {
    double* cells;  // (size + 1, stride)
    double* lead;   // size + 1: the pivot's row and right-hand side, as they were before a sweep
    int size, stride;

    __device__ __forceinline__ double& at(int row, int column) const {
        return cells[row * stride + column];
    }

    __device__ __forceinline__ void copy_lead(int pivot, int thread, int threads) const {
        for (int j = thread; j <= size; j += threads) lead[j] = j < size ? at(pivot, j) : at(j, pivot);
    }

    // Sweeps the column in `lead` in (sign 1) or out (-1). The caller synchronises on both sides.
    __device__ __forceinline__ void sweep(int pivot, double sign) const {
        const double inverse = 1 / lead[pivot];
        // A thread keeps to one column, so that it needs the lead of that column only once.
        const int across = min(size, THREADS), down = THREADS / across;
        const int first_row = threadIdx.x / across;
        if (first_row >= down) return;
        for (int column = threadIdx.x - first_row * across; column < size; column += across) {
            const bool is_pivot = column == pivot;
            const double factor = is_pivot ? -sign * inverse : lead[column] * inverse;
            for (int row = first_row; row <= size; row += down) {
                const double swept = (is_pivot ? 0.0 : at(row, column)) - lead[row] * factor;
                at(row, column) = row != pivot ? swept : is_pivot ? -inverse : sign * factor;
            }
        }
    }

    // By one warp: moves x, and returns the column to sweep next, or -1 at the optimum.
    __device__ __forceinline__ int choose(double* x, double tolerance) const {
        // Positive doubles sort as their bits do. A column that must leave outranks all others,
        // and the lowest bits carry the column.
        constexpr uint64 LEAVES = 1ull << 63, COLUMN = 0xffff;
        const int lane = threadIdx.x;
        uint64 best = 0;
        for (int j = lane; j < size; j += 32) {
            const double value = at(size, j), diagonal = at(j, j);
            uint64 key = 0;
            if (diagonal < FREE && value < 0) key = LEAVES | __double_as_longlong(1 - value / x[j]);
            if (diagonal > DEPENDENT && value > tolerance) key = __double_as_longlong(value);
            if (key) key = (key | COLUMN) - j;
            best = key > best ? key : best;
        }
        best = warp_max(best);
        const int pivot = best ? int(COLUMN - (best & COLUMN)) : -1;
        const double step = best & LEAVES ? x[pivot] / (x[pivot] - at(size, pivot)) : 1.0;
        __syncwarp();
        for (int j = lane; j < size; j += 32) {
            const double moved = x[j] + step * (at(size, j) - x[j]);
            x[j] = at(j, j) < FREE && moved > 0 && j != pivot ? moved : 0.0;
        }
        if (best) copy_lead(pivot, lane, 32);
        return pivot;
    }

    // Moves x to the minimum of x'Gx / 2 - b'x over x >= 0, from 0 if the tableau is `fresh`.
    // Synchronises before and after.
    __device__ __forceinline__ void solve(double* x, bool fresh) const {
        __shared__ int chosen;
        __syncthreads();
        double tolerance = 0;
        if (threadIdx.x < 32) {
            for (int j = threadIdx.x; j < size; j += 32) {
                if (fresh) x[j] = 0;
                tolerance = fmax(tolerance, at(size, j) * GRADIENT_TOLERANCE);
            }
            tolerance = warp_max(tolerance);
        }
        for (int turn = 0; turn < PIVOTS_PER_COLUMN * size; ++turn) {
            if (threadIdx.x < 32) {
                const int pivot = choose(x, tolerance);
                if (threadIdx.x == 0) chosen = pivot;
            }
            __syncthreads();
            const int pivot = chosen;
            if (pivot < 0) break;
            sweep(pivot, lead[pivot] < FREE ? -1.0 : 1.0);
            __syncthreads();
        }
    }
};
