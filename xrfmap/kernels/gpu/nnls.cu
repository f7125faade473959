// SNIP background and non-negative least squares. A block fits one pixel at a time.
// WIDTH is the fit range, padded to a multiple of 128 and of THREADS.
// check: T=uint32 THREADS=128 WIDTH=1536 STRIDE=26 SHARED=1
// check: T=float64 THREADS=1024 WIDTH=16384 STRIDE=180 SHARED=0

#include "pivoting.cuh"
#include "banded.cuh"

// A thread owns every THREADS-th channel.
constexpr int OWN = WIDTH / THREADS;

// One pass of SNIP. `neighbours` holds two 16-bit offsets, in bytes, for each channel.
__device__ __forceinline__ void clip(
    float (&level)[OWN], const uint32* __restrict__ neighbours, float* buffer) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) buffer[threadIdx.x + i * THREADS] = level[i];
    __syncthreads();
    const auto at = [&](uint32 bytes) {
        return *reinterpret_cast<float*>(reinterpret_cast<char*>(buffer) + bytes);
    };
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const uint32 pair = __ldg(neighbours + i * THREADS);
        const float mean = (at(pair & 0xffff) + at(pair >> 16)) * 0.5f;
        level[i] = mean < level[i] ? mean : level[i];
    }
}

// Leaves the spectrum less its background in `net`, and returns this thread's share of the
// background's sum.
__device__ __forceinline__ float subtract_background(
    const T* __restrict__ spectrum, int channels, const uint32* __restrict__ neighbours, int passes,
    float* net, float* spare) {
    const auto counts = [&](int channel) {
        return channel < channels ? float(spectrum[channel]) : 0.f;
    };
#pragma unroll
    for (int i = 0; i < OWN; ++i)
        net[threadIdx.x + i * THREADS] = counts(threadIdx.x + i * THREADS);
    if (!passes) return 0;
    __syncthreads();
    float level[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int at = threadIdx.x + i * THREADS;
        const float sum = (at ? net[at - 1] : 0.f) + net[at] + (at + 1 < WIDTH ? net[at + 1] : 0.f);
        level[i] = log1pf(log1pf(sum * (1.f / 3)));
    }
    // The passes take turns on two buffers, so that each needs only one barrier.
    neighbours += threadIdx.x;
#pragma unroll 1
    for (int pass = 0; pass < passes; pass += 2, neighbours += 2 * WIDTH) {
        clip(level, neighbours, spare);
        if (pass + 1 < passes) clip(level, neighbours + WIDTH, net);
    }
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int at = threadIdx.x + i * THREADS;
        const float found = expm1f(expm1f(level[i]));
        const float background = isfinite(found) && at < channels ? found : 0.f;
        net[at] = counts(at) - background;
        total += background;
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) fit_nnls(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, int64 workspace_bytes,
    const float4* __restrict__ values, const int2* __restrict__ spans,
    const double* __restrict__ gram, const double* __restrict__ areas,
    const uint32* __restrict__ neighbours, int passes, int channels, int size) {
    const Banded<WIDTH> matrix{values, spans, size};
    double* const x = reinterpret_cast<double*>(workspace(spill, workspace_bytes));
    float* const net = reinterpret_cast<float*>(x + STRIDE);
    // The tableau takes over the memory of SNIP's second buffer.
    float* const spare = net + WIDTH;
    const Tableau tableau{reinterpret_cast<double*>(spare), size};

    for (int64 pixel = blockIdx.x; pixel < pixels; pixel += gridDim.x) {
        float* const out = maps + pixel;
        if (valid && !valid[pixel]) {
            for (int row = threadIdx.x; row < size + 3; row += THREADS)
                out[row * pixels] = nanf("");
            continue;
        }
        const T* const spectrum = spectra + pixel * depth + lo;
        const float background =
            block_sum(subtract_background(spectrum, channels, neighbours, passes, net, spare));
        for (int cell = threadIdx.x; cell < size * STRIDE; cell += THREADS)
            tableau.cells[cell] = gram[cell];
        // In float64, as collinear columns would amplify the rounding of these sums.
        matrix.project<double>(
            net, [&](int column, double side) { tableau.at(size, column) = side; });
        tableau.solve(x, true);

        for (int column = threadIdx.x; column < size; column += THREADS)
            out[column * pixels] = x[column] * areas[column];
        float residual = 0, magnitude = 0;
        matrix.predict(x, 0.f, [&](int quad, float4 fitted) {
            const float4 y = in_fours(net)[quad];
            magnitude += fabsf(y.x) + fabsf(y.y) + fabsf(y.z) + fabsf(y.w);
            residual += fabsf(y.x - fitted.x) + fabsf(y.y - fitted.y);
            residual += fabsf(y.z - fitted.z) + fabsf(y.w - fitted.w);
        });
        residual = block_sum(residual);
        magnitude = block_sum(magnitude);
        if (threadIdx.x == 0) {
            out[size * pixels] = background;
            out[(size + 1) * pixels] = residual;
            out[(size + 2) * pixels] = magnitude;
        }
    }
}
