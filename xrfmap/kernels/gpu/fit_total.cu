// The sum of the valid spectra over a fit range. Blocks split the channels in x, the pixels in y.
// check: T=uint32
// check: T=float32

constexpr int IN_FLIGHT = 16;  // loads that a thread issues before it waits for the first

extern "C" __global__ void fit_total(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, int64 channels, double* total) {
    const int64 channel = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    double sum = 0;
    for (int64 first = blockIdx.y * IN_FLIGHT; first < pixels; first += gridDim.y * IN_FLIGHT) {
        const T* const column = spectra + first * depth + lo + channel;
        const int count = min(pixels - first, int64(IN_FLIGHT));
        T values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) values[i] = i < count ? column[i * depth] : T(0);
        if (valid) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (i < count && !valid[first + i]) values[i] = 0;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) sum += values[i];
    }
    atomicAdd(total + channel, sum);
}
