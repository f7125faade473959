// The tokens of a Huffman block: literals, matches and the block's end.
//
// Where a token starts is known only from the one before it. But a decoder that sets out from a
// wrong bit soon falls into step with the right one, in about ten tokens. So each lane walks its
// own segment from a guess, and again from where the lane before it came out, until no lane's
// start changes. That is exact, and at worst as slow as one lane walking them all.

__shared__ uint16 batch[WARP];

struct Token {
    uint32 letter, letter_bits;      // a table's entry, and the bits with which it was found
    uint32 distance, distance_bits;  // these mean nothing unless the letter is a MATCH
    int next;

    DEVICE explicit Token(int bit) {
        const int word = bit >> 5;
        const uint32 middle = staged[word + 1];
        letter_bits = funnel(staged[word], middle, bit);
        letter = look_up(letter_table, LETTER_ROOT, letter_bits);
        distance_bits = funnel(letter_bits, funnel(middle, staged[word + 2], bit), letter);
        distance = look_up(distance_table, DISTANCE_ROOT, distance_bits);
        next = bit + consumed(letter) + (letter & MATCH ? consumed(distance) : 0);
    }

    DEVICE bool is_literal_or_match() const {
        if (symbol_of(letter) < END_OF_BLOCK) return true;
        return letter & MATCH && symbol_of(letter) < LETTERS && symbol_of(distance) < DISTANCES;
    }

    DEVICE int length() const {
        const int symbol = symbol_of(letter), extra = length_extra_bits(symbol);
        if (symbol < END_OF_BLOCK) return 1;
        if (symbol == LETTERS - 1) return 258;
        const int leading = symbol - 257 - 4 * extra;
        return 3 + (leading << extra) + low_bits(letter_bits >> (consumed(letter) - extra), extra);
    }

    DEVICE int source() const {
        if (!(letter & MATCH)) return LITERAL + symbol_of(letter);
        const int extra = distance_extra_bits(symbol_of(distance));
        const int leading = symbol_of(distance) - 2 * extra;
        const uint32 trailing = distance_bits >> (consumed(distance) - extra);
        return 1 + (leading << extra) + low_bits(trailing, extra);
    }
};

// Marks the tokens from `bit` to `stop`, within one segment, and returns where the next starts.
// The end of the block and invalid codes are walked over like any other token.
DEVICE int walk(int segment, int bit, int stop) {
#pragma unroll
    for (int i = 0; i < SEGMENT_WORDS; ++i) work.starts[segment * SEGMENT_WORDS + i] = 0;
    for (uint32 marks = 0; bit < stop;) {
        const int next = Token(bit).next;
        work.starts[bit >> 5] = marks |= 1u << (bit & 31);
        if ((next ^ bit) >= 32) marks = 0;
        bit = next;
    }
    return bit;
}

// Marks in `work.starts` every token that starts from `bit` to `stop`.
DEVICE void find_tokens(int bit, int stop) {
    Lanes<int> entry, exit, before;
    Lanes<bool> stale;
    EACH_LANE {
        // A guess in phase with the true start is right where all tokens have 2, 4 or 8 bits.
        entry[lane] = bit + lane * SEGMENT_BITS;
        before[lane] = max(lane - 1, 0);
        stale[lane] = true;
    }
    // After n passes the first n lanes are right.
    for (int pass = 0; pass < WARP && ballot(stale); ++pass) {
        EACH_LANE if (stale[lane])
            exit[lane] = walk(lane, entry[lane], min((lane + 1) * SEGMENT_BITS, stop));
        const Lanes<int> handed = gather(exit, before);
        EACH_LANE {
            stale[lane] = lane > 0 && lane * SEGMENT_BITS < stop && handed[lane] != entry[lane];
            if (stale[lane]) entry[lane] = handed[lane];
        }
    }
    synchronise();
}

// Lists in `batch` the token at `bit` and those after it, one for each lane. Returns how many.
DEVICE int list_tokens(int bit) {
    Lanes<uint32> marks;
    Lanes<int> count;
    EACH_LANE {
        const int word = (bit >> 5) + lane;
        marks[lane] = word < ROUND_WORDS ? work.starts[word] : 0;
        if (lane == 0) marks[lane] = (marks[lane] >> (bit & 31) | 1) << (bit & 31);
        count[lane] = count_ones(marks[lane]);
    }
    const Lanes<int> through = running_sum(count);
    EACH_LANE {
#pragma unroll 1
        for (int slot = through[lane] - count[lane]; slot < min(through[lane], WARP); ++slot) {
            batch[slot] = (bit & ~31) + 32 * lane + lowest_one(marks[lane]);
            marks[lane] &= marks[lane] - 1;
        }
    }
    synchronise();
    return min(of_lane(through, WARP - 1), WARP);
}

// Decodes up to the end of the block. Every batch consumes input, which bounds both loops.
DEVICE Outcome decode_tokens(Input& input, Window& window) {
    while (input.position < input.end) {
        int bit = input.stage<STAGED_WORDS>();
        const int stop = min(input.end - input.position + bit, int64(ROUND_BITS));
        find_tokens(bit, stop);
        while (bit < stop) {
            const int count = list_tokens(bit);
            Lanes<int> length, source, next, letter;
            Lanes<bool> halts;
            EACH_LANE {
                const Token token(batch[min(lane, count - 1)]);
                halts[lane] = !token.is_literal_or_match();
                length[lane] = halts[lane] ? 0 : token.length();
                source[lane] = halts[lane] ? LITERAL : token.source();
                next[lane] = token.next;
                letter[lane] = symbol_of(token.letter);
            }
            const uint32 halted = ballot(halts);
            const int last = halted ? lowest_one(halted) : count - 1;
            EACH_LANE if (lane > last) length[lane] = 0, source[lane] = LITERAL;
            bit = of_lane(next, last);
            if (const Outcome bad = window.append(length, source)) return bad;
            synchronise();
            if (halted) {
                input.move_to_staged(bit);
                return of_lane(letter, last) == END_OF_BLOCK ? DECODED : BAD_SYMBOL;
            }
        }
        input.move_to_staged(bit);
    }
    return TRUNCATED;
}
