// The Poisson solver of cpu/_likelihood.py, by one block. Include banded.cuh first.

struct Scratch {
    float *counts, *model, *work;                      // by channel
    double *x, *gradient, *scale, *solution, *target;  // by column
    double* cells;                                     // of the tableau
    int *live, *place;                                 // a row's column; a column's row, or -1
};

// Lists the columns that take part in a Newton step, and returns their number.
__device__ __forceinline__ int list_live(const Scratch& s, int columns) {
    const int lane = threadIdx.x % 32;
    int size = 0;
    for (int first = 0; first < columns; first += 32) {
        const int j = first + lane;
        const bool is_live = j < columns && (s.x[j] > 0 || s.gradient[j] < RESTING);
        const unsigned votes = __ballot_sync(WHOLE_WARP, is_live);
        const int row = size + __popc(votes & ((1u << lane) - 1));
        if (threadIdx.x < 32 && j < columns) s.place[j] = is_live ? row : -1;
        if (threadIdx.x < 32 && is_live) s.live[row] = j;
        size += __popc(votes);
    }
    return size;
}

// Whether a column that the last Hessian left out now wants to rise.
__device__ __forceinline__ bool any_left_out(const Scratch& s, int columns) {
    bool rises = false;
    for (int j = threadIdx.x; j < columns; j += THREADS)
        rises |= s.place[j] < 0 && s.gradient[j] < 0;
    return __syncthreads_or(rises);
}

// Gives the tableau the right-hand side of a Newton step from x. If it is not `fresh`, x is the
// solution of its last problem, and it is swept accordingly.
__device__ __forceinline__ void pose(const Scratch& s, const Tableau& tableau, bool fresh) {
    for (int row = threadIdx.x; row < tableau.size; row += THREADS) {
        const double amount = s.x[s.live[row]] / s.scale[row];
        const double slope = s.gradient[s.live[row]] * s.scale[row];
        const bool free = !fresh && tableau.at(row, row) < 0;
        tableau.at(tableau.size, row) = free ? amount : -slope;
        tableau.factor(row) = fresh ? amount : free ? slope : 0.0;
    }
    __syncthreads();
    for (int row = threadIdx.x; row < tableau.size; row += THREADS) {
        double side = tableau.at(tableau.size, row);
#pragma unroll 4
        for (int other = 0; other < tableau.size; ++other)
            side += tableau.at(other, row) * tableau.factor(other);
        tableau.at(tableau.size, row) = side;
    }
}

// How far to go from `model` towards the model in `work`, judged by the slope along the way.
__device__ __forceinline__ float step_length(const Scratch& s, double promise, double growth) {
    float step = 1;
    for (int attempt = 1; attempt < BACKTRACKS; ++attempt) {
        float pull = 0;
        for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
            const float before = s.model[i], after = s.work[i];
            pull += __fdividef(s.counts[i] * (after - before), before * (1 - step) + after * step);
        }
        if (growth - block_sum(pull) < 0.5 * promise + SLOPE_NOISE) break;
        step *= step == 1 ? 0.8f : 0.6f;
    }
    return step;
}

// Sets x to the optimum for the counts, and says whether it converged.
__device__ __forceinline__ bool maximise(
    const Banded<WIDTH>& matrix, const Overlaps& overlaps, const Scratch& s, float total) {
    const int columns = matrix.columns, lane = threadIdx.x % 32;
    const double one_count = 1.0 / fmaxf(total, FEWEST_COUNTS);
    for (int j = threadIdx.x; j < columns; j += THREADS) s.x[j] = 1.0 / columns;
    int size = 0;
    bool fresh = true;
    double last_promise = 0;
    for (int iteration = 0; iteration < EM_STEPS + NEWTON_STEPS; ++iteration) {
        __syncthreads();
        if (iteration <= EM_STEPS) {
            matrix.predict(s.x, FLOOR, [&](int quad, float4 model) {
                const float4 y = in_fours(s.counts)[quad];
                in_fours(s.model)[quad] = model;
                in_fours(s.work)[quad] = make_float4(
                    __fdividef(y.x, model.x), __fdividef(y.y, model.y), __fdividef(y.z, model.z),
                    __fdividef(y.w, model.w));
            });
            __syncthreads();
        }
        matrix.project<float>(s.work, [&](int j, float pull) {
            s.gradient[j] = 1.0 - pull;
            if (iteration < EM_STEPS) s.x[j] = s.x[j] * pull + FLOOR;
        });
        if (iteration < EM_STEPS) continue;

        __syncthreads();
        fresh = fresh || any_left_out(s, columns);
        if (fresh) size = list_live(s, columns);
        const Tableau tableau{s.cells, size};
        if (fresh) {
            for (int i = threadIdx.x; i < WIDTH; i += THREADS)
                s.work[i] = __fdividef(s.work[i], s.model[i]);
            matrix.information(overlaps, s.work, s.place, tableau, s.scale, RIDGE);
        }
        for (int j = threadIdx.x; j < columns; j += THREADS) s.target[j] = 0;
        pose(s, tableau, fresh);
        tableau.solve(s.solution, fresh);
        for (int row = threadIdx.x; row < size; row += THREADS)
            s.target[s.live[row]] = s.solution[row] * s.scale[row];
        __syncthreads();

        double promise = 0, growth = 0;
        for (int j = lane; j < columns; j += 32) {
            promise += s.gradient[j] * (s.x[j] - s.target[j]);
            growth += s.target[j] - s.x[j];
        }
        promise = warp_sum(promise);
        const bool converged = promise <= TOLERANCE * one_count + RESOLUTION;
        if (!converged) {
            growth = warp_sum(growth);
            matrix.predict(
                s.target, FLOOR, [&](int quad, float4 model) { in_fours(s.work)[quad] = model; });
        }
        __syncthreads();
        const float step = converged ? 1.f : step_length(s, promise, growth);
        for (int j = threadIdx.x; j < columns; j += THREADS)
            s.x[j] = s.x[j] * (1.0 - step) + s.target[j] * step;
        if (converged) return true;
        fresh = step < 1 || promise > (fresh ? NEAR * one_count : PROGRESS * last_promise);
        last_promise = promise;
        for (int i = threadIdx.x; i < WIDTH; i += THREADS) {
            s.model[i] = s.model[i] * (1 - step) + s.work[i] * step;
            s.work[i] = __fdividef(s.counts[i], s.model[i]);
        }
    }
    return false;
}
