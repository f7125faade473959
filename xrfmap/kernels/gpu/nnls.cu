// SNIP background and non-negative least squares. A block fits one pixel at a time.
// check: T=uint32 THREADS=128 SHARED=1
// check: T=float64 THREADS=128 SHARED=0

#include "pivoting.cuh"

// Leaves the spectrum less its background in `net`, and returns this thread's share of the
// background's sum.
__device__ __forceinline__ float subtract_background(
    const T* __restrict__ spectrum, int channels, const uint32* __restrict__ neighbours,
    int passes, float* net, float* spare) {
    for (int i = threadIdx.x; i < channels; i += THREADS) net[i] = float(spectrum[i]);
    if (!passes) return 0;
    __syncthreads();
    for (int i = threadIdx.x; i < channels; i += THREADS) {
        const float sum = (i ? net[i - 1] : 0.f) + net[i] + (i + 1 < channels ? net[i + 1] : 0.f);
        spare[i] = log1pf(log1pf(sum * (1.f / 3)));
    }
    float *from = spare, *to = net;
    for (int pass = 0; pass < passes; ++pass, neighbours += channels) {
        __syncthreads();
#pragma unroll 4
        for (int i = threadIdx.x; i < channels; i += THREADS) {
            const uint32 pair = neighbours[i];
            const float mean = (from[pair & 0xffff] + from[pair >> 16]) * 0.5f, here = from[i];
            to[i] = mean < here ? mean : here;
        }
        float* const written = to;
        to = from;
        from = written;
    }
    __syncthreads();
    float total = 0;
    for (int i = threadIdx.x; i < channels; i += THREADS) {
        float background = expm1f(expm1f(from[i]));
        if (!isfinite(background)) background = 0;
        net[i] = float(spectrum[i]) - background;
        total += background;
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS) fit_nnls(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, int64 workspace_bytes,
    const float* __restrict__ columns, const int2* __restrict__ spans,
    const double* __restrict__ gram, const double* __restrict__ areas,
    const uint32* __restrict__ neighbours, int passes, int channels, int size) {
    // The tableau takes over the memory of SNIP's second buffer.
    double* const x = reinterpret_cast<double*>(workspace(spill, workspace_bytes));
    double* const lead = x + size;
    float* const net = reinterpret_cast<float*>(lead + size + 1);
    float* const spare = net + (channels + 1) / 2 * 2;
    const Tableau tableau{reinterpret_cast<double*>(spare), lead, size, size};
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

    for (int64 pixel = blockIdx.x; pixel < pixels; pixel += gridDim.x) {
        float* const out = maps + pixel;
        if (valid && !valid[pixel]) {
            for (int row = threadIdx.x; row < size + 3; row += THREADS) out[row * pixels] = nanf("");
            continue;
        }
        const float background = block_sum(
            subtract_background(spectra + pixel * depth + lo, channels, neighbours, passes, net, spare));
        float magnitude = 0;
        for (int i = threadIdx.x; i < channels; i += THREADS) magnitude += fabsf(net[i]);
        magnitude = block_sum(magnitude);

        for (int cell = threadIdx.x; cell < size * size; cell += THREADS) tableau.cells[cell] = gram[cell];
        for (int column = warp; column < size; column += WARPS) {
            // In float64, as collinear columns would amplify the rounding of these sums.
            const int2 span = spans[column];
            const float* const values = columns + int64(column) * channels;
            double side = 0;
#pragma unroll 4
            for (int i = span.x + lane; i < span.y; i += 32) side += double(values[i]) * net[i];
            side = warp_sum(side);
            if (lane == 0) tableau.at(size, column) = side;
        }
        tableau.solve(x, true);

        // A thread owns every THREADS-th channel, so the columns need no barrier between them.
        for (int column = 0; column < size; ++column) {
            const float amount = x[column];
            if (amount == 0) continue;
            const int2 span = spans[column];
            const float* const values = columns + int64(column) * channels;
            for (int i = span.x + (threadIdx.x - span.x) % THREADS; i < span.y; i += THREADS)
                net[i] -= amount * values[i];
        }
        for (int column = threadIdx.x; column < size; column += THREADS)
            out[column * pixels] = x[column] * areas[column];
        float residual = 0;
        for (int i = threadIdx.x; i < channels; i += THREADS) residual += fabsf(net[i]);
        residual = block_sum(residual);
        if (threadIdx.x == 0) {
            out[size * pixels] = background;
            out[(size + 1) * pixels] = residual;
            out[(size + 2) * pixels] = magnitude;
        }
    }
}
