// Undoes Fletcher-32 and gzip (a zlib stream, RFC 1950 and 1951), with one warp for each chunk.
//
// The stored bytes may be anything. A chunk is DECODED only if zlib would give the same bytes, and
// nothing is written outside its `decoded` bytes.
//
// check:

#include "inflate_warp.cuh"
#include "inflate_chunk.cuh"
#include "inflate_input.cuh"
#include "inflate_codes.cuh"
#include "inflate_window.cuh"
#include "inflate_tokens.cuh"

constexpr int64 MOST_BYTES = 1 << 30;  // so that positions fit in an int, and sums in 64 bits
constexpr int HEADER_WORDS = 3 * WARP;

enum BlockType { STORED, FIXED, DYNAMIC };

DEVICE bool is_zlib_header(const uint8* bytes) {
    const bool deflate = (bytes[0] & 15) == 8 && bytes[0] >> 4 <= 7, dictionary = bytes[1] & 32;
    return deflate && !dictionary && (bytes[0] << 8 | bytes[1]) % 31 == 0;
}

DEVICE Outcome decode_stored(Input& input, Window& window) {
    const uint8* header = input.take(4);
    if (!header) return TRUNCATED;
    const int count = header[0] | header[1] << 8;
    if ((header[2] | header[3] << 8) != (count ^ 0xffff)) return BAD_STORED_LENGTH;
    const uint8* bytes = input.take(count);
    return bytes ? window.append_stored(bytes, count) : TRUNCATED;
}

DEVICE Outcome decode_blocks(Input& input, Window& window) {
    // A block costs tens of microseconds even if it is empty. No compressor makes this many for so
    // little, and a stream of nothing else would hold the card for minutes.
    for (int blocks = 0; blocks < 256 + (window.position - window.first) / 64; ++blocks) {
        if (input.position + 3 > input.end) return TRUNCATED;
        int bit = input.stage<HEADER_WORDS>();
        const bool last = peek(bit) & 1;
        const int type = peek(bit) >> 1 & 3;
        bit += 3;
        if (type > DYNAMIC) return BAD_BLOCK_TYPE;
        if (type != STORED)
            if (const Outcome bad = read_codes(type == FIXED, bit)) return bad;
        input.move_to_staged(bit);
        const Outcome bad =
            type == STORED ? decode_stored(input, window) : decode_tokens(input, window);
        if (bad || last) return bad;
    }
    return TOO_MANY_BLOCKS;
}

DEVICE Outcome decode(const uint8* bytes, int size, bool gzip, bool fletcher32, Window window) {
    if (fletcher32) {
        size -= 4;
        if (size < 0 || !fletcher32_holds(bytes, size)) return BAD_FLETCHER32;
    }
    Input input(bytes, size);
    if (gzip && !(input.take(2) && is_zlib_header(bytes))) return BAD_HEADER;
    if (const Outcome bad = gzip ? decode_blocks(input, window) : window.append_stored(bytes, size))
        return bad;
    if (window.position < window.stop) return TOO_SHORT;
    const uint32 adler32 = window.finish();
    if (!gzip) return DECODED;
    const uint8* sum = input.take(4);
    if (!sum) return TRUNCATED;
    const uint32 expected = uint32(sum[0]) << 24 | sum[1] << 16 | sum[2] << 8 | sum[3];
    return adler32 == expected ? DECODED : BAD_ADLER32;
}

// `gzip` and `fletcher32` are those filters' bits in `skipped`, or 0 for one that is not used.
extern "C" __global__ void __launch_bounds__(WARP)
    inflate(const uint8* packed, int64 packed_bytes, const int64* table, int64 chunk_bytes,
            int64 gzip, int64 fletcher32, int32* outcomes) {
    const Chunk chunk = chunk_of_block(table);
    Outcome outcome;
    if (chunk.start < 0 || chunk.size < 0 || chunk.size > packed_bytes - chunk.start)
        outcome = OUTSIDE_INPUT;
    else if (chunk.size > MOST_BYTES || chunk_bytes > MOST_BYTES)
        outcome = TOO_LARGE;
    else
        outcome = decode(packed + chunk.start, chunk.size, gzip & ~chunk.skipped,
                         fletcher32 & ~chunk.skipped, Window(chunk.decoded, chunk_bytes));
    EACH_LANE if (lane == 0) outcomes[blockIdx.x] = outcome;
}
