// Non-negative Poisson maximum likelihood, as in cpu/poisson.py. A block fits one pixel at a time.
// Channels go in fours, and the solver's settings come as macros.
// check: T=uint32 THREADS=256 BLOCKS=4 SHARED=1 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05
// check: T=float64 THREADS=256 BLOCKS=4 SHARED=0 EM_STEPS=9 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=1e-3 RESOLUTION=1e-10 FEWEST_COUNTS=100 FLOOR=1e-12 RIDGE=1e-6 RESTING=0.05

#include "pivoting.cuh"
#include "banded.cuh"

struct Scratch {
    float *counts, *model, *work;                       // by channel
    double *x, *gradient, *scale, *solution, *target;   // by column
    int* live;
    Tableau tableau;
};

// Lists the columns that take part in a Newton step, and returns their number.
__device__ __forceinline__ int list_live(const Scratch& s, int columns) {
    const int lane = threadIdx.x % 32;
    int size = 0;
    for (int first = 0; first < columns; first += 32) {
        const int j = first + lane;
        const bool is_live = j < columns && (s.x[j] > 0 || s.gradient[j] < RESTING);
        const unsigned votes = __ballot_sync(WHOLE_WARP, is_live);
        if (is_live && threadIdx.x < 32) s.live[size + __popc(votes & ((1u << lane) - 1))] = j;
        size += __popc(votes);
    }
    return size;
}

// How far to go from `model` towards the model in `work`, judged by the slope along the way.
__device__ __forceinline__ float step_length(const Scratch& s, int width, double promise, double growth) {
    float step = 1;
    for (int attempt = 1; attempt < BACKTRACKS; ++attempt) {
        float pull = 0;
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const float before = s.model[i], after = s.work[i];
            pull += s.counts[i] * (after - before) / (before * (1 - step) + after * step);
        }
        if (growth - block_sum(pull) < 0.5 * promise + 1e-6 * sqrt(promise)) break;
        step *= step == 1 ? 0.8f : 0.6f;
    }
    return step;
}

// Sets x to the optimum for the counts, and says whether it converged.
__device__ __forceinline__ bool maximise(const Banded& matrix, const Scratch& s, double tolerance) {
    const int columns = matrix.columns, width = 4 * matrix.quads, lane = threadIdx.x % 32;
    for (int j = threadIdx.x; j < columns; j += THREADS) s.x[j] = 1.0 / columns;
    for (int iteration = 0; iteration < EM_STEPS + NEWTON_STEPS; ++iteration) {
        __syncthreads();
        if (iteration <= EM_STEPS) {
            matrix.predict(s.x, FLOOR, [&](int quad, float4 model) {
                const float4 y = in_fours(s.counts)[quad];
                in_fours(s.model)[quad] = model;
                in_fours(s.work)[quad] = make_float4(
                    __fdividef(y.x, model.x), __fdividef(y.y, model.y),
                    __fdividef(y.z, model.z), __fdividef(y.w, model.w));
            });
            __syncthreads();
        }
        matrix.project(s.work, [&](int j, float pull) {
            s.gradient[j] = 1.0 - pull;
            if (iteration < EM_STEPS) s.x[j] = s.x[j] * pull + FLOOR;
        });
        if (iteration < EM_STEPS) continue;

        __syncthreads();
        const Tableau tableau{s.tableau.cells, s.tableau.lead, list_live(s, columns)};
        const int size = tableau.size;
        for (int i = threadIdx.x; i < width; i += THREADS) s.work[i] = __fdividef(s.work[i], s.model[i]);
        matrix.information(s.work, s.live, tableau, s.scale);
        for (int row = threadIdx.x; row < size; row += THREADS) s.solution[row] = s.x[s.live[row]] / s.scale[row];
        for (int j = threadIdx.x; j < columns; j += THREADS) s.target[j] = 0;
        __syncthreads();
        for (int row = threadIdx.x; row < size; row += THREADS) {
            double side = -s.gradient[s.live[row]] * s.scale[row];
            for (int other = 0; other < size; ++other) side += tableau.at(other, row) * s.solution[other];
            tableau.at(size, row) = side;
        }
        tableau.solve(s.solution);
        for (int row = threadIdx.x; row < size; row += THREADS) s.target[s.live[row]] = s.solution[row] * s.scale[row];
        __syncthreads();

        double promise = 0, growth = 0;
        for (int j = lane; j < columns; j += 32) {
            promise += s.gradient[j] * (s.x[j] - s.target[j]);
            growth += s.target[j] - s.x[j];
        }
        promise = warp_sum(promise);
        const bool converged = promise <= tolerance;
        if (!converged) {
            growth = warp_sum(growth);
            matrix.predict(s.target, FLOOR, [&](int quad, float4 model) { in_fours(s.work)[quad] = model; });
        }
        __syncthreads();
        const float step = converged ? 1.f : step_length(s, width, promise, growth);
        for (int j = threadIdx.x; j < columns; j += THREADS) s.x[j] = s.x[j] * (1.0 - step) + s.target[j] * step;
        if (converged) return true;
        for (int i = threadIdx.x; i < width; i += THREADS) {
            s.model[i] = s.model[i] * (1 - step) + s.work[i] * step;
            s.work[i] = __fdividef(s.counts[i], s.model[i]);
        }
    }
    return false;
}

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
        {cells, doubles + 5 * columns, columns}};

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
        const bool converged = maximise(matrix, s, TOLERANCE / fmax(double(total), double(FEWEST_COUNTS)) + RESOLUTION);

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
        for (int j = 0; j < columns; ++j) {
            s.tableau.copy_lead(j, threadIdx.x, THREADS);
            if (threadIdx.x == j % THREADS) s.tableau.lead[j] = fmax(s.tableau.lead[j], double(RIDGE));
            __syncthreads();
            s.tableau.sweep(j, 1.0);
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
