"""Transcendental functions on vectors, in C++."""

import math
import string


def _horner(variable: str, coefficients: list[float]) -> str:
    text = f"splat<V>({coefficients[-1]!r})"
    for coefficient in reversed(coefficients[:-1]):
        text = f"multiply_add({text}, {variable}, splat<V>({coefficient!r}))"
    return text


def _exp_series(terms: int) -> str:
    return _horner("r", [1 / math.factorial(k) for k in range(terms)])


def _atanh_series(terms: int) -> str:
    return _horner("z", [2 / (2 * k + 3) for k in range(terms)])


# Both split log(2) so that its head times any exponent is exact, and are good to about an ulp.
_EXP_AND_LOG = string.Template("""\
template <class V> constexpr double ln2_head = single<V> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <class V>
constexpr double ln2_tail = single<V> ? 1.4286068203094173e-06 : 1.9082149292705877e-10;
template <class V> INLINE V exponential(V x) {
  x = above(splat<V>(single<V> ? -110 : -760), below(splat<V>(single<V> ? 90 : 720), x));
  V shift = splat<V>(i64(3) << (mantissa<V> - 1));
  V shifted = multiply_add(x, splat<V>($log2_e), shift), n = shifted - shift;
  V r = multiply_add(n, splat<V>(-ln2_tail<V>), multiply_add(n, splat<V>(-ln2_head<V>), x));
  V p = single<V> ? $single_exp : $double_exp;
  if constexpr (sizeof(V) == 64) {
    X86_FLOAT("vscalef", "%2, %1, %0" : "=v"(p) : "v"(p), "v"(n));
    return p;
  }
  Bits<V> whole = (Bits<V>)shifted - (Bits<V>)shift, half = whole >> 1, one = (Bits<V>)splat<V>(1);
  return p * (V)(one + (half << mantissa<V>)) * (V)(one + ((whole - half) << mantissa<V>));
}
template <class V> INLINE V logarithm(V x) {
  auto tiny = x < splat<V>(0x1p-120);
  Bits<V> bits = (Bits<V>)(tiny ? x * splat<V>(0x1p64) : x);
  Bits<V> exponent = (bits - (Bits<V>)splat<V>($root_half)) >> mantissa<V>;
  V shift = splat<V>(i64(3) << (mantissa<V> - 1));
  V n = (V)(exponent + (Bits<V>)shift) - (tiny ? shift + 64 : shift);
  V f = (V)(bits - (exponent << mantissa<V>)) - 1, s = f / (f + 2), z = s * s;
  V series = z * (single<V> ? $single_atanh : $double_atanh);
  V r = multiply_add(n, splat<V>(ln2_head<V>), f - (s * (f - series) - n * splat<V>(ln2_tail<V>)));
  V infinity = splat<V>(__builtin_inf());
  return x > 0 ? (x < infinity ? r : x) : x == 0 ? -infinity : splat<V>(__builtin_nan(""));
}
""").substitute(
    log2_e=1 / math.log(2),
    root_half=math.sqrt(0.5),
    single_exp=_exp_series(8),
    double_exp=_exp_series(14),
    single_atanh=_atanh_series(4),
    double_atanh=_atanh_series(10),
)

# For float32, to about two ulps. The polynomials are least-squares fits at Chebyshev points.
_SINE_OVER_CUBE = [-0.1666666, 0.008333073, -0.00019810027, 2.6065563e-06]
_ERF_EXCESS = [0.12837915, -0.3761239, 0.112805784, -0.026720885, 0.004927408, -0.00056679384]
_LOG_ERFC = [-1.8496056, -2.6389587, -0.8432248, -0.041033752, 0.009036479, -0.0011549077]
_SINE_AND_ERF = string.Template("""\
// sin(x + QUARTERS * pi / 2). Pi / 2 is split so that its parts times `turns` are exact.
template <int QUARTERS, class V> INLINE V sine(V x) {
  V shift = splat<V>(3 << 22);
  V shifted = multiply_add(x, splat<V>($over_pi), splat<V>(0.5 * QUARTERS)) + shift;
  V turns = (shifted - shift) * 2 - QUARTERS, r = x;
#pragma GCC unroll 4
  for (f32 part : {0x1.92p0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f})
    r = multiply_add(turns, splat<V>(-part), r);
  V z = r * r, size = below(splat<V>(1), magnitude(multiply_add(r * z, $sine, r)));
  V y = with_sign(size, (V)((Bits<V>)r ^ (Bits<V>)shifted << 31));
  auto is_far = magnitude(x) > 6000;
  if (__builtin_expect(any_lane(is_far), 0))
    for (int i = 0; i < lanes<V>; i++)
      if (is_far[i]) y[i] = QUARTERS ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  return y;
}
template <class V> INLINE V error_function(V x) {
  V z = x * x, past = magnitude(x) - 1;
  return past < 0 ? multiply_add(x, $erf_excess, x) : with_sign(1 - exponential($log_erfc), x);
}
""").substitute(
    over_pi=1 / math.pi,
    sine=_horner("z", _SINE_OVER_CUBE),
    erf_excess=_horner("z", _ERF_EXCESS),
    log_erfc=_horner("past", _LOG_ERFC),
)

TRANSCENDENTAL = _EXP_AND_LOG + _SINE_AND_ERF
