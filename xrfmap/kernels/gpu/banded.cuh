// Products with a matrix whose columns are 0 outside a span, by one block. Include pivoting.cuh first.

__device__ __forceinline__ float4* in_fours(float* values) { return reinterpret_cast<float4*>(values); }

__device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

struct Banded {
    const float4* __restrict__ values;  // (columns, quads)
    const int2* __restrict__ spans;     // half-open, in quads of channels
    int columns, quads;

    // Calls use(quad, floor + A x) once for each quad.
    template <typename Use>
    __device__ __forceinline__ void predict(const double* x, float floor, Use use) const {
        const int lane = threadIdx.x % 32;
        for (int start = threadIdx.x - lane; start < quads; start += THREADS) {
            const int quad = min(start + lane, quads - 1);
            float4 sum = make_float4(floor, floor, floor, floor);
            for (int first = 0; first < columns; first += 32) {
                // Each lane looks at one column, and the warp then visits those that matter here.
                const int j = min(first + lane, columns - 1);
                const int2 span = spans[j];
                const float own = x[j];
                const bool matters = first + lane < columns && own > 0 && span.x < start + 32 && span.y > start;
                for (unsigned left = __ballot_sync(WHOLE_WARP, matters); left; left &= left - 1) {
                    const int next = __ffs(left) - 1;
                    const float4 a = __ldg(values + (first + next) * quads + quad);
                    const float amount = __shfl_sync(WHOLE_WARP, own, next);
                    sum.x += amount * a.x;
                    sum.y += amount * a.y;
                    sum.z += amount * a.z;
                    sum.w += amount * a.w;
                }
            }
            if (start + lane < quads) use(quad, sum);
        }
    }

    // Calls use(column, its product with `vector`) once for each column.
    template <typename Use>
    __device__ __forceinline__ void project(float* vector, Use use) const {
        const int lane = threadIdx.x % 32;
        for (int j = threadIdx.x / 32; j < columns; j += WARPS) {
            const int2 span = spans[j];
            float sum = 0;
            for (int quad = span.x + lane; quad < span.y; quad += 32)
                sum = add_dot(sum, __ldg(values + j * quads + quad), in_fours(vector)[quad]);
            sum = warp_sum(sum);
            if (lane == 0) use(j, sum);
        }
    }

    // Fills the tableau with A'WA of the `live` columns, times `scale` on both sides, which makes
    // its diagonal 1. Synchronises before and after.
    __device__ __forceinline__ void information(
        float* weights, const int* live, const Tableau& tableau, double* scale) const {
        constexpr int HELD = 3;
        const int lane = threadIdx.x % 32, size = tableau.size;
        for (int cell = threadIdx.x; cell < size * size; cell += THREADS) tableau.cells[cell] = 0;
        __syncthreads();
        for (int row = threadIdx.x / 32; row < size; row += WARPS) {
            const int2 span = spans[live[row]];
            // A stretch of the weighted column stays in registers while the later ones go by.
            // The wide continuum columns come last, and so have the fewest to meet.
            for (int start = span.x; start < span.y; start += 32 * HELD) {
                const int stop = min(start + 32 * HELD, span.y);
                float4 held[HELD];
#pragma unroll
                for (int i = 0; i < HELD; ++i) {
                    const int quad = min(start + 32 * i + lane, stop - 1);
                    const float4 a = __ldg(values + live[row] * quads + quad), w = in_fours(weights)[quad];
                    held[i] = make_float4(a.x * w.x, a.y * w.y, a.z * w.z, a.w * w.w);
                }
                for (int first = row; first < size; first += 32) {
                    const int j = live[min(first + lane, size - 1)];
                    const bool overlaps = first + lane < size && spans[j].x < stop && spans[j].y > start;
                    float own = 0;
                    for (unsigned left = __ballot_sync(WHOLE_WARP, overlaps); left; left &= left - 1) {
                        const int next = __ffs(left) - 1;
                        const float4* const other = values + __shfl_sync(WHOLE_WARP, j, next) * quads;
                        float sum = 0;
#pragma unroll
                        for (int i = 0; i < HELD; ++i) {
                            const int quad = start + 32 * i + lane;
                            if (quad < stop) sum = add_dot(sum, held[i], __ldg(other + quad));
                        }
                        sum = warp_sum(sum);
                        if (lane == next) own = sum;
                    }
                    if (overlaps) tableau.at(row, first + lane) += own;
                }
            }
            if (lane == 0) scale[row] = rsqrt(tableau.at(row, row) + 1e-6);
        }
        __syncthreads();
        for (int row = threadIdx.x / 32; row < size; row += WARPS) {
            for (int column = row + lane; column < size; column += 32) {
                const double scaled = tableau.at(row, column) * scale[row] * scale[column];
                tableau.at(row, column) = tableau.at(column, row) = column == row ? 1.0 + RIDGE : scaled;
            }
        }
        __syncthreads();
    }
};
