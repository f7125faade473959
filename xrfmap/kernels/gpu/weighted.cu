// Signed least squares with fixed weights: a tiled matrix product that converts as it reads.
// A block takes 128 pixels; a thread, 4 of them and WIDE columns of the projection at a time.
// check: T=uint32 WIDE=9
// check: T=float64 WIDE=2

constexpr int PIXELS = 128, STAGE = 32, THREADS = 256, ACROSS = 8, GROUP = ACROSS * WIDE;
// Odd numbers of float4 between neighbouring threads keep them in different banks.
constexpr int QUADS = (WIDE + 3) / 4 | 1;

struct Stage {
    float4 counts[STAGE][PIXELS / 4 + 1];
    float4 factors[STAGE][ACROSS * QUADS + 1];
};

__device__ void prefetch(const T* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// A lane brings one channel, of its warp's share of the pixels and of the columns. Beyond an edge
// it repeats the last, since loads with a condition do not all leave at once.
__device__ void load(
    Stage& stage, const T* __restrict__ spectra, int pixels, int depth,
    const float* __restrict__ projection, int columns, int channels, int start) {
    constexpr int OWN = PIXELS / ACROSS;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int channel = min(start + lane, channels - 1);
    float y[OWN], factor[4 * QUADS] = {};
#pragma unroll
    for (int i = 0; i < OWN; ++i) y[i] = spectra[min(warp * OWN + i, pixels - 1) * depth + channel];
#pragma unroll
    for (int j = 0; j < WIDE; ++j)
        factor[j] = projection[min(warp * WIDE + j, columns - 1) * channels + channel];
#pragma unroll
    for (int j = 0; j < WIDE; ++j) factor[j] *= start + lane < channels;
    // The next stage's middle and end, for which there are no registers left.
    const int ahead = start + 2 * STAGE - 1 - (threadIdx.x < PIXELS ? STAGE / 2 : 0);
    const int pixel = min(int(threadIdx.x % PIXELS), pixels - 1);
    prefetch(spectra + pixel * depth + min(ahead, channels - 1));
#pragma unroll
    for (int i = 0; i < OWN; i += 4)
        stage.counts[lane][(warp * OWN + i) / 4] = make_float4(y[i], y[i + 1], y[i + 2], y[i + 3]);
#pragma unroll
    for (int j = 0; j < WIDE; j += 4)
        stage.factors[lane][warp * QUADS + j / 4] =
            make_float4(factor[j], factor[j + 1], factor[j + 2], factor[j + 3]);
}

// Summing each stage by itself keeps the rounding of a long range small.
__device__ void multiply(const Stage& stage, int across, int down, float (&sums)[WIDE][4]) {
    float own[WIDE][4] = {};
#pragma unroll 8
    for (int step = 0; step < STAGE; ++step) {
        const float4 y = stage.counts[step][down];
#pragma unroll
        for (int j = 0; j < WIDE; ++j) {
            const float4 quad = stage.factors[step][across * QUADS + j / 4];
            const float factors[4] = {quad.x, quad.y, quad.z, quad.w};
            own[j][0] += y.x * factors[j % 4];
            own[j][1] += y.y * factors[j % 4];
            own[j][2] += y.z * factors[j % 4];
            own[j][3] += y.w * factors[j % 4];
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * WIDE; ++i) sums[i / 4][i % 4] += own[i / 4][i % 4];
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fit_weighted(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, float* projected, const float* __restrict__ weights,
    const float* __restrict__ projection, const double* __restrict__ mixing, int channels, int rank,
    int lines) {
    __shared__ Stage stage;
    __shared__ double lengths[PIXELS], fitted_by_second[PIXELS];
    // Shared memory serves a float4 twice as fast if lanes that differ in bit 0 or 1 share it.
    const int lane = threadIdx.x % 32, across = (lane >> 1 & 1) | (lane >> 2 & 6);
    const int down = threadIdx.x / 32 * 4 + ((lane & 1) | (lane >> 1 & 2));
    const int width = rank + lines + 1;
    const int64 first = int64(blockIdx.x) * PIXELS;
    const int present = min(pixels - first, int64(PIXELS));
    spectra += first * depth + lo;
    // The block's own part is (column, pixel).
    projected += first * width;

    for (int group = 0; group < width; group += GROUP) {
        float sums[WIDE][4] = {};
        double squares[4] = {};
        for (int start = 0; start < channels; start += STAGE) {
            load(stage, spectra, present, depth, projection + int64(group) * channels,
                 width - group, channels, start);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < STAGE / ACROSS; ++i) {
                const int step = across + i * ACROSS;
                const float weight = start + step < channels ? weights[start + step] : 0.f;
                const float4 y = stage.counts[step][down];
                squares[0] += y.x * weight * y.x;
                squares[1] += y.y * weight * y.y;
                squares[2] += y.z * weight * y.z;
                squares[3] += y.w * weight * y.w;
            }
            multiply(stage, across, down, sums);
            __syncthreads();
        }
#pragma unroll
        for (int j = 0; j < WIDE; ++j) {
            const int column = group + across * WIDE + j;
            if (column < width)
                reinterpret_cast<float4*>(projected + column * PIXELS)[down] =
                    make_float4(sums[j][0], sums[j][1], sums[j][2], sums[j][3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            squares[i] += __shfl_xor_sync(0xffffffffu, squares[i], 2);
            squares[i] += __shfl_xor_sync(0xffffffffu, squares[i], 8);
            squares[i] += __shfl_xor_sync(0xffffffffu, squares[i], 16);
            if (across == 0) lengths[down * 4 + i] = squares[i];
        }
    }
    __syncthreads();

    // Two threads finish each pixel, and take turns at four columns of the mixing.
    const int pixel = threadIdx.x % PIXELS, second = threadIdx.x / PIXELS, mixed = lines + rank;
    const float* const own = projected + pixel;
    const bool inside = pixel < present, kept = inside && (!valid || valid[first + pixel]);
    const auto put = [&](int row, float value) {
        if (inside) maps[row * pixels + first + pixel] = kept ? value : nanf("");
    };
    double fitted = 0;
    for (int column = 4 * second; column < mixed; column += 8) {
        double values[4] = {};
        for (int i = 0; i < rank; ++i) {
            const double product = own[i * PIXELS];
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if (column + j < mixed) values[j] += product * mixing[i * mixed + column + j];
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (column + j < lines) {
                put(column + j, values[j]);
                put(lines + column + j, own[(rank + column + j) * PIXELS]);
            } else {
                fitted += values[j] * values[j];
            }
        }
    }
    if (second) fitted_by_second[pixel] = fitted;
    __syncthreads();
    if (!second) {
        // The residual's squared length is the spectrum's less that of its fitted part.
        put(2 * lines, lengths[pixel] - (fitted + fitted_by_second[pixel]));
        put(2 * lines + 1, own[mixed * PIXELS]);
    }
}
