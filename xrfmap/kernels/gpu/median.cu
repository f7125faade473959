// Median filter with HEIGHT x WIDTH windows over planes of T.
//
// A block copies its pixels and their halo to shared memory, as unsigned keys that sort like the
// values. Each thread then finds the medians of a TILE_Y x TILE_X tile: through the selection
// network in NETWORK if there is one and the block holds no NaN, and else by bisection.
//
// check: T=float32 KEY=uint32 HEIGHT=1 WIDTH=3 TILE_Y=1 TILE_X=1 NETWORK="IN(0,0,0)IN(1,0,1)IN(2,0,2)MIN(3,0,1)MAX(4,0,1)MIN(5,4,2)MAX(6,3,5)OUT(0,6)"
// check: T=int16 KEY=uint32 HEIGHT=31 WIDTH=31 TILE_Y=1 TILE_X=1
// check: T=float64 KEY=uint64 HEIGHT=61 WIDTH=61 TILE_Y=1 TILE_X=1

constexpr int THREADS_X = 32, THREADS_Y = 4;
constexpr int BLOCK_Y = THREADS_Y * TILE_Y, BLOCK_X = THREADS_X * TILE_X;
constexpr int SPAN_Y = BLOCK_Y + HEIGHT - 1, SPAN_X = BLOCK_X + WIDTH - 1;
constexpr bool IS_FLOAT = T(0.5) != T(0), IS_SIGNED = T(-1) < T(0);
constexpr KEY TOP_BIT = KEY(1) << (8 * sizeof(KEY) - 1);
constexpr KEY NAN_KEY = ~KEY(0);

enum Mode : int { NEAREST, REFLECT, MIRROR, CONSTANT };

union Bits {
    T value;
    KEY bits;
};

__device__ KEY key_of(T value) {
    if (!IS_FLOAT) return IS_SIGNED ? KEY(value) ^ TOP_BIT : KEY(value);
    const KEY bits = Bits{value}.bits;
    return value != value ? NAN_KEY : bits & TOP_BIT ? ~bits : bits | TOP_BIT;
}

__device__ T value_of(KEY key) {
    if (!IS_FLOAT) return T(IS_SIGNED ? key ^ TOP_BIT : key);
    Bits both;
    both.bits = key & TOP_BIT ? key ^ TOP_BIT : ~key;
    return both.value;
}

// The index that stands for `at` on an axis of `length`; -1 for the constant.
__device__ __noinline__ int extended(int at, int length, Mode mode) {
    if (at >= 0 && at < length) return at;
    if (mode == CONSTANT) return -1;
    if (mode == NEAREST || length == 1) return at < 0 ? 0 : length - 1;
    const int period = mode == REFLECT ? 2 * length : 2 * length - 2;
    at = (at % period + period) % period;
    return at < length ? at : period - at - (mode == REFLECT);
}

template <class Visit>
__device__ __forceinline__ void each_key(const KEY* window, Visit visit) {
#pragma unroll 1
    for (int y = 0; y < HEIGHT; ++y)
#pragma unroll
        for (int x = 0; x < WIDTH; ++x) visit(window[y * SPAN_X + x]);
}

__device__ T median_by_bisection(const KEY* window) {
    KEY low = NAN_KEY, high = 0;
    int count = 0;
    each_key(window, [&](KEY key) {
        if (!IS_FLOAT || key != NAN_KEY) low = min(low, key), high = max(high, key), ++count;
    });
    if (count == 0) return value_of(NAN_KEY);

    // Seek a threshold with exactly `wanted` keys at or below it. With ties there may be none,
    // and the search ends on the tied key.
    const int wanted = (count + 1) / 2;
    int reached = count;
    while (low < high && reached != wanted) {
        const KEY middle = low + (high - low) / 2;
        int found = 0;
        each_key(window, [&](KEY key) { found += key <= middle; });
        if (found < wanted) low = middle + 1;
        else high = middle, reached = found;
    }
    KEY lower = 0, upper = NAN_KEY;
    each_key(window, [&](KEY key) {
        if (key <= high) lower = max(lower, key);
        else upper = min(upper, key);
    });
    if (count % 2) return value_of(lower);
    return (value_of(lower) + value_of(reached > wanted ? lower : upper)) / T(2);
}

extern "C" __global__ __launch_bounds__(THREADS_X * THREADS_Y) void median(
    const T* __restrict__ planes, int ny, int nx, int core_y, int core_x, int out_ny, int out_nx,
    Mode mode, T outside, T* __restrict__ out) {
    const unsigned across = (out_nx + BLOCK_X - 1) / BLOCK_X, down = (out_ny + BLOCK_Y - 1) / BLOCK_Y;
    const int block_x = blockIdx.x % across * BLOCK_X, block_y = blockIdx.x / across % down * BLOCK_Y;
    const int64 plane = blockIdx.x / across / down;
    planes += plane * ny * nx;
    out += plane * out_ny * out_nx;

    __shared__ KEY keys[SPAN_Y * SPAN_X];
    const int top = core_y + block_y - HEIGHT / 2, left = core_x + block_x - WIDTH / 2;
    const int thread = threadIdx.y * THREADS_X + threadIdx.x;
    bool has_nan = false;
    const auto store = [&](int at, T value) { keys[at] = key_of(value), has_nan |= value != value; };
    if (top >= 0 && left >= 0 && top + SPAN_Y <= ny && left + SPAN_X <= nx) {
        const T* corner = planes + int64(top) * nx + left;
#pragma unroll
        for (int first = 0; first < SPAN_Y * SPAN_X; first += THREADS_X * THREADS_Y) {
            const unsigned at = min(first + thread, SPAN_Y * SPAN_X - 1);
            store(at, corner[int64(at / SPAN_X) * nx + at % SPAN_X]);
        }
    } else {
        for (int at = thread; at < SPAN_Y * SPAN_X; at += THREADS_X * THREADS_Y) {
            const int y = extended(top + at / SPAN_X, ny, mode);
            const int x = extended(left + at % SPAN_X, nx, mode);
            store(at, min(y, x) < 0 ? outside : planes[int64(y) * nx + x]);
        }
    }
    has_nan = __syncthreads_or(has_nan);

    const KEY* windows = keys + threadIdx.y * TILE_Y * SPAN_X + threadIdx.x * TILE_X;
    const int y0 = block_y + threadIdx.y * TILE_Y, x0 = block_x + threadIdx.x * TILE_X;
    const auto is_wanted = [&](int pixel) {
        return y0 + pixel / TILE_X < out_ny && x0 + pixel % TILE_X < out_nx;
    };
    const auto write = [&](int pixel, T value) {
        out[int64(y0 + pixel / TILE_X) * out_nx + x0 + pixel % TILE_X] = value;
    };
#ifdef NETWORK
#define IN(to, y, x) const KEY v##to = windows[y * SPAN_X + x];
#define MIN(to, a, b) const KEY v##to = min(v##a, v##b);
#define MAX(to, a, b) const KEY v##to = max(v##a, v##b);
#define OUT(pixel, from) if (is_wanted(pixel)) write(pixel, value_of(v##from));
    if (!has_nan) {
        NETWORK
        return;
    }
#endif
#pragma unroll 1
    for (int pixel = 0; pixel < TILE_Y * TILE_X; ++pixel)
        if (is_wanted(pixel))
            write(pixel, median_by_bisection(windows + pixel / TILE_X * SPAN_X + pixel % TILE_X));
}
