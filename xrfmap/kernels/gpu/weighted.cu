// Signed least squares with fixed weights: a tiled matrix product that converts as it reads.
// A block takes 64 pixels; a thread, 4 of them and WIDE columns of the projection at a time.
// check: T=uint32 WIDE=5
// check: T=float64 WIDE=8

constexpr int PIXELS = 64, STAGE = 32, GROUP = 16 * WIDE, THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) fit_weighted(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, float* projected, const float* __restrict__ weights,
    const float* __restrict__ projection, const double* __restrict__ mixing, int channels, int rank,
    int lines) {
    // One more than is needed in each row keeps the writes below in different banks.
    __shared__ float4 counts[STAGE][PIXELS / 4 + 1];
    __shared__ float factors[STAGE][GROUP];
    __shared__ double lengths[PIXELS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int across = threadIdx.x % 16, down = threadIdx.x / 16;
    const int width = rank + lines + 1;
    const int64 first = int64(blockIdx.x) * PIXELS;
    projected += first * width;

    for (int group = 0; group < width; group += GROUP) {
        float sums[4][WIDE] = {};
        double squares[8] = {};
        for (int start = 0; start < channels; start += STAGE) {
            const int channel = start + lane;
            const float weight = channel < channels ? weights[channel] : 0.f;
            float read[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int64 pixel = first + warp * 8 + i;
                const bool inside = pixel < pixels && channel < channels;
                read[i] = inside ? float(spectra[pixel * depth + lo + channel]) : 0.f;
            }
#pragma unroll
            for (int i = 0; i < STAGE * GROUP / THREADS; ++i) {
                const int cell = threadIdx.x + i * THREADS;
                const int row = start + cell / GROUP, column = group + cell % GROUP;
                const bool inside = row < channels && column < width;
                factors[cell / GROUP][cell % GROUP] =
                    inside ? projection[row * width + column] : 0.f;
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) squares[i] += read[i] * weight * read[i];
            counts[lane][warp * 2] = make_float4(read[0], read[1], read[2], read[3]);
            counts[lane][warp * 2 + 1] = make_float4(read[4], read[5], read[6], read[7]);
            __syncthreads();

            // Summing each stage by itself keeps the rounding of a long range small.
            float stage[4][WIDE] = {};
#pragma unroll 8
            for (int step = 0; step < STAGE; ++step) {
                const float4 y = counts[step][down];
#pragma unroll
                for (int j = 0; j < WIDE; ++j) {
                    const float factor = factors[step][across + 16 * j];
                    stage[0][j] += y.x * factor;
                    stage[1][j] += y.y * factor;
                    stage[2][j] += y.z * factor;
                    stage[3][j] += y.w * factor;
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * WIDE; ++i)
                sums[i / WIDE][i % WIDE] += stage[i / WIDE][i % WIDE];
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 4 * WIDE; ++i) {
            const int column = group + across + 16 * (i % WIDE);
            if (column < width)
                projected[(down * 4 + i / WIDE) * width + column] = sums[i / WIDE][i % WIDE];
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            for (int offset = 16; offset; offset /= 2)
                squares[i] += __shfl_xor_sync(0xffffffffu, squares[i], offset);
            if (lane == 0) lengths[warp * 8 + i] = squares[i];
        }
    }
    __syncthreads();

    // Four neighbouring threads finish each pixel.
    const int64 pixel = first + threadIdx.x / 4;
    const float* const own = projected + threadIdx.x / 4 * width;
    const bool inside = pixel < pixels, kept = inside && (!valid || valid[pixel]);
    const auto put = [&](int row, float value) {
        if (inside) maps[row * pixels + pixel] = kept ? value : nanf("");
    };
    double fitted = 0;
    for (int column = threadIdx.x % 4; column < lines + rank; column += 4) {
        double value = 0;
        for (int i = 0; i < rank; ++i) value += own[i] * mixing[i * (lines + rank) + column];
        if (column < lines) {
            put(column, value);
            put(lines + column, own[rank + column]);
        } else {
            fitted += value * value;
        }
    }
    fitted += __shfl_xor_sync(0xffffffffu, fitted, 1);
    fitted += __shfl_xor_sync(0xffffffffu, fitted, 2);
    if (threadIdx.x % 4 == 0) {
        // The residual's squared length is the spectrum's less that of its fitted part.
        put(2 * lines, lengths[threadIdx.x / 4] - fitted);
        put(2 * lines + 1, own[rank + lines]);
    }
}
