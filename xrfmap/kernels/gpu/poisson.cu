// Non-negative Poisson maximum likelihood, as in cpu/poisson.py. Each warp has a pixel.
// WIDTH and COARSE are the channels and the wide bins, padded to multiples of 128.
// check: T=uint32 WIDTH=1536 COARSE=384 STRIDE=40 BLOCKS=4 SHARED=1 WORKSPACE_BYTES=47680 EM_STEPS=10 PLAIN_STEPS=2 MOST_MOMENTUM=4 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=0.0001 RESOLUTION=2e-10 FEWEST_COUNTS=100 NEAR=50 PROGRESS=0.2 THRIFTY_STEPS=8 STAYING=2 APART=0.001 FLOOR=1e-12 RIDGE=4e-06
// check: T=float64 WIDTH=128 COARSE=128 STRIDE=600 BLOCKS=4 SHARED=0 WORKSPACE_BYTES=9000000 EM_STEPS=10 PLAIN_STEPS=2 MOST_MOMENTUM=4 NEWTON_STEPS=60 BACKTRACKS=12 TOLERANCE=0.0001 RESOLUTION=2e-10 FEWEST_COUNTS=100 NEAR=50 PROGRESS=0.2 THRIFTY_STEPS=8 STAYING=2 APART=0.001 FLOOR=1e-12 RIDGE=4e-06

constexpr int THREADS = 128;

#include "warps.cuh"
#include "pivoting.cuh"
#include "banded.cuh"
#include "likelihood.cuh"

// Calls use(channel, counts) over the padded range, by one warp.
template <typename Use>
__device__ __forceinline__ void each_count(const T* __restrict__ spectrum, int channels, Use use) {
    constexpr int IN_FLIGHT = WIDTH % 512 == 0 ? 16 : WIDTH % 384 == 0 ? 12 : 8;
#pragma unroll 1
    for (int first = lane_index(); first < WIDTH; first += 32 * IN_FLIGHT) {
        T values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            values[i] = first + 32 * i < channels ? spectrum[first + 32 * i] : T(0);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (WIDTH % (32 * IN_FLIGHT) == 0 || first + 32 * i < WIDTH)
                use(first + 32 * i, float(values[i]));
    }
}

// Leaves the diagonal of the scaled Fisher matrix's negative inverse in each pixel's margins.
// `floor` is one count spread over the range, so that no line is known perfectly.
__device__ __forceinline__ void invert_fisher(
    const Banded& binned, Scratch& s, Pixel& own, ByPixel floor) {
    binned.predict(s.trial, floor, [&](int p, int quad, float4 model) {
        s.pixels[p].work[quad] = over({1, 1, 1, 1}, model);
    });
    sum_information(binned, s, own);
    Tableau fisher(own.margins);
    take_information(fisher, own, binned.size);
#pragma unroll 1
    for (int j = binned.size - 1; j >= 0; --j)
        fisher.sweep(j, fmax(own.margins.diagonal[j], RIDGE));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit_poisson(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, float* __restrict__ maps, char* spill, const Banded matrix, const Banded coarse,
    const Banded binned, int channels, int bins, int lines) {
    Scratch& s = workspace<Scratch>(spill);
    __shared__ ByPixel floors;
    const int warp = warp_index();
    Pixel& own = s.pixels[warp];

    each_turn(pixels, [&](int64 first) {
        const int64 pixel = first + warp;
        const auto put = [&](int row, float value) { maps[row * pixels + pixel] = value; };
        const T* const spectrum = spectra + pixel * depth + lo;
        const bool kept = pixel < pixels && (!valid || valid[pixel]);
        float total = 0, least = 0;
        each_count(spectrum, kept ? channels : 0, [&](int channel, float y) {
            least = fminf(least, y);
            total += own.channels()[channel] = fmaxf(y, 0.f);
        });
        const bool negative = __any_sync(WHOLE_WARP, least < 0);
        total = warp_sum(total);
        if (total == 0 && pixel < pixels)
            for (int row = lane_index(); row < 2 * lines + 4; row += 32)
                put(row, !kept ? nanf("") : row == 2 * lines + 3 && negative);
        if (!__syncthreads_or(total > 0)) return;

        const float share = total > 0 ? 1 / total : 0.f;
        for (int bin = lane_index(); bin < COARSE; bin += 32) {
            float sum = 0;
            for (int at = bin * coarse.bin; at < min((bin + 1) * coarse.bin, WIDTH); ++at)
                sum += own.channels()[at];
            reinterpret_cast<float*>(own.coarse)[bin] = sum * share;
        }
        const bool converged = maximise(matrix, coarse, s, total, [&] {
            each_count(spectrum, channels, [&](int channel, float y) {
                own.channels()[channel] = fmaxf(y, 0.f) * share;
            });
        });

        const float unit = fmaxf(total, 1.f);
        float free = 0;
        each_column([&](int j) { free += (s.trial[j].of[warp] *= total / unit) > 0; });
        free = warp_sum(free);
        if (lane_index() == 0) floors.of[warp] = 1 / (unit * bins);
        __syncthreads();
        invert_fisher(binned, s, own, floors);
        matrix.predict(
            s.trial, {}, [&](int p, int quad, float4 model) { s.pixels[p].work[quad] = model; });
        __syncthreads();
        if (total == 0) return;

        for (int j = lane_index(); j < lines; j += 32) {
            put(j, s.trial[j].of[warp] * unit);
            put(lines + j, -own.margins.diagonal[j] * own.scale[j] * own.scale[j] * unit);
        }
        // Pearson's statistic, with one count added below the line to tame empty channels.
        float misfit = 0, expected = 0;
        each_count(spectrum, channels, [&](int channel, float y) {
            const float fitted = own.channels()[channel] * unit, weight = reciprocal(fitted + 1);
            misfit += (y - fitted) * weight * (y - fitted);
            expected += fitted * weight;
        });
        misfit = warp_sum(misfit);
        expected = warp_sum(expected);
        if (lane_index() == 0) {
            put(2 * lines, misfit);
            put(2 * lines + 1, expected * (1 - free / channels));
            put(2 * lines + 2, !converged);
            put(2 * lines + 3, negative);
        }
    });
}
