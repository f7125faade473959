// SNIP background and non-negative least squares.
// WIDTH is the fit range, padded to a multiple of THREADS, which are at least 128.
// check: T=uint32 THREADS=128 BLOCKS=4 WIDTH=1536 STRIDE=32 SHARED=1 WORKSPACE_BYTES=31000
// check: T=float64 THREADS=512 BLOCKS=1 WIDTH=16384 STRIDE=184 SHARED=0 WORKSPACE_BYTES=900000

#include "warps.cuh"
#include "pivoting.cuh"
#include "banded.cuh"

// A thread owns every THREADS-th channel.
constexpr int OWN = WIDTH / THREADS;

enum Sum { BACKGROUND, RESIDUAL, MAGNITUDE, SUMS };

struct Scratch {
    union {
        ByPixel levels[WIDTH];
        float4 net[PIXELS][WIDTH / 4];
    };
    Margins margins[PIXELS];
    ByPixel x[STRIDE];
    ByPixel sums[SUMS][WARPS];

    // Notes this warp's share of a sum.
    __device__ __forceinline__ void note(Sum sum, const ByPixel& values) {
        const float total = warp_sum(sums_of_eight(values.of), 8, 16);
        if (lane_index() < 8 && lane_index() % 2 == 0)
            sums[sum][threadIdx.x / 32].of[lane_index() / 2] = total;
    }
};

// Calls use(i, channel, pixel, counts) for the channels that this thread owns. Counts are 0 beyond
// the range, and for a pixel without its bit in `kept`.
template <typename Use>
__device__ __forceinline__ void each_count(
    const T* __restrict__ spectra, int64 depth, int channels, unsigned kept, Use use) {
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) {
        const T* const own = spectra + p * depth + threadIdx.x;
        const int length = (kept >> p & 1) * channels - threadIdx.x;
        T values[OWN];
#pragma unroll
        for (int i = 0; i < OWN; ++i) values[i] = i * THREADS < length ? own[i * THREADS] : T(0);
#pragma unroll
        for (int i = 0; i < OWN; ++i) use(i, int(threadIdx.x) + i * THREADS, p, float(values[i]));
    }
}

// Lets the other threads see this one's levels, once they have read the ones before.
__device__ __forceinline__ void publish(const ByPixel (&level)[OWN], ByPixel* levels) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN; ++i) levels[threadIdx.x + i * THREADS] = level[i];
    __syncthreads();
}

// A level that is NaN stays so, and does not spread. Only a negative value can make one.
__device__ __forceinline__ float clipped(float level, float mean) {
    return T(-1) > T(0) ? fminf(level, mean) : mean < level ? mean : level;
}

// Turns counts into their background. `neighbours` packs two channels in each number.
__device__ __forceinline__ void snip(
    ByPixel (&level)[OWN], const uint32* __restrict__ neighbours, int passes, ByPixel* levels) {
    publish(level, levels);
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int at = threadIdx.x + i * THREADS;
        const ByPixel left = at ? levels[at - 1] : ByPixel{};
        const ByPixel right = at + 1 < WIDTH ? levels[at + 1] : ByPixel{};
#pragma unroll
        for (int p = 0; p < PIXELS; ++p)
            level[i].of[p] =
                log1pf(log1pf((left.of[p] + level[i].of[p] + right.of[p]) * (1.f / 3)));
    }
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass, neighbours += WIDTH) {
        uint32 pairs[OWN];
#pragma unroll
        for (int i = 0; i < OWN; ++i) pairs[i] = __ldg(neighbours + threadIdx.x + i * THREADS);
        publish(level, levels);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const ByPixel left = levels[pairs[i] & 0xffff], right = levels[pairs[i] >> 16];
#pragma unroll
            for (int p = 0; p < PIXELS; ++p)
                level[i].of[p] = clipped(level[i].of[p], (left.of[p] + right.of[p]) * 0.5f);
        }
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i)
#pragma unroll
        for (int p = 0; p < PIXELS; ++p) level[i].of[p] = expm1f(expm1f(level[i].of[p]));
}

__device__ __forceinline__ float distance(float4 a, float4 b) {
    return fabsf(a.x - b.x) + fabsf(a.y - b.y) + fabsf(a.z - b.z) + fabsf(a.w - b.w);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit_nnls(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, const Banded matrix,
    const double* __restrict__ swept, const double* __restrict__ areas,
    const uint32* __restrict__ neighbours, int passes, int channels) {
    Scratch& s = workspace<Scratch>(spill);
    const int warp = warp_index(), size = matrix.size;

    each_turn(pixels, [&](int64 first) {
        unsigned kept = 0;
#pragma unroll
        for (int p = 0; p < PIXELS; ++p)
            kept |= (first + p < pixels && (!valid || valid[first + p])) << p;
        const auto put = [&](int row, int p, float value) {
            if (first + p < pixels)
                maps[row * pixels + first + p] = kept >> p & 1 ? value : nanf("");
        };
        if (!kept) {
            for (int cell = threadIdx.x; cell < (size + SUMS) * PIXELS; cell += THREADS)
                put(cell / PIXELS, cell % PIXELS, 0);
            return;
        }
        const T* const corner = spectra + first * depth + lo;
        ByPixel level[OWN] = {}, background = {}, residual = {}, magnitude = {};
        if (passes) {
            each_count(corner, depth, channels, kept, [&](int i, int, int p, float counts) {
                level[i].of[p] = counts;
            });
            snip(level, neighbours, passes, s.levels);
        }
        __syncthreads();
        each_count(corner, depth, channels, kept, [&](int i, int channel, int p, float counts) {
            const float found =
                isfinite(level[i].of[p]) && channel < channels ? level[i].of[p] : 0.f;
            reinterpret_cast<float*>(s.net[p])[channel] = counts - found;
            background.of[p] += found;
        });
        s.note(BACKGROUND, background);
        __syncthreads();
        // In float64, as collinear columns would amplify the rounding of these sums.
        matrix.project<double>(
            [&](int p) { return s.net[p]; },
            [&](int p, int j, double sum) { s.margins[p].side[j] = sum; });
        __syncthreads();

        if (warp < PIXELS) {
            Margins& margins = s.margins[warp];
            Tableau tableau(margins);
            tableau.fill([&](int row, int column) { return __ldg(swept + row * STRIDE + column); });
            tableau.pose([&](int j) { return double2{0, j < size ? -margins.side[j] : 0.0}; });
            tableau.solve();
            each_column([&](int j) {
                s.x[j].of[warp] = margins.solution[j];
                if (j < size) put(j, warp, margins.solution[j] * areas[j]);
            });
        }
        __syncthreads();
        matrix.predict(s.x, {}, [&](int p, int quad, float4 fitted) {
            residual.of[p] += distance(s.net[p][quad], fitted);
            magnitude.of[p] += distance(s.net[p][quad], {});
        });
        s.note(RESIDUAL, residual);
        s.note(MAGNITUDE, magnitude);
        __syncthreads();
        if (threadIdx.x < SUMS * PIXELS) {
            const int sum = threadIdx.x / PIXELS, p = threadIdx.x % PIXELS;
            float total = 0;
            for (int part = 0; part < WARPS; ++part) total += s.sums[sum][part].of[p];
            put(size + sum, p, total);
        }
    });
}
