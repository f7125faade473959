// Counts each line of `length` values of T into that line's evenly spaced bins.
//
// check: T=uint16
// check: T=float32

constexpr int LOCAL_BINS = 8192;

extern "C" __global__ void histogram(const T* values, int64 length, int64 depth, const bool* valid,
                                     const double* edges, int64 bins, int64 blocks_a_line,
                                     uint64* counts) {
    const int64 line = blockIdx.x / blocks_a_line;
    values += line * length, edges += line * (bins + 1), counts += line * bins;

    // Counts crowd into the lowest bins, where atomics on global memory would queue up.
    __shared__ unsigned local[LOCAL_BINS];
    const int local_bins = min(bins, int64(LOCAL_BINS));
    for (int bin = threadIdx.x; bin < local_bins; bin += blockDim.x) local[bin] = 0;
    __syncthreads();

    const double low = edges[0], high = edges[bins], scale = bins / (high - low);
    const int64 first = blockIdx.x % blocks_a_line * blockDim.x + threadIdx.x;
    for (int64 at = first; at < length; at += blocks_a_line * blockDim.x) {
        const double value = values[at];
        if (!(value >= low && value <= high) || (valid && !valid[at / depth])) continue;
        // The estimate can round into a neighbour; the edges decide.
        int bin = min(int64((value - low) * scale), bins - 1);
        while (value < edges[bin]) --bin;
        while (bin < bins - 1 && value >= edges[bin + 1]) ++bin;
        if (bin < LOCAL_BINS) atomicAdd(local + bin, 1u);
        else atomicAdd(counts + bin, uint64(1));
    }

    __syncthreads();
    for (int bin = threadIdx.x; bin < local_bins; bin += blockDim.x)
        if (local[bin]) atomicAdd(counts + bin, uint64(local[bin]));
}
