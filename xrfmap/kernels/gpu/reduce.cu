// Reductions of a C-contiguous matrix of T along AXIS, with sums accumulated in SUM.
//
// A block is WARP threads wide, and x always runs along a row so that reads coalesce. The threads
// that share one result are its lanes: they lie along x for AXIS 1 and along y for AXIS 0.
//
// check: T=uint32 SUM=int64 AXIS=0
// check: T=int8 SUM=float64 AXIS=1
// check: T=uint64 SUM=uint64 AXIS=1
// check: T=float32 SUM=float64 AXIS=0

constexpr int WARP = 32;
constexpr int MOST_THREADS = 1024;
constexpr int IN_FLIGHT = 8;  // loads that a thread issues before it waits for the first

enum Keep : int64 { ALL, BY_ROW, BY_VALUE };
enum Kind : int64 { MIN, MAX, ABSMAX };

struct Matrix {
    const T* values;
    int64 rows, columns;
    const bool* keep;
    Keep keeping;
};

__device__ int64 result_index() {
    return AXIS ? int64(blockIdx.x) * blockDim.y + threadIdx.y
                : int64(blockIdx.x) * WARP + threadIdx.x;
}

// Folds one row or column into `tally`. True in the one thread that then holds the result.
template <class Tally>
__device__ bool reduce(Matrix matrix, Tally& tally) {
    const int64 result = result_index();
    const int lane = AXIS ? threadIdx.x : threadIdx.y;
    const int lanes = AXIS ? WARP : blockDim.y;
    const bool inside = result < (AXIS ? matrix.rows : matrix.columns);
    const int64 length = inside ? (AXIS ? matrix.columns : matrix.rows) : 0;
    const int64 first = AXIS ? result * matrix.columns : result;
    const int64 stride = AXIS ? 1 : matrix.columns;

    for (int64 start = lane; start < length; start += IN_FLIGHT * lanes) {
        T values[IN_FLIGHT];
        bool kept[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const int64 step = start + i * lanes, at = first + step * stride;
            kept[i] = step < length;
            values[i] = kept[i] ? matrix.values[at] : T(0);
            if (kept[i] && matrix.keeping != ALL)
                kept[i] = matrix.keep[matrix.keeping == BY_VALUE ? at : AXIS ? result : step];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (kept[i]) tally.add(values[i], start + i * lanes);
    }

    __shared__ Tally tallies[MOST_THREADS];
    const int self = threadIdx.y * WARP + threadIdx.x;
    for (int half = lanes / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) tallies[self] = tally;
        __syncthreads();
        if (lane < half) tally.merge(tallies[self + half * (AXIS ? 1 : WARP)]);
    }
    return inside && lane == 0;
}

struct Sum {
    SUM total;
    __device__ void add(T value, int64) { total += SUM(value); }
    __device__ void merge(Sum other) { total += other.total; }
};

struct Squares {
    double centre, total;
    __device__ void add(T value, int64) { total += (value - centre) * (value - centre); }
    __device__ void merge(Squares other) { total += other.total; }
};

struct Extreme {
    Kind kind;
    int64 index;
    T best;

    // The most negative integer has no positive twin, so magnitudes are compared below zero.
    static __device__ T below_zero(T value) { return value > T(0) ? T(-value) : value; }
    __device__ bool beats(T a, T b) const {
        return kind == MIN ? a < b : kind == MAX ? a > b : below_zero(a) < below_zero(b);
    }
    __device__ void add(T value, int64 at) {
        if (index < 0 || beats(value, best)) best = value, index = at;
    }
    __device__ void merge(Extreme other) {
        if (other.index < 0) return;
        if (index < 0 || beats(other.best, best) || (other.index < index && !beats(best, other.best)))
            *this = other;
    }
};

struct Finite {
    bool all;
    __device__ void add(T value, int64) { all &= value - value == T(0); }
    __device__ void merge(Finite other) { all &= other.all; }
};

#define KERNEL extern "C" __global__ __launch_bounds__(MOST_THREADS) void
#define MATRIX const T* values, int64 rows, int64 columns, const bool* keep, Keep keeping

KERNEL sums(MATRIX, SUM* total) {
    Sum tally{};
    if (reduce({values, rows, columns, keep, keeping}, tally)) total[result_index()] = tally.total;
}

KERNEL squared_deviations(MATRIX, const double* centres, double* total) {
    Squares tally{result_index() < (AXIS ? rows : columns) ? centres[result_index()] : 0.0, 0.0};
    if (reduce({values, rows, columns, keep, keeping}, tally)) total[result_index()] = tally.total;
}

KERNEL extremes(MATRIX, Kind kind, T* best, int64* index) {
    Extreme tally{kind, -1, T(0)};
    if (reduce({values, rows, columns, keep, keeping}, tally))
        best[result_index()] = tally.best, index[result_index()] = tally.index;
}

KERNEL all_finite(MATRIX, bool* finite) {
    Finite tally{true};
    if (reduce({values, rows, columns, keep, keeping}, tally)) finite[result_index()] = tally.all;
}

// One warp for each row.
KERNEL window_sums(MATRIX, const int64* windows, int64 count, SUM* total) {
    const int64 row = int64(blockIdx.x) * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    for (int64 window = 0; window < count; ++window) {
        SUM sum = 0;
        for (int64 at = windows[2 * window] + threadIdx.x; at < windows[2 * window + 1]; at += WARP)
            sum += SUM(values[row * columns + at]);
        for (int half = WARP / 2; half > 0; half /= 2) sum += __shfl_down_sync(~0u, sum, half);
        if (threadIdx.x == 0) total[window * rows + row] = sum;
    }
}
