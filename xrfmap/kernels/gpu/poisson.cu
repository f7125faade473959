// Non-negative Poisson maximum likelihood, as in cpu/poisson.py.
// A block fits one pixel at a time. WIDTH and BINS are padded to multiples of 128.
// check: T=uint32 THREADS=256 BLOCKS=4 WIDTH=1536 BINS=768 STRIDE=40 SHARED=1 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05 NEAR=50 PROGRESS=0.2 SLOPE_NOISE=5e-7
// check: T=float64 THREADS=256 BLOCKS=4 WIDTH=128 BINS=128 STRIDE=600 SHARED=0 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05 NEAR=50 PROGRESS=0.2 SLOPE_NOISE=5e-7

#include "pivoting.cuh"
#include "banded.cuh"
#include "likelihood.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit_poisson(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, int64 workspace_bytes,
    const float4* __restrict__ values, const int2* __restrict__ spans, const int4* pairs,
    const float4* __restrict__ binned_values, const int2* __restrict__ binned_spans,
    const int4* binned_pairs, int pair_count, int binned_pair_count, int channels, int bins,
    int columns, int lines) {
    const Banded<WIDTH> matrix{values, spans, columns};
    const Banded<BINS> binned{binned_values, binned_spans, columns};
    float* const floats = reinterpret_cast<float*>(workspace(spill, workspace_bytes));
    double* const doubles = reinterpret_cast<double*>(floats + 3 * WIDTH);
    int* const integers = reinterpret_cast<int*>(doubles + 5 * STRIDE + Tableau::DOUBLES);
    const Scratch s{
        floats,
        floats + WIDTH,
        floats + 2 * WIDTH,
        doubles,
        doubles + STRIDE,
        doubles + 2 * STRIDE,
        doubles + 3 * STRIDE,
        doubles + 4 * STRIDE,
        doubles + 5 * STRIDE,
        integers,
        integers + STRIDE};
    const Tableau fisher{s.cells, columns};

    for (int64 pixel = blockIdx.x; pixel < pixels; pixel += gridDim.x) {
        float* const out = maps + pixel;
        const T* const spectrum = spectra + pixel * depth + lo;
        const bool kept = !valid || valid[pixel];
        float total = 0;
        bool negative = false;
        for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
            const float y = kept && i < channels ? float(spectrum[i]) : 0.f;
            negative |= y < 0;
            total += s.counts[i] = y > 0 ? y : 0.f;
        }
        negative = __syncthreads_or(negative);
        total = block_sum(total);
        if (total == 0) {
            for (int row = threadIdx.x; row < 2 * lines + 4; row += THREADS)
                out[row * pixels] = !kept ? nanf("") : row == 2 * lines + 3 && negative;
            continue;
        }
        for (int i = threadIdx.x; i < WIDTH; i += THREADS)
            s.counts[i] = __fdividef(s.counts[i], total);
        const bool converged = maximise(matrix, {pairs, pair_count}, s, total);

        // The variances are those of the Fisher matrix, with one count spread over the range.
        const float unit = fmaxf(total, 1.f);
        __syncthreads();
        float free = 0;
        for (int j = threadIdx.x; j < columns; j += THREADS) {
            s.x[j] *= total / unit;
            free += s.x[j] > 0;
            s.place[j] = j;
            fisher.at(columns, j) = 0;
        }
        free = block_sum(free);
        binned.predict(s.x, 1 / (unit * bins), [&](int quad, float4 model) {
            in_fours(s.work)[quad] =
                make_float4(1 / model.x, 1 / model.y, 1 / model.z, 1 / model.w);
        });
        binned.information(
            {binned_pairs, binned_pair_count}, s.work, s.place, fisher, s.scale, RIDGE);
        for (int j = columns - 1; j >= 0; --j) {
            // The continuum's variances are not wanted, so its columns drop out once swept.
            const Tableau left{s.cells, max(j + 1, lines)};
            if (threadIdx.x < 32) left.aim(j, fmax(left.at(j, j), double(RIDGE)));
            __syncthreads();
            left.sweep();
            __syncthreads();
        }
        for (int j = threadIdx.x; j < lines; j += THREADS) {
            out[j * pixels] = s.x[j] * unit;
            out[(lines + j) * pixels] = -fisher.at(j, j) * s.scale[j] * s.scale[j] * unit;
        }

        // Pearson's statistic, with one count added below the line to tame empty channels.
        matrix.predict(s.x, 0.f, [&](int quad, float4 model) { in_fours(s.model)[quad] = model; });
        __syncthreads();
        float misfit = 0, expected = 0;
        for (int i = threadIdx.x; i < channels; i += THREADS) {
            const float fitted = s.model[i] * unit, weight = __fdividef(1.f, fitted + 1);
            const float residual = float(spectrum[i]) - fitted;
            misfit += residual * weight * residual;
            expected += fitted * weight;
        }
        misfit = block_sum(misfit);
        expected = block_sum(expected);
        if (threadIdx.x == 0) {
            out[2 * lines * pixels] = misfit;
            out[(2 * lines + 1) * pixels] = expected * (1 - free / channels);
            out[(2 * lines + 2) * pixels] = !converged;
            out[(2 * lines + 3) * pixels] = negative;
        }
    }
}
