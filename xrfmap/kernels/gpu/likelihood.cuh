// The Poisson solver of cpu/_likelihood.py. Include pivoting.cuh and banded.cuh first.

// A symmetric matrix in the tableau's tiles.
struct Tiled {
    float cells[TILES][8][8];

    __device__ __forceinline__ float& at(unsigned row, unsigned column) {
        return cells[row / 8 * (row / 8 + 1) / 2 + column / 8][row % 8][column % 8];
    }
};

struct Pixel {
    float4 work[WIDTH / 4];  // by channel or bin: counts, a function of them, or the model
    union {
        float4 coarse[COARSE / 4];  // the counts in wide bins, until the first Hessian
        Tiled information;          // on its way to the tableau
    };
    Margins margins;
    float x[STRIDE], pull[STRIDE], scale[STRIDE];  // the gradient is 1 - pull

    __device__ __forceinline__ float* channels() { return reinterpret_cast<float*>(work); }
};

struct Scratch {
    Pixel pixels[PIXELS];
    ByPixel trial[STRIDE];  // where the model is evaluated

    __device__ __forceinline__ auto work() {
        return [this](int p) { return pixels[p].work; };
    }
};

constexpr __device__ ByPixel FLOORS{FLOOR, FLOOR, FLOOR, FLOOR};

// Sums A'WA into each pixel's information, with its work for W. Synchronises before and after.
__device__ __forceinline__ void sum_information(const Banded& matrix, Scratch& s, Pixel& own) {
    __syncthreads();
    for (int tile = 0; tile < TILES; ++tile)
        reinterpret_cast<float2*>(own.information.cells[tile])[lane_index()] = {};
    __syncthreads();
    matrix.information(s.work(), [&](int p, int row, int column, float sum) {
        s.pixels[p].information.at(row, column) = sum;
        if (row / 8 == column / 8) s.pixels[p].information.at(column, row) = sum;
    });
    __syncthreads();
}

// Fills the tableau with the information, times `scale` on both sides for a diagonal of 1 + RIDGE.
__device__ __forceinline__ void take_information(Tableau& tableau, Pixel& own, int size) {
    each_column([&](int j) { own.scale[j] = rsqrtf(own.information.at(j, j) + 1e-6f); });
    __syncwarp();
    tableau.fill([&](unsigned a, unsigned b) {
        const float sum = own.information.at(a, b);
        return a == b && a < size ? 1 + RIDGE : double(sum * (own.scale[a] * own.scale[b]));
    });
}

// EM steps on the coarse counts, which leave their result in the trial.
__device__ __forceinline__ void approach(const Banded& coarse, Scratch& s, int warp) {
    each_column([&](int j) { s.trial[j].of[warp] = j < coarse.size ? 1.f / coarse.size : 0.f; });
    each_column([&](int j) { s.pixels[warp].pull[j] = 1; });
#pragma unroll 1
    for (int step = 0; step < EM_STEPS; ++step) {
        __syncthreads();
        coarse.predict(s.trial, FLOORS, [&](int p, int quad, float4 model) {
            s.pixels[p].work[quad] = over(s.pixels[p].coarse[quad], model);
        });
        __syncthreads();
        coarse.project<float>(s.work(), [&](int p, int j, float pull) {
            float& factor = s.pixels[p].pull[j];
            factor = step < PLAIN_STEPS ? pull : pull * sqrtf(fminf(factor, MOST_MOMENTUM));
            s.trial[j].of[p] = fmaf(s.trial[j].of[p], factor, FLOOR);
        });
    }
}

// One pixel's Newton steps, by its warp. Each is judged by the gradient at its end, which the
// next one needs anyway.
struct Newton {
    Pixel& own;
    float* const trial;  // a value every PIXELS
    const float one_count;
    float promise = 0, step = 1;
    int steps = 0, attempts = 0;
    bool fresh = true;  // whether the next step needs a new Hessian

    __device__ __forceinline__ float target(int j) const {
        return own.margins.solution[j] * own.scale[j];
    }

    // The slope from x to the target, by the latest gradient.
    __device__ __forceinline__ float slope() const {
        float sum = 0;
        each_column([&](int j) { sum += (1 - own.pull[j]) * (target(j) - own.x[j]); });
        return warp_sum(sum);
    }

    // Moves the trial back if it has gone too far.
    __device__ __forceinline__ bool backtracks() {
        if (++attempts == BACKTRACKS || slope() < 0.5f * promise) return false;
        step *= step == 1 ? 0.8f : 0.6f;
        fresh = true;
        each_column([&](int j) { trial[j * PIXELS] = own.x[j] * (1 - step) + target(j) * step; });
        return true;
    }

    // Takes the trial for x, and makes the next step's end the trial.
    __device__ __forceinline__ void advance(Tableau& tableau, int size) {
        each_column([&](int j) { own.x[j] = trial[j * PIXELS]; });
        if (fresh) {
            take_information(tableau, own, size);
#pragma unroll 1
            for (int j = 0; j < size; ++j) {
                const float fall =
                    float(STAYING) * fmaxf(1 - own.pull[j], 0) * own.scale[j] * own.scale[j];
                const double diagonal = own.margins.diagonal[j];
                if (own.x[j] > fall && diagonal > APART) tableau.sweep(j, diagonal);
            }
        }
        __syncwarp();
        tableau.pose([&](int j) {
            return double2{own.x[j] / own.scale[j], (1 - own.pull[j]) * own.scale[j]};
        });
        tableau.solve();
        each_column([&](int j) { trial[j * PIXELS] = target(j); });
        const float near = fresh ? float(NEAR) * one_count : float(PROGRESS) * promise;
        promise = -slope();
        fresh = ++steps >= THRIFTY_STEPS || promise > near;
        step = 1, attempts = 0;
    }
};

// Leaves each pixel's optimum in the trial, and says whether this warp's pixel converged.
// load_counts() puts that pixel's counts, scaled to a sum of 1, in its work.
template <typename Load>
__device__ __forceinline__ bool maximise(
    const Banded& matrix, const Banded& coarse, Scratch& s, float total, Load load_counts) {
    const int warp = warp_index();
    Pixel& own = s.pixels[warp];
    approach(coarse, s, warp);

    Tableau tableau(own.margins);
    Newton newton{own, s.trial[0].of + warp, 1 / fmaxf(total, FEWEST_COUNTS)};
    const float enough = float(TOLERANCE) * newton.one_count + float(RESOLUTION);
    bool active = total > 0;
    // A pixel's course depends on the turn but not on the other pixels, so neither does its result.
#pragma unroll 1
    for (int turn = 0; __syncthreads_or(active); ++turn) {
        if (active) load_counts();
        __syncthreads();
        matrix.predict(s.trial, FLOORS, [&](int p, int quad, float4 model) {
            s.pixels[p].work[quad] = over(s.pixels[p].work[quad], model);
        });
        __syncthreads();
        matrix.project<float>(
            s.work(), [&](int p, int j, float pull) { s.pixels[p].pull[j] = pull; });
        __syncthreads();
        const bool advances = active && (turn == 0 || !newton.backtracks());
        if (__syncthreads_or(advances && newton.fresh)) {
            const Banded binned = turn ? matrix : coarse;
            binned.predict(s.trial, FLOORS, [&](int p, int quad, float4 model) {
                Pixel& pixel = s.pixels[p];
                pixel.work[quad] =
                    over(turn ? pixel.work[quad] : over(pixel.coarse[quad], model), model);
            });
            sum_information(binned, s, own);
        }
        if (advances) {
            newton.advance(tableau, matrix.size);
            active = newton.promise > enough && newton.steps < NEWTON_STEPS;
        }
    }
    return newton.promise <= enough;
}
