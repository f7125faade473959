// A block's Huffman codes (RFC 1951, 3.2), as look-up tables that the lanes build together.
//
// A table has an entry for each value of the next ROOT bits. Where codes are longer than that, the
// entry links to a further table for the bits after them.
//
//   bits 0-4   how many bits to consume, with the extra bits; in a link, how many to look at
//   bits 5-13  the symbol; in a link, bits 5-14 are where its table starts
//   bit 14     a distance follows
//   bit 15     a link

constexpr uint32 MATCH = 1 << 14, LINK = 1 << 15;
constexpr int LONGEST_CODE = 15;
constexpr int END_OF_BLOCK = 256, LETTERS = 286, DISTANCES = 30, LENGTH_SYMBOLS = 19;
constexpr int FIXED_LETTERS = 288, FIXED_DISTANCES = 32;
constexpr uint32 UNASSIGNED = 511 << 5 | 1;
// The room is the most that any complete code can need, as zlib's enough.c counts it.
constexpr int LETTER_ROOT = 9, LETTER_ROOM = 852;
constexpr int DISTANCE_ROOT = 8, DISTANCE_ROOM = 402;
constexpr int LENGTH_ROOT = 7;

// Letters are the literals, the end of the block and the lengths of matches.
enum Alphabet { OF_LETTERS, OF_DISTANCES, OF_CODE_LENGTHS };

__shared__ uint16 letter_table[LETTER_ROOM];
__shared__ uint16 distance_table[DISTANCE_ROOM];

__shared__ union {
    struct {
        uint8 lengths[FIXED_LETTERS + FIXED_DISTANCES];
        uint16 sorted[FIXED_LETTERS];  // the entries in the order of their codes
        // The rest is by code length.
        int slots[LONGEST_CODE + 1];      // how many codes, and then the next slot in `sorted`
        uint16 limits[LONGEST_CODE + 1];  // the first code, as 15 bits, that is longer
        int16 offsets[LONGEST_CODE + 1];  // a code's slot less the code
    } header;
    uint32 starts[ROUND_WORDS];  // afterwards: a bit for each staged bit at which a token starts
} work;

DEVICE int consumed(uint32 entry) { return entry & 31; }
DEVICE int symbol_of(uint32 entry) { return entry >> 5 & 511; }

DEVICE int length_extra_bits(int symbol) {
    return symbol < 265 || symbol > 284 ? 0 : (symbol - 261) >> 2;
}

DEVICE int distance_extra_bits(int symbol) { return symbol < 4 ? 0 : (symbol >> 1) - 1; }

DEVICE uint32 look_up(const uint16* table, int root, uint32 bits) {
    const uint32 entry = table[low_bits(bits, root)];
    if (entry < LINK) return entry;
    return table[(entry >> 5) - (LINK >> 5) + low_bits(bits >> root, consumed(entry))];
}

DEVICE uint32 entry_of(Alphabet alphabet, int symbol, int length) {
    const uint32 entry = symbol << 5 | length;
    if (alphabet == OF_DISTANCES) return entry + distance_extra_bits(symbol);
    return symbol > END_OF_BLOCK ? entry + MATCH + length_extra_bits(symbol) : entry;
}

// The length of the code with which these 15 bits begin, the first bit highest.
DEVICE int length_of(int code) {
    int length = 0;
#pragma unroll
    for (int step = 8; step; step /= 2)
        if (code >= work.header.limits[length + step - 1]) length += step;
    return length;
}

DEVICE uint32 entry_for(int code) {
    if (code >= work.header.limits[LONGEST_CODE]) return UNASSIGNED;
    const int length = length_of(code);
    return work.header.sorted[work.header.offsets[length] + (code >> (LONGEST_CODE - length))];
}

// Orders the `count` symbols whose lengths start at `first`. False if zlib would refuse the code.
DEVICE bool sort_codes(Alphabet alphabet, int first, int count) {
    auto& header = work.header;
    EACH_LANE if (lane <= LONGEST_CODE) header.slots[lane] = 0;
    synchronise();
    EACH_LANE for (int symbol = lane; symbol < count; symbol += WARP)
        if (const int length = header.lengths[first + symbol]) increment(header.slots[length]);
    synchronise();

    Lanes<int> codes, shares;  // by length: how many, and how much of the 15-bit space they take
    EACH_LANE {
        codes[lane] = lane <= LONGEST_CODE ? header.slots[lane] : 0;
        shares[lane] = codes[lane] << (LONGEST_CODE - lane % 16);
    }
    const Lanes<int> slots = running_sum(codes), limits = running_sum(shares);
    const int used = of_lane(slots, WARP - 1), taken = of_lane(limits, WARP - 1);
    // The only incomplete codes allowed are no code at all, and one code of one bit.
    const bool lone = used == 0 || (used == 1 && taken == 1 << (LONGEST_CODE - 1));
    if (taken != 1 << LONGEST_CODE && (!lone || alphabet == OF_CODE_LENGTHS)) return false;
    EACH_LANE if (lane <= LONGEST_CODE) {
        header.slots[lane] = slots[lane] - codes[lane];
        header.limits[lane] = limits[lane];
        header.offsets[lane] = slots[lane] - (limits[lane] >> (LONGEST_CODE - lane));
    }
    synchronise();

    for (int row = 0; row < count; row += WARP) {
        Lanes<int> length, slot;
        EACH_LANE length[lane] = row + lane < count ? header.lengths[first + row + lane] : 0;
        const Lanes<uint32> alike = peers(length);
        EACH_LANE slot[lane] = header.slots[length[lane]] + count_ones(low_bits(alike[lane], lane));
        synchronise();
        EACH_LANE if (length[lane]) {
            header.sorted[slot[lane]] = entry_of(alphabet, row + lane, length[lane]);
            if (alike[lane] >> lane == 1) header.slots[length[lane]] = slot[lane] + 1;
        }
        synchronise();
    }
    return true;
}

DEVICE bool build_table(Alphabet alphabet, int first, int count) {
    synchronise();
    if (!sort_codes(alphabet, first, count)) return false;
    const bool letters = alphabet == OF_LETTERS;
    uint16* table = letters ? letter_table : distance_table;
    const int root = letters ? LETTER_ROOT : alphabet == OF_DISTANCES ? DISTANCE_ROOT : LENGTH_ROOT;
    const int room = letters ? LETTER_ROOM : DISTANCE_ROOM;
    EACH_LANE {
#pragma unroll 4
        for (int bits = lane; bits < 1 << root; bits += WARP)
            table[bits] = entry_for(reversed(bits) >> 17);
    }
    synchronise();

    const int step = 1 << (LONGEST_CODE - root), stop = work.header.limits[LONGEST_CODE];
    int next = 1 << root;
    for (int prefix = work.header.limits[root]; prefix < stop; prefix += step) {
        const int width = length_of(prefix + step - 1) - root;
        if (next + (1 << width) > room) return false;
        EACH_LANE {
            if (lane == 0) table[reversed(prefix) >> 17] = LINK | next << 5 | width;
            for (int bits = lane; bits < 1 << width; bits += WARP)
                table[next + bits] = entry_for(prefix | reversed(bits) >> (17 + root));
        }
        next += 1 << width;
    }
    synchronise();
    return true;
}

DEVICE void set_fixed_lengths() {
    EACH_LANE for (int i = lane; i < FIXED_LETTERS + FIXED_DISTANCES; i += WARP)
        work.header.lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < 288 ? 8 : 5;
}

// Reads the `count` code lengths of a dynamic block, whose own code has `listed` lengths.
// They take at most 57 + 316 * 7 + 14 bits.
DEVICE Outcome read_lengths(int& bit, int listed, int count) {
    auto& lengths = work.header.lengths;
    EACH_LANE if (lane < LENGTH_SYMBOLS) {
        // The order is 16, 17, 18, 0, and then outwards from 8: 8, 7, 9, 6, 10 and so on.
        const int symbol = lane < 4 ? (16 + lane) % 19 : lane % 2 ? 9 - lane / 2 : 6 + lane / 2;
        lengths[symbol] = lane < listed ? peek(bit + 3 * lane) & 7 : 0;
    }
    bit += 3 * listed;
    if (!build_table(OF_CODE_LENGTHS, 0, LENGTH_SYMBOLS)) return BAD_LENGTH_CODE;
    EACH_LANE for (int i = lane; i < count; i += WARP) lengths[i] = 0;
    synchronise();

    for (int done = 0, length = 0; done < count;) {
        const uint32 bits = peek(bit), entry = distance_table[low_bits(bits, LENGTH_ROOT)];
        const int symbol = symbol_of(entry);
        bit += consumed(entry);
        int repeats = 1;
        if (symbol < 16) {
            length = symbol;
        } else {
            const int extra = symbol == 18 ? 7 : symbol - 14;
            repeats = (symbol == 18 ? 11 : 3) + low_bits(bits >> consumed(entry), extra);
            bit += extra;
            if (done + repeats > count || (symbol == 16 && done == 0)) return BAD_REPEAT;
            if (symbol != 16) length = 0;
        }
        // Only zeros repeat more than six times, and they are there already.
        EACH_LANE if (lane < repeats) lengths[done + lane] = length;
        done += repeats;
    }
    synchronise();
    return lengths[END_OF_BLOCK] ? DECODED : NO_END_OF_BLOCK;
}

// Builds both tables of a block. `bit` moves from after the block's type to its first token.
DEVICE Outcome read_codes(bool fixed, int& bit) {
    int letters = FIXED_LETTERS, distances = FIXED_DISTANCES;
    if (fixed) {
        set_fixed_lengths();
    } else {
        const uint32 counts = peek(bit);
        bit += 14;
        letters = 257 + (counts & 31);
        distances = 1 + (counts >> 5 & 31);
        if (letters > LETTERS || distances > DISTANCES) return TOO_MANY_SYMBOLS;
        if (const Outcome bad = read_lengths(bit, 4 + (counts >> 10 & 15), letters + distances))
            return bad;
    }
    if (!build_table(OF_LETTERS, 0, letters)) return BAD_LETTER_CODE;
    return build_table(OF_DISTANCES, letters, distances) ? DECODED : BAD_DISTANCE_CODE;
}
