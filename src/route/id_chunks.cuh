#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/kernel.cuh"
#include "plan/split.hpp"

// Lets many blocks count and rank a sequence of ids with the same result as one loop.
namespace trimtab::cuda {

inline constexpr int kChunkThreads = 512;

// A sequence of ids cut into chunks, one for each block, with the counts that link the chunks. A
// block cuts its chunk again, into one interval for each warp.
struct IdChunks {
  static constexpr int kMaxChunks = 128;
  static constexpr int kMaxWarps = kChunkThreads / Warp::size();
  static constexpr int kMaxCounters = 4096;  // per block, unless one warp needs more

  int id_count;
  int bin_count;
  int32_t* words;
  int warp_count = std::clamp(lesser(kMaxCounters / bin_count, id_count / 32), 1, kMaxWarps);
  int ids_per_warp = greater(
      round_up(ceil_div<int64_t>(id_count, kMaxChunks* warp_count), int64_t{32}), int64_t{32});
  int chunk_count = greater(ceil_div<int64_t>(id_count, ids_per_warp* warp_count), int64_t{1});

  // [bins]: a chunk's counts, which `scan_kernel` replaces with those of all earlier chunks.
  constexpr int32_t* get_counts(int chunk) const { return words + chunk * bin_count; }
  constexpr int32_t* get_totals() const { return get_counts(chunk_count); }
  // [chunks]: the number of ids from each chunk's first invalid id on, or 0.
  constexpr int32_t* get_invalid_suffixes() const { return get_counts(chunk_count + 1); }
  // Enough for any smaller number of bins too.
  static constexpr std::size_t count_words(int id_count, int bin_count) {
    const std::size_t chunks = std::clamp<int64_t>(ceil_div<int64_t>(id_count, 32), 1, kMaxChunks);
    return (chunks + 1) * bin_count + chunks;
  }

  // The calling warp's interval of ids.
  TRIMTAB_DEVICE Interval get_warp_interval() const {
    const int64_t begin = int64_t{block_index() * warp_count + get_warp_index()} * ids_per_warp;
    return {static_cast<int32_t>(lesser<int64_t>(begin, id_count)),
            static_cast<int32_t>(lesser<int64_t>(begin + ids_per_warp, id_count))};
  }

  Launch get_launch(int shared_word_count, Stream stream) const {
    return {chunk_count, warp_count * Warp::size(), sizeof(int32_t) * shared_word_count, stream};
  }
};

// Calls count(interval, counters) in each warp, and stores the block's counters.
template <class Count>
TRIMTAB_DEVICE void count_chunk(const IdChunks& chunks, Count count) {
  int32_t* counters = shared_words();
  BlockLanes{}.for_each(chunks.bin_count + 1, [&](int bin) { counters[bin] = 0; });
  count(chunks.get_warp_interval(), counters);
  BlockLanes{}.for_each(chunks.bin_count,
                        [&](int bin) { chunks.get_counts(block_index())[bin] = counters[bin]; });
}

// A block takes 32 bins, and each of its warps a few chunks. Returns the total of this thread's bin
// to the last warp.
TRIMTAB_DEVICE int32_t scan_chunks(const IdChunks& chunks) {
  constexpr int kChunksPerWarp = IdChunks::kMaxChunks / IdChunks::kMaxWarps;
  const int bin = block_index() * Warp::size() + Warp::index();
  const int warp = get_warp_index();
  const int chunk_count = bin < chunks.bin_count ? chunks.chunk_count - warp * kChunksPerWarp : 0;
  const int first = warp * kChunksPerWarp * chunks.bin_count + bin;
  int32_t counts[kChunksPerWarp]{};
  int32_t sum = 0;
  for (int i = 0; i < kChunksPerWarp; ++i) {
    if (i < chunk_count) counts[i] = chunks.words[first + i * chunks.bin_count];
  }
  for (const int32_t count : counts) sum += count;
  shared_words()[Block::index()] = sum;
  Block::sync();
  sum = 0;
  for (int earlier = 0; earlier < IdChunks::kMaxWarps; ++earlier)
    sum += earlier < warp ? shared_words()[earlier * Warp::size() + Warp::index()] : 0;
  for (int i = 0; i < kChunksPerWarp; ++i) {
    if (i < chunk_count) chunks.words[first + i * chunks.bin_count] = sum;
    sum += counts[i];
  }
  return sum;
}

// Writes the totals to `totals` [total_count], which is padded with zeros.
TRIMTAB_DEVICE void scan_and_store(const IdChunks& chunks, int32_t* totals, int total_count) {
  const int32_t total = scan_chunks(chunks);
  const int bin = block_index() * Warp::size() + Warp::index();
  if (Block::index() >= kChunkThreads - Warp::size() && bin < total_count) totals[bin] = total;
}

inline Launch get_scan_launch(int bin_count, int extra_blocks, Stream stream) {
  return {ceil_div(bin_count, Warp::size()) + extra_blocks, kChunkThreads,
          sizeof(int32_t) * kChunkThreads, stream};
}

// Returns the calling warp's row of `counters` [warps, bins]. On entry `starts` [bins] has where
// the block starts in each bin; the row has where the warp starts.
template <class Keys>
TRIMTAB_DEVICE int32_t* find_warp_starts(const IdChunks& chunks, Keys keys, int id_count,
                                         const int32_t* starts, int32_t* counters) {
  int32_t* own = counters + get_warp_index() * chunks.bin_count;
  WarpLanes{}.for_each(chunks.bin_count, [&](int bin) { own[bin] = 0; });
  WarpLanes{}.histogram(id_count, keys, own);
  wait_for_shared_copies();
  BlockLanes{}.for_each(chunks.bin_count, [&](int bin) {
    int32_t counts[IdChunks::kMaxWarps]{};
    for (int warp = 0; warp < IdChunks::kMaxWarps; ++warp) {
      if (warp < chunks.warp_count) counts[warp] = counters[warp * chunks.bin_count + bin];
    }
    int32_t start = starts[bin];
    for (int warp = 0; warp < IdChunks::kMaxWarps; ++warp) {
      if (warp < chunks.warp_count) counters[warp * chunks.bin_count + bin] = start;
      start += counts[warp];
    }
  });
  return own;
}

}  // namespace trimtab::cuda
