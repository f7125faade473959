// The sum of the valid spectra over a fit range. Blocks split the channels in x, the pixels in y.
// check: T=uint32
// check: T=float32

extern "C" __global__ void fit_total(
    const T* __restrict__ spectra, const bool* __restrict__ valid, int64 pixels, int64 depth,
    int64 lo, int64 channels, double* total) {
    const int64 channel = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (channel >= channels) return;
    double sum = 0;
#pragma unroll 8
    for (int64 pixel = blockIdx.y; pixel < pixels; pixel += gridDim.y) {
        const double value = spectra[pixel * depth + lo + channel];
        sum += !valid || valid[pixel] ? value : 0.0;
    }
    atomicAdd(total + channel, sum);
}
