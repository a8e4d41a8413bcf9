"""What every printed kernel starts with.

Vectors are the compiler's own, not `at::vec`: with no ATen header a kernel builds in a fraction of
a second. Each helper has a plain form, and names an x86 instruction where GCC would miss it.
"""

from .transcendental import TRANSCENDENTAL

_TYPES = """\
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <initializer_list>
#include <utility>
typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
#define INLINE inline __attribute__((always_inline))
template <class T, int N> struct Vector {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N> using vec = typename Vector<T, N>::type;
template <class V> using Lane = std::decay_t<decltype(V{}[0])>;
template <class V> constexpr int lanes = sizeof(V) / sizeof(Lane<V>);
template <class V> constexpr bool single = sizeof(Lane<V>) == 4;
template <class V> using Bits = vec<std::conditional_t<single<V>, i32, i64>, lanes<V>>;
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
template <class V> constexpr bool x86 = sizeof(V) >= 16;
#define X86(...) asm(__VA_ARGS__)
#else
template <class V> constexpr bool x86 = false;
#define X86(...) ((void)0)
#endif
#define X86_FLOAT(op, ...)                            \
  if constexpr (single<V>) X86(op "ps " __VA_ARGS__); \
  else X86(op "pd " __VA_ARGS__)
// Where part `index` of `count` even parts of `length` starts.
INLINE i64 share(i64 length, i64 index, i64 count) {
  return length / count * index + (index < length % count ? index : length % count);
}
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
"""

_MOVES = """\
template <class V, class F, size_t... I> INLINE V build(F f, std::index_sequence<I...>) {
  return V{Lane<V>(f(I))...};
}
template <class V, class F> INLINE V build(F f) {
  return build<V>(f, std::make_index_sequence<lanes<V>>());
}
template <class V, class T> INLINE V splat(T x) { return Lane<V>(x) - V{}; }
template <class R, int... I, class V> INLINE R shuffle(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, I...);
#else
  return R{(I < lanes<V> ? a : b)[I % lanes<V>]...};
#endif
}
template <class V, class T> INLINE V gather(const T* p, i64 stride) {
  return build<V>([=](i64 i) { return p[i * stride]; });
}
template <class V, class T> INLINE void scatter(T* p, i64 stride, V v) {
#pragma GCC unroll 16
  for (int i = 0; i < lanes<V>; i++) p[i * stride] = v[i];
}
template <class V, class T> INLINE V load(const T* p) {
  V v;
  typedef const struct {
    T at[lanes<V>];
  } Span;
  if constexpr (sizeof(T) == sizeof(Lane<V>)) __builtin_memcpy(&v, p, sizeof v);
  else if constexpr (!x86<V> || !single<V>) v = gather<V>(p, 1);
  else if constexpr (std::is_same_v<T, u8>) X86("vpmovzxbd %1, %0" : "=v"(v) : "m"(*(Span*)p));
  else if constexpr (std::is_same_v<T, i8>) X86("vpmovsxbd %1, %0" : "=v"(v) : "m"(*(Span*)p));
  else if constexpr (std::is_same_v<T, u16>) X86("vpmovzxwd %1, %0" : "=v"(v) : "m"(*(Span*)p));
  else X86("vpmovsxwd %1, %0" : "=v"(v) : "m"(*(Span*)p));
  // Or GCC makes a masked load of each select, which is slow on a cache miss.
  if constexpr (x86<V> && sizeof(V) == 64) X86("" : "+v"(v));
  return v;
}
template <class R, class V> INLINE R convert(V v) {
  R r;
  if constexpr (!x86<V> || sizeof(R) != 2 * sizeof(V)) r = __builtin_convertvector(v, R);
  else if constexpr (std::is_same_v<Lane<V>, i32> && std::is_same_v<Lane<R>, i64>)
    X86("vpmovsxdq %1, %0" : "=v"(r) : "vm"(v));
  else if constexpr (std::is_same_v<Lane<V>, f32> && std::is_same_v<Lane<R>, f64>)
    X86("vcvtps2pd %1, %0" : "=v"(r) : "vm"(v));
  else r = __builtin_convertvector(v, R);
  return r;
}
template <class V> INLINE bool any_lane(V mask) {
  u32 bits = 0;
  if constexpr (!x86<V>) for (int i = 0; i < lanes<V>; i++) bits |= mask[i];
  else if constexpr (sizeof(V) == 64) X86("vptestmd %1, %1, %0" : "=k"(bits) : "v"(mask));
  else X86("vpmovmskb %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}
template <class V, class T> INLINE void store(T* p, V v) {
  auto narrow = convert<vec<T, lanes<V>>>(v);
  __builtin_memcpy(p, &narrow, sizeof narrow);
}
"""

# Half-precision bits travel in int32 lanes.
_HALVES = """\
template <class I> INLINE auto from_bf16(I bits) { return (vec<f32, lanes<I>>)(bits << 16); }
template <class V> INLINE auto to_bf16(V v) {
  auto bits = (vec<u32, lanes<V>>)v;
  return v != v ? splat<Bits<V>>(0x7FC0) : (Bits<V>)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
// The instruction for this flushes subnormals, so a vector that has one takes the long way.
template <class V, class H = vec<u16, lanes<V>>> INLINE H pack_bf16(V v) {
#ifdef __AVX512BF16__
  if constexpr (sizeof(V) == 64) {
    H packed;
    u16 subnormals;
    asm("vfpclassps $32, %1, %0" : "=k"(subnormals) : "v"(v));
    asm("vcvtneps2bf16 %1, %0" : "=v"(packed) : "v"(v));
    if (__builtin_expect(!subnormals, 1)) return packed;
  }
#endif
  return convert<H>(to_bf16(v));
}
template <class V> INLINE V round_bf16(V v) {
#ifdef __AVX512BF16__
  if constexpr (sizeof(V) == 64) {
    Bits<V> bits;
    asm("vpmovzxwd %1, %0" : "=v"(bits) : "v"(pack_bf16(v)));
    return from_bf16(bits);
  }
#endif
  return from_bf16(to_bf16(v));
}
template <class I, class V = vec<f32, lanes<I>>> INLINE V from_f16(I bits) {
  I size = (bits & 0x7FFF) << 13;
  I value = size >= 0x0F800000 ? size | 0x7F800000 : (I)((V)size * 0x1p112f);
  return (V)(value | (bits & 0x8000) << 16);
}
template <class V> INLINE V load_f16(const u16* p) {
  V v;
  typedef const struct {
    u16 at[lanes<V>];
  } Span;
  if constexpr (x86<V>) X86("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(Span*)p));
  else v = from_f16(load<Bits<V>>(p));
  return v;
}
template <class V, class I = Bits<V>> INLINE I to_f16(V v) {
  if constexpr (x86<V>) {
    vec<u16, (lanes<V> < 8 ? 8 : lanes<V>)> packed;
    I bits;
    X86("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(v));
    X86("vpmovzxwd %1, %0" : "=v"(bits) : "v"(packed));
    return bits;
  }
  I size = (I)v & 0x7FFFFFFF;
  I normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
  I subnormal = (I)((V)size + 0.5f) - 0x3F000000;  // the addition does the rounding
  I finite = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : splat<I>(0x7C00);
  return (v != v ? splat<I>(0x7E00) : finite) | ((I)v >> 16 & 0x8000);
}
template <class V> INLINE V round_f16(V v) {
  if constexpr (x86<V>) {
    vec<u16, (lanes<V> < 8 ? 8 : lanes<V>)> packed;
    X86("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(v));
    X86("vcvtph2ps %1, %0" : "=v"(v) : "v"(packed));
    return v;
  }
  return from_f16(to_f16(v));
}
"""

_ARITHMETIC = """\
template <class V> INLINE V multiply_add(V a, V b, V c) {
  if constexpr (x86<V>) {
    X86_FLOAT("vfmadd213", "%2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
  }
  return a * b + c;
}
// These two give `b` if either is NaN.
template <class V> INLINE V above(V a, V b) {
  if constexpr (x86<V>) {
    X86_FLOAT("vmax", "%2, %1, %0" : "=v"(b) : "v"(a), "vm"(b));
    return b;
  }
  return a > b ? a : b;
}
template <class V> INLINE V below(V a, V b) {
  if constexpr (x86<V>) {
    X86_FLOAT("vmin", "%2, %1, %0" : "=v"(b) : "v"(a), "vm"(b));
    return b;
  }
  return a < b ? a : b;
}
// Magnitudes are ordered as their bits are, with NaN on top.
template <class V> INLINE V larger_bits(V a, V b) {
  return (V)((Bits<V>)a > (Bits<V>)b ? (Bits<V>)a : (Bits<V>)b);
}
template <class V> INLINE V square_root(V a) {
  if constexpr (x86<V>) {
    X86_FLOAT("vsqrt", "%1, %0" : "=v"(a) : "v"(a));
    return a;
  }
  return build<V>([=](int i) { return __builtin_sqrt(a[i]); });
}
template <class V> INLINE V magnitude(V a) { return (V)((Bits<V>)a & ~(Bits<V>)splat<V>(-0.0)); }
template <class V> INLINE V with_sign(V a, V b) {
  return (V)((Bits<V>)magnitude(a) | ((Bits<V>)b & (Bits<V>)splat<V>(-0.0)));
}
template <class V> INLINE V binade(V a) {
  return (V)((Bits<V>)a & (Bits<V>)splat<V>(__builtin_inf()));
}
template <class V> constexpr int mantissa = single<V> ? 23 : 52;
template <class V> INLINE V nearest(V a) {
  V shift = splat<V>(i64(1) << mantissa<V>), size = magnitude(a);
  return size < shift ? with_sign(size + shift - shift, a) : a;
}
template <class V> INLINE V downward(V a) {
  V r = nearest(a);
  return r > a ? r - 1 : r;
}
"""

PRELUDE = _TYPES + _MOVES + _HALVES + _ARITHMETIC + TRANSCENDENTAL
