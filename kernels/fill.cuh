// Repeats a pattern of bytes over a range, whatever the element's size and the range's alignment.
//
// Only 16-byte stores reach the memory's limit, so the kernels see a range as aligned words between
// two ragged ends. src/backend/cuda/fill.rs picks the kernels and mirrors their arguments.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 WORD = sizeof(uint4);

// `words` words at `body`, with `head` bytes before and `tail` bytes after. One block has a thread
// for each byte of either end. The words repeat every `period`.
struct Span {
  uint4* body;
  u64 words;
  u32 period;
  u32 head;
  u32 tail;
};

// One period, beginning with the body's first byte.
union Pattern {
  uint4 words[16];
  u8 bytes[16 * WORD];
};

// As much of an element as fits among a kernel's arguments.
struct Piece {
  u8 bytes[4000];
};

static __device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// `i % period`, for `i` under 2^48 and a period under 2^16. Opening a device compiles these kernels,
// and each 64-bit division adds milliseconds to that.
static __device__ u32 phase(u64 i, u32 period) { return (u32(i >> 16) % period << 16 | u32(i & 0xffff)) % period; }

// Fills a span whose period fits in a Pattern.
extern "C" __global__ void fill(const Span span, const Pattern pattern) {
  const u64 i = thread_index();
  if (i < span.words) {
    span.body[i] = span.period == 1 ? pattern.words[0] : pattern.words[phase(i, span.period)];
  }
  if (blockIdx.x != 0) return;

  u8* const bytes = reinterpret_cast<u8*>(span.body);
  const u32 period = span.period * WORD;
  if (i < span.head) *(bytes - 1 - i) = pattern.bytes[period - 1 - threadIdx.x % period];
  if (i < span.tail) bytes[span.words * WORD + i] = pattern.bytes[phase(span.words, span.period) * WORD + i];
}

// Repeats the first `period` bytes of `piece` over `len` bytes.
extern "C" __global__ void seed(u8* dst, u32 len, u32 period, const Piece piece) {
  const u32 i = u32(thread_index());
  if (i < len) dst[i] = piece.bytes[i % period];
}

// Repeats the first `period` bytes of `dst` up to `len`.
extern "C" __global__ void repeat_bytes(u8* dst, u64 len, u64 period) {
  const u64 i = thread_index();
  if (period + i < len) dst[period + i] = dst[i % period];
}

// Fills the rest of a span whose head and first period are in place.
extern "C" __global__ void repeat_words(const Span span) {
  const u64 i = thread_index();
  if (i >= span.period && i < span.words) span.body[i] = span.body[i % span.period];

  u8* const bytes = reinterpret_cast<u8*>(span.body);
  if (i < span.tail) bytes[span.words * WORD + i] = bytes[span.words % span.period * WORD + i];
}
