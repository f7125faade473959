// The output. Its latest bytes are in a ring in shared memory, from which they leave in whole
// aligned lines and are summed for Adler-32. Matches that reach further read the output itself.

constexpr int RING = 2048;
constexpr int LINE = 16 * WARP;
constexpr int ROWS = 4;  // of a byte a lane, whose sources are sought together
constexpr int STRIDE = ROWS * WARP;
constexpr int NEAR = RING - STRIDE;  // a stride may overshoot, which spoils the ring's oldest bytes
static_assert(NEAR >= LINE + STRIDE, "what is not near must have left the ring");
constexpr int LONG_MATCH = 192;

// A token's source is a distance, or LITERAL plus a byte.
constexpr int LITERAL = -(1 << 30);

struct alignas(16) Sixteen {
    uint32 words[4];
};

__shared__ union {
    uint8 bytes[RING];
    Sixteen wide[RING / 16];
} ring;

struct Window {
    uint8* base;                         // aligned; all positions count from here
    int first, position, flushed, stop;  // the chunk is from `first` to `stop`
    Lanes<uint64> sum, moment;           // of the bytes, and of each times its position

    DEVICE Window(uint8* target, int size) : flushed(0), sum{}, moment{} {
        first = position = uint64(target) % 16;
        base = reinterpret_cast<uint8*>(uint64(target) & ~uint64(15));
        stop = first + size;
    }

    // Takes a token from each lane. Lanes at the end may have a literal of length 0.
    DEVICE Outcome append(Lanes<int> length, Lanes<int> source) {
        Lanes<int> end = running_sum(length), start;
        Lanes<bool> too_far, is_long;
        EACH_LANE {
            end[lane] += position;
            start[lane] = end[lane] - length[lane];
            too_far[lane] = source[lane] > start[lane] - first;
            is_long[lane] = length[lane] >= LONG_MATCH && source[lane] <= LINE;
        }
        const int last = of_lane(end, WARP - 1);
        if (ballot(too_far)) return TOO_FAR;
        if (last > stop) return TOO_LONG;

        // Most of a spectrum may be one run of zeros, stored as long matches of one distance.
        for (uint32 longs = ballot(is_long);;) {
            const int head = lowest_one(longs);
            copy(start, source, longs ? of_lane(start, head) : last);
            if (!longs) return DECODED;
            const int distance = of_lane(source, head);
            Lanes<bool> differs;
            EACH_LANE differs[lane] = lane > head && source[lane] != distance;
            const uint32 others = ballot(differs), run = ~others & (others - 1);
            longs &= ~run;
            fill_if_constant(distance, of_lane(end, count_ones(run) - 1));
        }
    }

    DEVICE Outcome append_stored(const uint8* bytes, int count) {
        if (count > stop - position) return TOO_LONG;
        for (const int origin = position, last = position + count; position < last;) {
            const int until = min(last, flushed + LINE);
            Lanes<uint8> values[LINE / WARP];
            EACH_LANE {
#pragma unroll
                for (int row = 0; row < LINE / WARP; ++row)
                    values[row][lane] =
                        bytes[min(position + row * WARP + lane, until - 1) - origin];
#pragma unroll
                for (int row = 0; row < LINE / WARP; ++row)
                    if (const int at = position + row * WARP + lane; at < until)
                        ring.bytes[at & (RING - 1)] = values[row][lane];
            }
            advance(until);
        }
        return DECODED;
    }

    // Writes out what is left, and returns the Adler-32 of it all.
    DEVICE uint32 finish() {
        constexpr uint32 MODULUS = 65521;
        flush_bytes(position);
        const uint64 total = residue(sum, MODULUS);
        const uint64 weighted = position * total + MODULUS - residue(moment, MODULUS);
        return (position - first + weighted) % MODULUS << 16 | (1 + total) % MODULUS;
    }

private:
    // Carries out the tokens up to `until`, a byte a lane, however they depend on one another.
    DEVICE void copy(Lanes<int> start, Lanes<int> source, int until) {
        Lanes<bool> begun;
        EACH_LANE begun[lane] = start[lane] < position;
        int token = count_ones(ballot(begun)) - 1;
        while (position < until) {
            Lanes<int> from[ROWS], value[ROWS], root[ROWS];
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const int left = position + row * WARP;
                Lanes<int> place, owner;
                EACH_LANE place[lane] = start[lane] - left;
                const uint32 starts = mask_of(place);
                EACH_LANE owner[lane] = token + count_ones(starts << (WARP - 1 - lane));
                token += count_ones(starts);
                from[row] = value[row] = gather(source, owner);
                EACH_LANE {
                    const int distance = from[row][lane];
                    if (distance > NEAR) value[row][lane] = base[uint32(left + lane - distance)];
                    root[row][lane] = min(uint32(lane - distance), uint32(lane));
                }
            }
            // Where a byte comes from its own row, follow the chain to one that does not.
#pragma unroll
            for (int reach = 1; reach < WARP; reach *= 2)
#pragma unroll
                for (int row = 0; row < ROWS; ++row) root[row] = gather(root[row], root[row]);
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const int left = position + row * WARP;
                EACH_LANE if (uint32(from[row][lane]) <= NEAR)
                    value[row][lane] = ring.bytes[(left + lane - from[row][lane]) & (RING - 1)];
                const Lanes<int> bytes = gather(value[row], root[row]);
                synchronise();
                EACH_LANE ring.bytes[(left + lane) & (RING - 1)] = bytes[lane];
                synchronise();
            }
            advance(min(position + STRIDE, until));
        }
    }

    // If the last `distance` bytes are all the same, repeats that byte up to `until`.
    DEVICE void fill_if_constant(int distance, int until) {
        const uint8 byte = ring.bytes[(position - 1) & (RING - 1)];
        Lanes<bool> differs = {};
        EACH_LANE for (int back = 2 + lane; back <= distance; back += WARP)
            differs[lane] |= ring.bytes[(position - back) & (RING - 1)] != byte;
        if (ballot(differs)) return;
        const uint32 word = byte * 0x01010101u;
        EACH_LANE if (lane < (-position & 15)) ring.bytes[(position + lane) & (RING - 1)] = byte;
        while (position < until) {
            EACH_LANE if (const int at = flushed + 16 * lane; at >= position && at < until)
                ring.wide[(at & (RING - 1)) / 16] = {{word, word, word, word}};
            advance(min(until, flushed + LINE));
        }
    }

    // Moves on by at most a line.
    DEVICE void advance(int until) {
        position = until;
        synchronise();
        if (position < flushed + LINE) return;
        if (flushed < first) {
            flush_bytes(LINE);
        } else {
            EACH_LANE {
                const uint32 at = flushed + 16 * lane;
                const Sixteen bytes = ring.wide[at % RING / 16];
                *reinterpret_cast<Sixteen*>(base + at) = bytes;
                uint32 plain = 0, weighted = 0;
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    plain = dot(bytes.words[i], 0x01010101, plain);
                    weighted = dot(bytes.words[i], 0x03020100 + i * 0x04040404, weighted);
                }
                sum[lane] += plain;
                moment[lane] += uint64(at) * plain + weighted;
            }
        }
        flushed += LINE;
        synchronise();
    }

    // For the first and last lines, which may hold bytes that are not this chunk's.
    DEVICE void flush_bytes(int until) {
        EACH_LANE {
#pragma unroll 1
            for (int at = max(first, flushed) + lane; at < until; at += WARP) {
                const uint8 byte = base[at] = ring.bytes[at & (RING - 1)];
                sum[lane] += byte;
                moment[lane] += uint64(at) * byte;
            }
        }
    }
};
