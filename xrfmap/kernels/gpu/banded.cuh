// Products with a matrix whose columns are 0 outside a span, by one block.
// Channels go in fours. Include pivoting.cuh first.

__device__ __forceinline__ float4* in_fours(float* values) {
    return reinterpret_cast<float4*>(values);
}

__device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ __forceinline__ double add_dot(double sum, float4 a, float4 b) {
    return sum + double(a.x) * b.x + double(a.y) * b.y + double(a.z) * b.z + double(a.w) * b.w;
}

__device__ __forceinline__ float4 times(float4 a, float4 b) {
    return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}

template <typename Number>
__device__ __forceinline__ Number sum_of_eight(Number value) {
    for (int offset = 4; offset; offset /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, offset);
    return value;
}

// Each two columns whose spans meet, and the span that they share, the widest first.
struct Overlaps {
    const int4* pairs;
    int count;
};

// CHANNELS, with the padding of 0 at their end, are a multiple of 128: a quad for each lane.
template <int CHANNELS>
struct Banded {
    static constexpr int QUADS = CHANNELS / 4;

    const float4* __restrict__ values;  // (columns, QUADS)
    const int2* __restrict__ spans;     // half-open, in quads, on multiples of 8
    int columns;

    // Calls use(quad, floor + A x) once for each quad.
    template <typename Use>
    __device__ __forceinline__ void predict(const double* x, float floor, Use use) const {
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int start = 32 * warp_index(); start < QUADS; start += THREADS) {
            float4 sum = make_float4(floor, floor, floor, floor);
#pragma unroll 1
            for (int first = 0; first < columns; first += 32) {
                // Each lane looks at one column, and the warp then visits those that matter here.
                const int j = min(first + lane, columns - 1);
                const int2 span = __ldg(spans + j);
                const float own = x[j];
                const bool matters =
                    first + lane < columns && own > 0 && span.x < start + 32 && span.y > start;
                const float4* const here = values + first * QUADS + start + lane;
                for (unsigned left = __ballot_sync(WHOLE_WARP, matters); left;) {
                    const unsigned next = 31 - __clz(left);
                    left ^= 1u << next;
                    const float4 a = __ldg(here + next * QUADS);
                    const float amount = __shfl_sync(WHOLE_WARP, own, next);
                    sum.x += amount * a.x;
                    sum.y += amount * a.y;
                    sum.z += amount * a.z;
                    sum.w += amount * a.w;
                }
            }
            use(start + lane, sum);
        }
    }

    // Calls use(column, its product with `vector`) once for each column. Eight lanes take one:
    // neighbouring columns are about equally wide, and four sums share their shuffles.
    template <typename Sum, typename Use>
    __device__ __forceinline__ void project(float* vector, Use use) const {
#pragma unroll 1
        for (int first = 4 * warp_index(); first < columns; first += 4 * WARPS) {
            const int j = first + threadIdx.x % 32 / 8, lane = threadIdx.x % 8;
            const int2 span = j < columns ? __ldg(spans + j) : int2{0, 0};
            const float4* column = values + j * QUADS + span.x + lane;
            const float4* other = in_fours(vector) + span.x + lane;
            Sum sum = 0;
#pragma unroll 1
            for (int left = span.y - span.x; left > 0; left -= 32, column += 32, other += 32) {
#pragma unroll
                for (int i = 0; i < 32; i += 8)
                    if (i < left) sum = add_dot(sum, __ldg(column + i), other[i]);
            }
            sum = sum_of_eight(sum);
            if (lane == 0 && j < columns) use(j, sum);
        }
    }

    // Fills the tableau with A'WA, times `scale` on both sides, which makes its diagonal
    // 1 + ridge. `place` has each column's row there, or -1. Synchronises before and after.
    __device__ __forceinline__ void information(
        const Overlaps& overlaps, float* weights, const int* place, const Tableau& tableau,
        double* scale, double ridge) const {
        const int lane = threadIdx.x % 8, size = tableau.size;
        for (int cell = threadIdx.x; cell < size * STRIDE; cell += THREADS) tableau.cells[cell] = 0;
        __syncthreads();
#pragma unroll 1
        for (int first = 4 * warp_index(); first < overlaps.count; first += 4 * WARPS) {
            const int4 pair =
                __ldg(overlaps.pairs + min(first + int(threadIdx.x % 32 / 8), overlaps.count - 1));
            const int row = place[pair.x], column = place[pair.y];
            const bool wanted = row >= 0 && column >= 0;
            const float4* a = values + pair.x * QUADS + pair.z + lane;
            const float4* b = values + pair.y * QUADS + pair.z + lane;
            const float4* w = in_fours(weights) + pair.z + lane;
            float sum = 0;
#pragma unroll 1
            for (int left = wanted ? pair.w - pair.z : 0; left > 0;
                 left -= 16, a += 16, b += 16, w += 16) {
                sum = add_dot(sum, times(__ldg(a), w[0]), __ldg(b));
                if (left > 8) sum = add_dot(sum, times(__ldg(a + 8), w[8]), __ldg(b + 8));
            }
            sum = sum_of_eight(sum);
            if (wanted && lane == 0) tableau.at(row, column) = tableau.at(column, row) = sum;
        }
        __syncthreads();
        for (int row = threadIdx.x; row < size; row += THREADS)
            scale[row] = rsqrtf(tableau.at(row, row) + 1e-6);
        __syncthreads();
        for (int cell = threadIdx.x; cell < size * STRIDE; cell += THREADS) {
            const int row = cell / STRIDE, column = min(cell % STRIDE, size - 1);
            tableau.cells[cell] =
                column == row ? 1 + ridge : tableau.cells[cell] * (scale[row] * scale[column]);
        }
        __syncthreads();
    }
};
