// Median filter with HEIGHT x WIDTH windows over planes of T.
//
// Values become unsigned keys that sort like them. Each thread finds TILE_Y x TILE_X medians:
// through the selection network in NETWORK if there is one and the block holds no NaN, and else
// bit by bit, counting a row of the window in one instruction.
//
// check: T=float32 KEY=uint32 HEIGHT=1 WIDTH=3 TILE_Y=1 TILE_X=1 NETWORK="IN(0,0,0)IN(1,0,1)IN(2,0,2)MIN(3,0,1)MAX(4,0,1)MIN(5,4,2)MAX(6,3,5)OUT(0,6)"
// check: T=int16 KEY=uint32 HEIGHT=31 WIDTH=31 TILE_Y=1 TILE_X=1
// check: T=float64 KEY=uint64 HEIGHT=61 WIDTH=61 TILE_Y=1 TILE_X=1

constexpr int THREADS_X = 32, THREADS_Y = 4;
constexpr int BLOCK_Y = THREADS_Y * TILE_Y, BLOCK_X = THREADS_X * TILE_X;
constexpr int SPAN_Y = BLOCK_Y + HEIGHT - 1, SPAN_X = BLOCK_X + WIDTH - 1;
constexpr bool IS_FLOAT = T(0.5) != T(0), IS_SIGNED = T(-1) < T(0);
constexpr int BITS = 8 * sizeof(T);
constexpr KEY TOP_BIT = KEY(1) << (BITS - 1);
constexpr KEY NAN_KEY = ~KEY(0);

enum Mode : int { NEAREST, REFLECT, MIRROR, CONSTANT };

union Bits {
    T value;
    KEY bits;
};

__device__ KEY key_of(T value) {
    if (!IS_FLOAT) return IS_SIGNED ? KEY(value) + TOP_BIT : KEY(value);
    const KEY bits = Bits{value}.bits;
    return value != value ? NAN_KEY : bits & TOP_BIT ? ~bits : bits | TOP_BIT;
}

__device__ T value_of(KEY key) {
    if (!IS_FLOAT) return T(IS_SIGNED ? key - TOP_BIT : key);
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

// The words in a row of a window's bits, and in a row of the block's.
constexpr int WINDOW_WORDS = (WIDTH + 31) / 32, WORDS = TILE_X + WINDOW_WORDS;

// One row of the block's pixels. Bit x of `planes[b]` is bit b of the key in column x.
struct alignas(8) Sliced {
    unsigned planes[BITS][WORDS];

    // By a warp that holds the keys of 32 neighbouring pixels: a transposition of bits.
    __device__ void set(int word, KEY key) {
#pragma unroll
        for (int first = 0; first < BITS; first += 32) {
            unsigned bits = key >> first, lower = 0xffff;
#pragma unroll
            for (int half = 16; half; half /= 2, lower ^= lower << half) {
                const unsigned other = __shfl_xor_sync(~0u, bits, half);
                bits = threadIdx.x & half ? (bits & ~lower) | (other >> half & lower)
                                          : (bits & lower) | (other << half & ~lower);
            }
            if (threadIdx.x < BITS) planes[first + threadIdx.x][word] = bits;
        }
    }
};

// The pixels of a window that may still be the one sought. It starts at this lane's bit of `word`.
struct Candidates {
    static constexpr int COUNT = HEIGHT * WINDOW_WORDS;
    const Sliced* rows;
    int word;
    unsigned left[COUNT];

    __device__ __forceinline__ Candidates(const Sliced* rows, int word) : rows(rows), word(word) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            left[i] = (i + 1) % WINDOW_WORDS ? ~0u : (1u << WIDTH % 32) - 1;
    }

    __device__ __forceinline__ unsigned ones(int bit, int i) const {
        const unsigned* words = rows[i / WINDOW_WORDS].planes[bit] + word + i % WINDOW_WORDS;
        return __funnelshift_r(words[0], words[1], threadIdx.x);
    }

    // The key that has `rank` keys before it.
    __device__ __forceinline__ KEY select(int rank) {
        KEY key = 0;
#pragma unroll 1
        for (int bit = BITS - 1; bit >= 0; --bit) {
            int zeros = 0;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) zeros += __popc(left[i] & ~ones(bit, i));
            const bool is_one = rank >= zeros;
            rank -= is_one ? zeros : 0, key = 2 * key + is_one;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) left[i] &= ones(bit, i) ^ (is_one - 1u);
        }
        return key;
    }

    __device__ __forceinline__ int count_nan() {
        int count = 0;
#pragma unroll 1
        for (int bit = 0; bit < BITS; ++bit)
#pragma unroll
            for (int i = 0; i < COUNT; ++i) left[i] &= ones(bit, i);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) count += __popc(left[i]);
        return count;
    }
};

__device__ __forceinline__ T median_by_bits(const Sliced* rows, int word, bool has_nan) {
    const int count = HEIGHT * WIDTH - (has_nan ? Candidates(rows, word).count_nan() : 0);
    T lower = 0, upper = 0;
#pragma unroll 1
    for (int rank = (count - 1) / 2; rank <= count / 2; ++rank)
        lower = upper, upper = value_of(Candidates(rows, word).select(rank));
    return count % 2 ? upper : (lower + upper) / T(2);
}

// The smallest windows wait for memory, so the path for NaN may not cost them resident blocks.
constexpr bool IS_TINY = HEIGHT * WIDTH * sizeof(KEY) <= 36;
constexpr int THREADS = THREADS_X * THREADS_Y;
constexpr int RESIDENT_BLOCKS = IS_TINY && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900) ? 16 : 0;

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void median(
    const T* __restrict__ planes, int ny, int nx, int core_y, int core_x, int out_ny, int out_nx,
    Mode mode, T outside, T* __restrict__ out) {
    const unsigned across = (out_nx + BLOCK_X - 1) / BLOCK_X,
                   down = (out_ny + BLOCK_Y - 1) / BLOCK_Y;
    const int block_x = blockIdx.x % across * BLOCK_X,
              block_y = blockIdx.x / across % down * BLOCK_Y;
    const int64 plane = blockIdx.x / across / down;
    planes += plane * ny * nx;
    out += plane * out_ny * out_nx;

    __shared__ union {
        Sliced rows[SPAN_Y];
#ifdef NETWORK
        KEY keys[SPAN_Y * SPAN_X];
#endif
    } shared;
    const int top = core_y + block_y - HEIGHT / 2, left = core_x + block_x - WIDTH / 2;
    const int first_row = threadIdx.y * TILE_Y;
    bool has_nan = false;
    const auto key = [&](T value) { return has_nan |= value != value, key_of(value); };
    const auto key_at = [&](int y, int x) {
        return key(min(y, x) < 0 ? outside : planes[int64(y) * nx + x]);
    };
    const auto write = [&](int row, int column, T value) {
        const int y = block_y + first_row + row, x = block_x + column;
        if (y < out_ny && x < out_nx) out[int64(y) * out_nx + x] = value;
    };

#ifdef NETWORK
    const int thread = threadIdx.y * THREADS_X + threadIdx.x;
    if (top >= 0 && left >= 0 && top + SPAN_Y <= ny && left + SPAN_X <= nx) {
        const T* corner = planes + int64(top) * nx + left;
#pragma unroll
        for (int first = 0; first < SPAN_Y * SPAN_X; first += THREADS) {
            const unsigned at = min(first + thread, SPAN_Y * SPAN_X - 1);
            shared.keys[at] = key(corner[int64(at / SPAN_X) * nx + at % SPAN_X]);
        }
    } else {
        for (int at = thread; at < SPAN_Y * SPAN_X; at += THREADS)
            shared.keys[at] = key_at(
                extended(top + at / SPAN_X, ny, mode), extended(left + at % SPAN_X, nx, mode));
    }
    if (!__syncthreads_or(has_nan) || !IS_FLOAT) {
        const KEY* windows = shared.keys + first_row * SPAN_X + threadIdx.x * TILE_X;
#define IN(to, y, x) const KEY v##to = windows[y * SPAN_X + x];
#define MIN(to, a, b) const KEY v##to = min(v##a, v##b);
#define MAX(to, a, b) const KEY v##to = max(v##a, v##b);
#define OUT(pixel, from) \
    write(pixel / TILE_X, threadIdx.x * TILE_X + pixel % TILE_X, value_of(v##from));
        NETWORK
        return;
    }
#endif

#pragma unroll 1
    for (int word = 0; word < WORDS; ++word) {
        const int x = extended(left + min(32 * word + int(threadIdx.x), SPAN_X - 1), nx, mode);
#pragma unroll 1
        for (int row = threadIdx.y; row < SPAN_Y; row += THREADS_Y)
            shared.rows[row].set(word, key_at(extended(top + row, ny, mode), x));
    }
    has_nan = __syncthreads_or(has_nan) && IS_FLOAT;
#pragma unroll 1
    for (int pixel = 0; pixel < TILE_Y * TILE_X; ++pixel) {
        const int row = pixel / TILE_X, word = pixel % TILE_X;
        const T found = median_by_bits(shared.rows + first_row + row, word, has_nan);
        write(row, 32 * word + threadIdx.x, found);
    }
}
