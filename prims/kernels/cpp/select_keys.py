"""C++ for `kth`: a stable quickselect on vectors of (key, index) pairs.

A key is an integer that orders as its element does. `select.py` defines `Raw` (an element's
bits), `Key`, `INFINITE` (the bits of infinity, or 0 for integers) and `VECTOR_BYTES`.
"""

_VECTORS = """
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <omp.h>
#include <sys/mman.h>
#if VECTOR_BYTES >= 32
#include <immintrin.h>
constexpr int LANES = VECTOR_BYTES / sizeof(Key);
#else
constexpr int LANES = 1;
#endif

constexpr Key LEAST = std::numeric_limits<Key>::min(), GREATEST = std::numeric_limits<Key>::max();
template <class T> struct VectorOf {
  typedef T type __attribute__((vector_size(LANES * sizeof(T))));
};
using Vector = VectorOf<Key>::type;
using Mask = unsigned;  // a bit a lane

template <class T> static inline auto load(const T* from) {
  typename VectorOf<T>::type v;
  memcpy(&v, from, sizeof v);
  return v;
}
static inline void store(Key* to, Vector v) { memcpy(to, &v, sizeof v); }
static inline Vector splat(Key x) { return Vector{} + x; }
static inline Vector lane_numbers() {
  Vector v;
#pragma GCC unroll 16
  for (int l = 0; l < LANES; l++) v[l] = l;
  return v;
}
static inline Mask first_lanes(int64_t n) { return (1u << std::min<int64_t>(n, LANES)) - 1; }
static inline int count(Mask m) { return __builtin_popcount(m); }

// `compress` moves the lanes of a mask to the front, in order.
#if VECTOR_BYTES == 64
static inline Mask less(Vector a, Vector b) {
  return LANES == 16 ? _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b)
                     : _mm512_cmplt_epi64_mask((__m512i)a, (__m512i)b);
}
static inline Vector compress(Vector v, Mask m) {
  return (Vector)(LANES == 16 ? _mm512_mask_compress_epi32((__m512i)v, m, (__m512i)v)
                              : _mm512_mask_compress_epi64((__m512i)v, m, (__m512i)v));
}
#elif VECTOR_BYTES == 32
static inline Mask less(Vector a, Vector b) {
  return LANES == 8 ? _mm256_movemask_ps((__m256)(a < b)) : _mm256_movemask_pd((__m256d)(a < b));
}
constexpr struct Shuffles {
  alignas(32) int32_t words[1 << LANES][8] = {};
  constexpr Shuffles() {
    for (int m = 0; m < 1 << LANES; m++)
      for (int word = 0, kept = 0; word < 8; word++)
        if (m >> (word * LANES / 8) & 1) words[m][kept++] = word;
  }
} SHUFFLES;
static inline Vector compress(Vector v, Mask m) {
  return (Vector)_mm256_permutevar8x32_epi32((__m256i)v, *(const __m256i*)SHUFFLES.words[m]);
}
#else
static inline Mask less(Vector a, Vector b) { return a[0] < b[0]; }
static inline Vector compress(Vector v, Mask) { return v; }
#endif

// By doubling, since compilers widen lane by lane when asked for more at once.
template <class V> static inline Vector widened(V v) {
  if constexpr (sizeof v == sizeof(Vector)) return (Vector)v;
  else if constexpr (sizeof v[0] == 1)
    return widened(__builtin_convertvector(v, VectorOf<int16_t>::type));
  else if constexpr (sizeof v[0] == 2)
    return widened(__builtin_convertvector(v, VectorOf<int32_t>::type));
  else return __builtin_convertvector(v, Vector);
}

// Both zeros have one key, and so have all NaNs. `flip` is -1 to reverse the order, or else 0.
static inline Vector to_keys(Vector bits, Key flip) {
  if constexpr (INFINITE != 0) {
    Vector size = bits & Key(std::numeric_limits<Raw>::max());
    bits = size > INFINITE ? splat(INFINITE + 1) : bits < 0 ? -size : size;
  } else if constexpr (Raw(-1) > 0 && sizeof(Raw) == sizeof(Key)) {
    bits ^= LEAST;
  }
  return bits ^ flip;
}
"""

_QUICKSELECT = """
// No key here is GREATEST, so adding 1 to it is safe.
struct Pairs {
  Key *keys, *indices;
  Pairs operator+(int64_t n) const { return {keys + n, indices + n}; }
  // Stores whole vectors, so what lies just past the end must be free.
  void append(int64_t& n, Vector k, Vector i, Mask m) const {
    store(keys + n, compress(k, m)), store(indices + n, compress(i, m));
    n += count(m);
  }
};

struct Want {
  Key rank, slot;
  bool operator<(const Want& other) const { return rank < other.rank; }
};

// Seeded by the clock, so that no input is slow for certain. Results do not depend on it.
struct Random {
  uint64_t state = omp_get_wtime() * 1e9;
  int64_t below(int64_t n) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned __int128)state * n >> 64;
  }
};

// Splits pairs in order: those under `pivot` stay, and are counted. The rest go to `upper`.
static inline int64_t partition(Pairs data, int64_t n, Key pivot, Pairs upper) {
  int64_t stayed = 0, moved = 0;
  auto step = [&](int64_t at, Mask valid) {
    Vector k = load(data.keys + at), i = load(data.indices + at);
    Mask under = less(k, splat(pivot)) & valid;
    data.append(stayed, k, i, under);
    upper.append(moved, k, i, under ^ valid);
  };
  int64_t at = 0;
  for (; at + LANES <= n; at += LANES) step(at, first_lanes(LANES));
  if (at < n) step(at, first_lanes(n - at));
  return stayed;
}

constexpr int FEW = std::max(4 * LANES, 16);

// The indices of at most FEW pairs in order: a pair's place is the count of those before it.
static inline void sort_few(Pairs data, int n, Key* sorted) {
  Key places[FEW];
  for (int first = 0; first < n; first += LANES) {
    Vector keys = load(data.keys + first), own = lane_numbers() + first, place = {};
    for (int at = 0; at < n; at++)  // a true lane is -1, so an earlier tie counts too
      place = data.keys[at] < keys - (own > at) ? place + 1 : place;
    store(places + first, place);
  }
  for (int at = 0; at < n; at++) sorted[places[at]] = data.indices[at];
}

// Sets `picks[slot]` to the index at each wanted rank, of `n` pairs whose ranks start at `base`.
// The wants are in order. All that lies past the pairs, and all of `spare`, may be overwritten.
static void quickselect(Pairs data, Pairs spare, int64_t n, int64_t base, const Want* want,
                        const Want* end, Key* picks, Random& random) {
  auto deliver = [&](const Key* sorted, const Want* until) {
    for (; want < until; want++) picks[want->slot] = sorted[want->rank - base];
  };
  while (want < end) {
    if (n <= FEW) {
      Key sorted[FEW];
      sort_few(data, n, sorted);
      return deliver(sorted, end);
    }
    Key a = data.keys[random.below(n)], b = data.keys[random.below(n)];
    Key pivot = std::clamp(data.keys[random.below(n)], std::min(a, b), std::max(a, b));
    int64_t lower = partition(data, n, pivot, spare);
    bool is_least = lower == 0;  // then split off its ties, which are in order already
    if (is_least) {
      std::swap(data, spare);
      lower = partition(data, n, pivot + 1, spare);
    }
    const Want* split = std::lower_bound(want, end, Want{Key(base + lower), 0});
    if (is_least) deliver(data.indices, split);
    else if (want < split)
      quickselect(data, spare + (n - lower), lower, base, want, split, picks, random);
    std::swap(data, spare);
    n -= lower, base += lower, want = split;
  }
}
"""

SOURCE = _VECTORS + _QUICKSELECT
