// What the decoding and the placing kernel are told of a chunk, and what became of it.

constexpr int RANK = 4;

struct Chunk {
    int64 start, size;  // of the stored bytes
    int64 skipped;      // a bit for each filter that was not applied
    uint8* decoded;     // where its bytes go
    int64 at_home;      // whether that is their place in the output already
    int64 corner[RANK];
};

enum Outcome : int {
    DECODED,
    OUTSIDE_INPUT,
    TOO_LARGE,
    BAD_FLETCHER32,
    BAD_HEADER,
    TRUNCATED,
    TOO_MANY_BLOCKS,
    BAD_BLOCK_TYPE,
    BAD_STORED_LENGTH,
    TOO_MANY_SYMBOLS,
    BAD_LENGTH_CODE,
    BAD_REPEAT,
    NO_END_OF_BLOCK,
    BAD_LETTER_CODE,
    BAD_DISTANCE_CODE,
    BAD_SYMBOL,
    TOO_FAR,
    TOO_LONG,
    TOO_SHORT,
    BAD_ADLER32,
};
