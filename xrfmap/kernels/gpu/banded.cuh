// Products of a matrix, whose columns are 0 outside a span, with a vector of each pixel.
// A whole block takes part, and channels go in fours. Include warps.cuh first.

template <typename Sum>
__device__ __forceinline__ Sum add_dot(Sum sum, float4 a, float4 b) {
    sum = fma(Sum(a.x), Sum(b.x), sum);
    sum = fma(Sum(a.y), Sum(b.y), sum);
    sum = fma(Sum(a.z), Sum(b.z), sum);
    return fma(Sum(a.w), Sum(b.w), sum);
}

__device__ __forceinline__ float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

// One instruction, where __fdividef spends three more on subnormal numbers.
__device__ __forceinline__ float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ __forceinline__ float4 over(float4 a, float4 b) {
    return times(a, {reciprocal(b.x), reciprocal(b.y), reciprocal(b.z), reciprocal(b.w)});
}

// Eight lanes' work: a product with one column, or with two, over a half-open span of quads.
struct alignas(16) Item {
    int column;
    int other;  // the second column; for a single one, whether the warp's other items are its rest
    int first, last;
};

// _banded.py lays it out.
struct Banded {
    const float4* values;  // (column, quad), in stretches of 32 quads: one for each lane
    const int* starts;     // of each stretch's visits, and their end
    const int2* visits;    // a column that reaches into a stretch, and a bit for each of its quads
    const Item* singles;   // all the columns
    const Item* pairs;     // each two whose spans meet, the later column first
    int single_count, pair_count, size, quads, bin;

    // Calls use(pixel, quad, floor + A x) once for each pixel and quad.
    template <typename Use>
    __device__ __forceinline__ void predict(const ByPixel* x, ByPixel floor, Use use) const {
#pragma unroll 1
        for (int stretch = warp_index(); stretch < quads / 32; stretch += WARPS) {
            const int quad = 32 * stretch + lane_index(), last = __ldg(starts + stretch + 1);
            float4 sums[PIXELS];
#pragma unroll
            for (int p = 0; p < PIXELS; ++p)
                sums[p] = {floor.of[p], floor.of[p], floor.of[p], floor.of[p]};
#pragma unroll 4
            for (int at = __ldg(starts + stretch); at < last; ++at) {
                const int2 visit = __ldg(visits + at);
                const bool covered = visit.y & 1u << lane_index();
                const float4 a = covered ? __ldg(values + (visit.x * quads + quad)) : float4{};
                const ByPixel amount = x[visit.x];
#pragma unroll
                for (int p = 0; p < PIXELS; ++p) {
                    sums[p].x = fma(amount.of[p], a.x, sums[p].x);
                    sums[p].y = fma(amount.of[p], a.y, sums[p].y);
                    sums[p].z = fma(amount.of[p], a.z, sums[p].z);
                    sums[p].w = fma(amount.of[p], a.w, sums[p].w);
                }
            }
#pragma unroll
            for (int p = 0; p < PIXELS; ++p) use(p, quad, sums[p]);
        }
    }

    // Calls use(pixel, column, sum) with each column's product with vector(pixel).
    template <typename Sum, typename Vector, typename Use>
    __device__ __forceinline__ void project(Vector vector, Use use) const {
        products<Sum, false>(singles, single_count, vector, [&](int p, Item item, Sum sum) {
            use(p, item.column, sum);
        });
    }

    // Calls use(pixel, row, column, sum) for the cells of A'WA, with weights(pixel) in W, that lie
    // on or below its diagonal and can be other than 0.
    template <typename Vector, typename Use>
    __device__ __forceinline__ void information(Vector weights, Use use) const {
        products<float, true>(pairs, pair_count, weights, [&](int p, Item item, float sum) {
            use(p, item.column, item.other, sum);
        });
    }

    // A warp takes four items at a time, which are about equally wide and share their shuffles.
    template <typename Sum, bool PAIRS, typename Vector, typename Use>
    __device__ __forceinline__ void products(
        const Item* items, int count, Vector vector, Use use) const {
        const int team = lane_index() / 8, lane = lane_index() % 8;
        const auto item_at = [&](int at) {
            const int4 item =
                at < count ? __ldg(reinterpret_cast<const int4*>(items + at)) : int4{};
            return Item{item.x, item.y, item.z, item.w};
        };
        Item next = item_at(4 * warp_index() + team);
#pragma unroll 1
        for (int first = 4 * warp_index(); first < count; first += 4 * WARPS) {
            const Item item = next;
            next = item_at(first + 4 * WARPS + team);
            const float4* const column = values + item.column * quads;
            const float4* const other = values + item.other * quads;
            Sum sums[PIXELS] = {};
#pragma unroll 1
            for (int quad = item.first + lane; quad < item.last; quad += 8) {
                float4 factor = __ldg(column + quad);
                if (PAIRS) factor = times(factor, __ldg(other + quad));
#pragma unroll
                for (int p = 0; p < PIXELS; ++p)
                    sums[p] = add_dot(sums[p], factor, vector(p)[quad]);
            }
            Sum sum = sums_of_eight(sums);
            const bool in_parts = !PAIRS && __any_sync(WHOLE_WARP, item.other);
            if (in_parts) sum = warp_sum(sum, 8, 16);
            if (lane % 2 == 0 && (in_parts ? team == 0 : first + team < count))
                use(lane / 2, item, sum);
        }
    }
};
