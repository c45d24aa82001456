// Moves elements between a side of a union, where they are consecutive, and a block of the union.
#pragma once

#include <bit>
#include <cstring>

#include "csrc/core/cpu/vec.h"
#include "csrc/sparse/union_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

constexpr int64_t kEntries = PlanBlock::kEntries;
/// An entry of several heads is moved as this many bytes, and the next one overwrites the excess.
constexpr int64_t kMostEntryBytes = 32;

template <typename T>
constexpr int64_t kMostHeads = kMostEntryBytes / sizeof(T);

/// Room for a block's entries, and for the excess of the last.
template <typename T>
using BlockBuffer = T[(kEntries + 1) * kMostHeads<T>];

template <typename T>
C10_ALWAYS_INLINE void move_entry(const T* from, int64_t heads, bool may_exceed, T* to) {
  may_exceed ? std::memcpy(to, from, kMostEntryBytes) : std::memcpy(to, from, heads * sizeof(T));
}

/// For each mask, the source of every 4-byte lane, or -1 for a gap. An element is `width` lanes.
template <int width>
static constexpr auto kSpreadLanes = [] {
  std::array<std::array<int8_t, 8>, 1 << (8 / width)> table{};
  for (size_t mask = 0; mask < table.size(); ++mask) {
    int8_t next = 0;
    for (int lane = 0; lane < 8; ++lane) {
      table[mask][lane] = (mask >> (lane / width) & 1) != 0 ? next++ : -1;
    }
  }
  return table;
}();

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
/// Moves eight 2-byte elements to where `lanes` say, which are as in the tables for 4-byte lanes.
C10_ALWAYS_INLINE void shuffle_16_bits(const std::array<int8_t, 8>& lanes, const void* source,
                                       void* out) {
  const __m128i elements = _mm_loadu_si64(&lanes);
  const __m128i low_bytes = _mm_add_epi8(elements, elements);
  const __m128i bytes = _mm_unpacklo_epi8(low_bytes, _mm_or_si128(low_bytes, _mm_set1_epi8(1)));
  const __m128i values = _mm_loadu_si128(static_cast<const __m128i*>(source));
  _mm_storeu_si128(static_cast<__m128i*>(out), _mm_shuffle_epi8(values, bytes));
}
#endif

/// Puts consecutive elements of `source` where `bits` are set, and zeros elsewhere.
template <typename T>
C10_ALWAYS_INLINE void spread(uint64_t bits, const T* source, [[maybe_unused]] int64_t readable,
                              T* out) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) >= 4) {
    if (readable >= kEntries) {
      for (int64_t i = 0; i < kEntries; i += kLanes<T>) {
        const unsigned mask = bits >> i & ((1U << kLanes<T>)-1);
#ifdef CPU_CAPABILITY_AVX512
        const __m512i packed = _mm512_loadu_si512(source);
        _mm512_storeu_si512(out + i, sizeof(T) == 4 ? _mm512_maskz_expand_epi32(mask, packed)
                                                    : _mm512_maskz_expand_epi64(mask, packed));
#else
        const __m256i lanes =
            _mm256_cvtepi8_epi32(_mm_loadu_si64(&kSpreadLanes<sizeof(T) / 4>[mask]));
        const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                            _mm256_andnot_si256(_mm256_srai_epi32(lanes, 31),
                                                _mm256_permutevar8x32_epi32(packed, lanes)));
#endif
        source += std::popcount(mask);
      }
      return;
    }
  } else if (sizeof(T) == 2 && readable >= kEntries) {
    for (int64_t i = 0; i < kEntries; i += 8, bits >>= 8) {
      shuffle_16_bits(kSpreadLanes<1>[bits & 0xFF], source, out + i);
      source += std::popcount(bits & 0xFF);
    }
    return;
  }
#endif
  std::fill_n(out, kEntries, T(0));
  for (; bits != 0; bits &= bits - 1) {
    out[std::countr_zero(bits)] = *source++;
  }
}

/// For each mask, the 4-byte lanes that it chooses, in order. An element is `width` lanes.
template <int width>
static constexpr auto kChosenLanes = [] {
  std::array<std::array<int8_t, 8>, 1 << (8 / width)> table{};
  for (size_t mask = 0; mask < table.size(); ++mask) {
    for (int8_t lane = 0, next = 0; lane < 8; ++lane) {
      if ((mask >> (lane / width) & 1) != 0) {
        table[mask][next++] = lane;
      }
    }
  }
  return table;
}();

/// The inverse of `spread`.
template <typename T>
C10_ALWAYS_INLINE void compress(uint64_t bits, const T* source, [[maybe_unused]] int64_t readable,
                                T* out) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) >= 4) {
    if (readable >= kEntries) {
      constexpr int64_t kStep = sizeof(__m256i) / sizeof(T);
      for (int64_t i = 0; i < kEntries; i += kStep) {
        const unsigned mask = bits >> i & ((1U << kStep) - 1);
        const __m256i lanes =
            _mm256_cvtepi8_epi32(_mm_loadu_si64(&kChosenLanes<sizeof(T) / 4>[mask]));
        const __m256i values = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + i));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                            _mm256_permutevar8x32_epi32(values, lanes));
        out += std::popcount(mask);
      }
      return;
    }
  } else if (sizeof(T) == 2 && readable >= kEntries) {
    for (int64_t i = 0; i < kEntries; i += 8, bits >>= 8) {
      shuffle_16_bits(kChosenLanes<1>[bits & 0xFF], source + i, out);
      out += std::popcount(bits & 0xFF);
    }
    return;
  }
#endif
  for (; bits != 0; bits &= bits - 1) {
    *out++ = source[std::countr_zero(bits)];
  }
}

/// The same for up to `kMostHeads` heads. `readable` counts entries.
template <typename T>
C10_ALWAYS_INLINE void spread(uint64_t bits, const T* source, int64_t readable, int64_t heads,
                              BlockBuffer<T>& out) {
  if (heads == 1) {
    return spread(bits, source, readable, out);
  }
  const bool may_exceed = readable >= kEntries + kMostHeads<T>;
  const T zeros[kMostHeads<T>] = {};
  for (int64_t entry = 0; entry < kEntries; ++entry, bits >>= 1) {
    // Indexing, where a choice would be a branch that is mispredicted half the time.
    move_entry(std::array{+zeros, source}[bits & 1], heads, may_exceed, out + entry * heads);
    source += (bits & 1) * heads;
  }
}

template <typename T>
C10_ALWAYS_INLINE void compress(uint64_t bits, const T* source, int64_t readable, int64_t heads,
                                BlockBuffer<T>& out) {
  if (heads == 1) {
    return compress(bits, source, readable, out);
  }
  const bool may_exceed = (readable - kEntries) * heads >= kMostHeads<T>;
  for (T* next = out; bits != 0; bits &= bits - 1, next += heads) {
    move_entry(source + std::countr_zero(bits) * heads, heads, may_exceed, next);
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
