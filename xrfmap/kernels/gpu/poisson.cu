// Non-negative Poisson maximum likelihood, as in cpu/poisson.py.
// A block fits one pixel at a time. Channels go in fours, and the solver's settings come as macros.
// check: T=uint32 THREADS=256 BLOCKS=4 SHARED=1 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05 NEAR=50 PROGRESS=0.2 SLOPE_NOISE=5e-7
// check: T=float64 THREADS=256 BLOCKS=4 SHARED=0 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05 NEAR=50 PROGRESS=0.2 SLOPE_NOISE=5e-7

#include "pivoting.cuh"
#include "banded.cuh"
#include "likelihood.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit_poisson(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, int64 workspace_bytes,
    const float4* __restrict__ values, const int2* __restrict__ spans,
    const float4* __restrict__ binned_values, const int2* __restrict__ binned_spans,
    int channels, int bins, int columns, int lines) {
    const Banded matrix{values, spans, columns, (channels + 3) / 4};
    const Banded binned{binned_values, binned_spans, columns, (bins + 3) / 4};
    const int width = 4 * matrix.quads;
    float* const floats = reinterpret_cast<float*>(workspace(spill, workspace_bytes));
    double* const doubles = reinterpret_cast<double*>(floats + 3 * width);
    double* const cells = doubles + 6 * columns + 1;
    const Scratch s{
        floats, floats + width, floats + 2 * width,
        doubles, doubles + columns, doubles + 2 * columns, doubles + 3 * columns, doubles + 4 * columns,
        reinterpret_cast<int*>(cells + (columns + 1) * columns),
        {cells, doubles + 5 * columns, columns, columns}};

    for (int64 pixel = blockIdx.x; pixel < pixels; pixel += gridDim.x) {
        float* const out = maps + pixel;
        const T* const spectrum = spectra + pixel * depth + lo;
        const bool kept = !valid || valid[pixel];
        float total = 0;
        bool negative = false;
        for (int i = threadIdx.x; i < width; i += THREADS) {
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
        for (int i = threadIdx.x; i < width; i += THREADS) s.counts[i] /= total;
        const bool converged = maximise(matrix, s, total);

        // The variances are those of the Fisher matrix, with one count spread over the range.
        const float unit = fmaxf(total, 1.f);
        __syncthreads();
        float free = 0;
        for (int j = threadIdx.x; j < columns; j += THREADS) {
            s.x[j] *= total / unit;
            free += s.x[j] > 0;
            s.live[j] = j;
            s.tableau.at(columns, j) = 0;
        }
        free = block_sum(free);
        binned.predict(s.x, 1 / (unit * bins), [&](int quad, float4 model) {
            in_fours(s.work)[quad] = make_float4(1 / model.x, 1 / model.y, 1 / model.z, 1 / model.w);
        });
        binned.information(s.work, s.live, s.tableau, s.scale);
        for (int j = columns - 1; j >= 0; --j) {
            // The continuum's variances are not wanted, so its columns drop out once swept.
            const Tableau left{cells, s.tableau.lead, max(j + 1, lines), columns};
            left.copy_lead(j, threadIdx.x, THREADS);
            if (threadIdx.x == j % THREADS) left.lead[j] = fmax(left.lead[j], double(RIDGE));
            __syncthreads();
            left.sweep(j, 1.0);
            __syncthreads();
        }
        for (int j = threadIdx.x; j < lines; j += THREADS) {
            out[j * pixels] = s.x[j] * unit;
            out[(lines + j) * pixels] = -s.tableau.at(j, j) * s.scale[j] * s.scale[j] * unit;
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
