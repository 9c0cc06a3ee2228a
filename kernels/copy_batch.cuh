// Makes many copies of any sizes and alignments in one launch.
//
// The list is among the arguments, so that no memory has to outlive the launch and a graph can keep
// it. src/backend/cuda/batch.rs mirrors it.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 COPIES = 200;

struct Batch {
  u8* dst[COPIES];
  const u8* src[COPIES];
  u32 bytes[COPIES];
};

// Copies the aligned `Word`s between two ragged ends, which both sides have in the same places.
template <class Word>
static __device__ void copy(u8* __restrict__ dst, const u8* __restrict__ src, u32 bytes) {
  constexpr u32 WORD = sizeof(Word);
  const u32 thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;
  const u32 head = min(u32(-u64(dst) % WORD), bytes);
  const u32 words = (bytes - head) / WORD, tail = head + words * WORD;

  for (u32 i = thread; i < words; i += threads) {
    reinterpret_cast<Word*>(dst + head)[i] = reinterpret_cast<const Word*>(src + head)[i];
  }
  if (thread < head) dst[thread] = src[thread];
  if (thread < bytes - tail) dst[tail + thread] = src[tail + thread];
}

// The blocks that share an `x` make one copy.
extern "C" __global__ void copy_batch(const Batch batch) {
  u8* const dst = batch.dst[blockIdx.x];
  const u8* const src = batch.src[blockIdx.x];
  const u32 bytes = batch.bytes[blockIdx.x];
  const u64 skew = u64(dst) ^ u64(src);

  if (skew % sizeof(uint4) == 0) {
    copy<uint4>(dst, src, bytes);
  } else if (skew % sizeof(u32) == 0) {
    copy<u32>(dst, src, bytes);
  } else {
    copy<u8>(dst, src, bytes);
  }
}
