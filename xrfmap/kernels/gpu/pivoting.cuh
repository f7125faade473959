// Lawson and Hanson's active-set method on a swept tableau, by one warp. Include warps.cuh first.
// cpu/_pivoting.py explains the tableau.
//
// Its symmetric matrix is cut into tiles of 8 x 8, of which those on and below the diagonal are
// kept. A lane holds two cells of each, one above the other: in registers, if they are enough.

constexpr double DEPENDENT = 1e-11;
constexpr double FREE = -0.5;
constexpr double GRADIENT_TOLERANCE = 1e-12;
constexpr int PIVOTS_PER_COLUMN = 20;

constexpr int GROUPS = STRIDE / 8, TILES = GROUPS * (GROUPS + 1) / 2;
// Beyond 72 columns the compiler spills some of them, which still beats a loop over memory.
constexpr bool IN_REGISTERS = STRIDE <= 96;

// What all the lanes of the warp must see.
struct alignas(16) Margins {
    double line[STRIDE];  // the pivot's row, or the vector that the matrix is multiplied with
    double side[STRIDE], diagonal[STRIDE], solution[STRIDE];
    double2 tiles[IN_REGISTERS ? 1 : 32 * TILES];
};

// Calls use(group) for the groups of eight columns from `first` to before `last`. Registers can
// only be named by constants, which `group` then is.
template <typename Use>
__device__ __forceinline__ void each_group(int first, int last, Use use) {
    if constexpr (IN_REGISTERS) {
#pragma unroll
        for (int group = 0; group < GROUPS; ++group)
            if (group >= first && group < last) use(group);
    } else {
#pragma unroll 1
        for (int group = first; group < last; ++group) use(group);
    }
}

class Tableau {
  public:
    __device__ __forceinline__ explicit Tableau(Margins& margins) : m(margins) {}

    // From cell(row, column), which is 0 for the columns that pad.
    template <typename Cell>
    __device__ __forceinline__ void fill(Cell cell) {
        each_group(0, GROUPS, [&](int g) {
            each_group(0, g + 1, [&](int h) {
                tile(g, h) = {cell(row(g), column(h)), cell(row(g) + 1, column(h))};
            });
        });
        __syncwarp();
        each_column([&](int j) { m.diagonal[j] = cell(j, j); });
        __syncwarp();
    }

    // Sweeps a column out if it is free, and otherwise in. Leaves the right-hand side alone,
    // and returns the inverse of `diagonal`, which is the column's.
    __device__ __forceinline__ double sweep(int pivot, double diagonal) {
        const double inverse = 1 / diagonal;
        take_line(pivot, diagonal < FREE ? 1.0 : -1.0);
        each_column([&](int j) {
            m.diagonal[j] = (j == pivot ? 0.0 : m.diagonal[j]) - m.line[j] * (m.line[j] * inverse);
        });
        double factors[GROUPS];
        each_group(0, GROUPS, [&](int g) {
            factors[g] = m.line[column(g)] * inverse;
            const double2 lead = in_line(g);
            update_row(g, [&](int h, double2 cells) {
                return double2{cells.x - lead.x * factors[h], cells.y - lead.y * factors[h]};
            });
        });
        __syncwarp();
        return inverse;
    }

    // Sets the problem: the least of g'd + d'Gd / 2 over x + d >= 0, where at(j) is {x, g}.
    // Its solution starts at x, less the columns that are not free.
    template <typename At>
    __device__ __forceinline__ void pose(At at) {
        each_column([&](int j) {
            const double2 here = at(j);
            const bool free = m.diagonal[j] < FREE;
            m.solution[j] = free ? here.x : 0.0;
            m.side[j] = free ? here.x : -here.y;
            m.line[j] = free ? here.y : here.x;
        });
        __syncwarp();
        add_product();
    }

    // Moves the margins' solution to the optimum.
    __device__ __forceinline__ void solve() {
        double largest = 0;
        each_column([&](int j) { largest = fmax(largest, fabs(m.side[j])); });
        largest = __longlong_as_double(warp_max(__double_as_longlong(largest)));
#pragma unroll 1
        for (int turn = 0; turn < PIVOTS_PER_COLUMN * STRIDE; ++turn) {
            const int pivot = choose(largest * GRADIENT_TOLERANCE);
            if (pivot < 0) break;
            const double side = m.side[pivot], factor = side * sweep(pivot, m.diagonal[pivot]);
            each_column(
                [&](int j) { m.side[j] = (j == pivot ? 0.0 : m.side[j]) - m.line[j] * factor; });
        }
        __syncwarp();
    }

  private:
    Margins& m;
    double2 registers[IN_REGISTERS ? TILES : 1];

    // Where this lane's upper cell lies in the rows or columns of a group.
    static __device__ __forceinline__ int row(int g) { return 8 * g + lane_index() / 8 * 2; }
    static __device__ __forceinline__ int column(int h) { return 8 * h + lane_index() % 8; }

    __device__ __forceinline__ double2& tile(int g, int h) {
        const int at = g * (g + 1) / 2 + h;
        if constexpr (IN_REGISTERS) return registers[at];
        else return m.tiles[32 * at + lane_index()];
    }

    __device__ __forceinline__ double2& in_line(int g) {
        return reinterpret_cast<double2&>(m.line[row(g)]);
    }

    // Sets each tile(g, h) to updated(h, itself). From memory, several are on their way at once.
    template <typename Updated>
    __device__ __forceinline__ void update_row(int g, Updated updated) {
        constexpr int BATCH = IN_REGISTERS ? GROUPS : 12;
        for (int first = 0; first <= (IN_REGISTERS ? 0 : g); first += BATCH) {
            double2 batch[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + i <= g) batch[i] = tile(g, first + i);
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + i <= g) tile(g, first + i) = updated(first + i, batch[i]);
        }
    }

    // Moves the pivot's row to the margins, with `own` on the diagonal. Its row and column are
    // left at 0, so that the sweep needs no rule for them.
    __device__ __forceinline__ void take_line(int pivot, double own) {
        __syncwarp();
        each_group(pivot / 8, pivot / 8 + 1, [&](int home) {
            if (column(home) == pivot)
                each_group(
                    home, GROUPS, [&](int g) { in_line(g) = tile(g, home), tile(g, home) = {}; });
            const auto take = [&](double& cell, int h) {
                if (h < home) m.line[column(h)] = cell;
                cell = 0;
            };
            if (row(home) == pivot)
                each_group(0, home + 1, [&](int h) { take(tile(home, h).x, h); });
            if (row(home) + 1 == pivot)
                each_group(0, home + 1, [&](int h) { take(tile(home, h).y, h); });
        });
        __syncwarp();
        if (lane_index() == 0) m.line[pivot] = own;
        __syncwarp();
    }

    // Adds the matrix times the margins' line to the right-hand side.
    __device__ __forceinline__ void add_product() {
        each_group(0, GROUPS, [&](int g) {
            double upper = 0, lower = 0;
            each_group(0, g + 1, [&](int h) {
                upper += tile(g, h).x * m.line[column(h)];
                lower += tile(g, h).y * m.line[column(h)];
            });
            const double sum = warp_sum(paired_sums(upper, lower, 1), 2, 4);
            if (lane_index() % 8 < 2) m.side[row(g) + lane_index() % 2] += sum;
        });
        __syncwarp();
        // The tiles above the diagonal, by their mirror images.
        each_group(0, GROUPS - 1, [&](int h) {
            double sum = 0;
            each_group(h + 1, GROUPS, [&](int g) {
                sum += tile(g, h).x * in_line(g).x + tile(g, h).y * in_line(g).y;
            });
            sum = warp_sum(sum, 8, 16);
            if (lane_index() < 8) m.side[column(h)] += sum;
        });
        __syncwarp();
    }

    // Moves the solution, and returns the column to sweep next, or -1 at the optimum.
    __device__ __forceinline__ int choose(double tolerance) {
        // Positive doubles sort as their bits do. A column that must leave outranks all others,
        // and the lowest bits carry the column. Of those already at 0, the most negative leaves.
        constexpr uint64 LEAVES = 1ull << 63, COLUMN = 0xffff;
        constexpr double TINY = 1e-100;
        double* const x = m.solution;
        uint64 best = 0;
        each_column([&](int j) {
            const double value = m.side[j], diagonal = m.diagonal[j];
            uint64 key = 0;
            if (diagonal < FREE && value < 0)
                key = LEAVES | __double_as_longlong(1 - value / (x[j] + TINY));
            if (diagonal > DEPENDENT && value > tolerance) key = __double_as_longlong(value);
            if (key) key = (key | COLUMN) - j;
            best = key > best ? key : best;
        });
        best = warp_max(best);
        __syncwarp();
        const int pivot = best ? int(COLUMN - (best & COLUMN)) : -1;
        double step = best & LEAVES ? 0.0 : 1.0;
        if (best & LEAVES && x[pivot] > 0) step = x[pivot] / (x[pivot] - m.side[pivot]);
        __syncwarp();
        each_column([&](int j) {
            const double moved = x[j] + step * (m.side[j] - x[j]);
            x[j] = m.diagonal[j] < FREE && moved > 0 && j != pivot ? moved : 0.0;
        });
        return pivot;
    }
};
