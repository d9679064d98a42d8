// Elementary functions of vectors, good to a few units in the last place. A NaN passes through each of them.
#pragma once

#include "vector.h"

// ln 2 in two parts, the first so short that its multiples are exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
// The same for pi / 2, in double precision.
#define HALF_PI_HIGH 1.57079632673412561417
#define HALF_PI_LOW 6.07710050650619224932e-11

INLINE vec at_most(vec x, float limit) { return choose(x > limit, splat(limit), x); }
INLINE vec at_least(vec x, float limit) { return choose(x < limit, splat(limit), x); }
INLINE vec power_of_two(mask n) { return (vec)(((bits)n + 127) << 23); }

// For small x. Gives the same number as a float and as an integer.
INLINE vec nearest_whole(vec x, mask *n) {
    const float rounder = 0x1.8p23f;  // adding it leaves the whole number in the low bits
    vec shifted = x + rounder;
    *n = (mask)((bits)shifted - (bits)splat(rounder));
    return shifted - rounder;
}

// Splits x into n ln 2 + r with r small, and returns exp(r) - 1 by its Taylor series.
INLINE vec reduced_exp(vec x, mask *n) {
    vec whole = nearest_whole(x * 1.44269504f, n);
    vec r = x - whole * LN2_HIGH - whole * LN2_LOW, r2 = r * r;
    vec tail = (1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040));
    return r + r2 * ((1.f / 2 + r * (1.f / 6)) + r2 * tail);
}

INLINE vec exponential(vec x) {
    mask n;
    vec near_one = 1 + reduced_exp(at_most(at_least(x, -104), 89), &n);
    return near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // 2^n alone may not fit in a float
}

// For x <= 0.
INLINE vec exp_minus_one(vec x) {
    mask n;
    vec near_zero = reduced_exp(at_least(x, -20), &n), scale = power_of_two(n);
    return near_zero * scale + (scale - 1);
}

// Splits x into n ln 2 / 2 + r. The tanh of the first part is (2^n - 1) / (2^n + 1), that of r is a short series, and
// the addition formula joins them.
INLINE vec hyperbolic_tangent(vec x) {
    x = at_most(at_least(x, -10), 10);
    mask n;
    vec r = x - nearest_whole(x * 2.88539008f, &n) * 0.346573590f, r2 = r * r;
    vec series = r + r * r2 * (-1.f / 3 + r2 * (2.f / 15 + r2 * (-17.f / 315)));
    vec below = power_of_two(n) - 1, above = power_of_two(n) + 1;
    return (below + series * above) / (above + series * below);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

// Splits x into 2^n m with m near 1, and sums the series of log m = 2 atanh((m - 1) / (m + 1)).
INLINE vec logarithm(vec x) {
    mask n = (mask)((bits)x - (bits)splat(0.70710678f)) >> 23;
    vec m = (vec)((bits)x - ((bits)n << 23)), whole = __builtin_convertvector(n, vec);
    vec s = (m - 1) / (m + 1), s2 = s * s;
    vec series = s * (2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9)))));
    vec special = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < INFINITY), series + whole * LN2_LOW + whole * LN2_HIGH, special);
}

// The ratio undoes the rounding of 1 + x.
INLINE vec log_one_plus(vec x) {
    vec u = 1 + x;
    return choose((u == 1) | (u == INFINITY), x, logarithm(u) * (x / (u - 1)));
}

INLINE vec normal_pdf(vec x) { return 0.39894228f * exponential(-0.5f * x * x); }

// Abramowitz and Stegun's formula 26.2.17, whose absolute error is under 1e-7.
INLINE vec normal_cdf(vec x) {
    vec t = 1 / (1 + 0.2316419f * absolute(x));
    vec series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    vec tail = normal_pdf(x) * t * series;
    return choose(x < 0, tail, 1 - tail);
}

// Works from the nearer end, as torch does, so that a weight of 1 gives the end exactly.
INLINE vec lerp(vec start, vec end, vec weight) {
    mask near_start = absolute(weight) < 0.5f;
    return choose(near_start, start, end) + choose(near_start, weight, weight - 1) * (end - start);
}

// Halves go to the even side. From 2^23 on, every float is whole.
INLINE vec rounded(vec x) { return choose(absolute(x) < 0x1p23f, with_sign(absolute(x) + 0x1p23f - 0x1p23f, x), x); }
INLINE vec rounded_down(vec x) { return rounded(x) - truth(rounded(x) > x); }
INLINE vec truncated(vec x) { return with_sign(rounded_down(absolute(x)), x); }

// Exact, as C's fmod is. A double holds the product of a float and a quotient under 2^24.
INLINE vec truncated_remainder(vec a, vec b) {
    mask easy = (absolute(a) < absolute(b) * 0x1p24f) & (absolute(b) < INFINITY);
    doubles quotient = WIDENED(choose(easy, a, splat(0))) / WIDENED(choose(easy, b, splat(1)));
    doubles whole = WIDENED(__builtin_convertvector(quotient, mask));
    vec left = with_sign(__builtin_convertvector(WIDENED(a) - whole * WIDENED(b), vec), a);
    if (any(~easy))
        for (int i = 0; i < LANES; i++) left[i] = easy[i] ? left[i] : fmodf(a[i], b[i]);
    return left;
}

INLINE vec floored_remainder(vec a, vec b) {
    vec left = truncated_remainder(a, b);
    return choose((left != 0) & ((left < 0) ^ (b < 0)), left + b, left);
}

// By way of the remainder, as in torch and Python, since a / b may round up to a whole number.
INLINE vec floored_quotient(vec a, vec b) {
    vec left = truncated_remainder(a, b), near = (a - left) / b - truth((left != 0) & ((left < 0) ^ (b < 0)));
    vec whole = rounded_down(near) + truth(near - rounded_down(near) > 0.5f);
    return choose(b == 0, a / b, choose(near == 0, with_sign(splat(0), a / b), whole));
}

// sin(x + quarters pi / 2). Splits x into n pi / 2 + r in double precision, and sums the series of sin r or of cos r.
INLINE vec shifted_sine(vec x, int quarters) {
    mask n, far = absolute(x) > 1e5f;
    doubles whole = WIDENED(nearest_whole(x * 0.636619772f, &n));
    vec r = __builtin_convertvector(WIDENED(x) - whole * HALF_PI_HIGH - whole * HALF_PI_LOW, vec), r2 = r * r;
    vec odd = r * (1 + r2 * (-1.f / 6 + r2 * (1.f / 120 + r2 * (-1.f / 5040 + r2 * (1.f / 362880)))));
    vec even = 1 + r2 * (-1.f / 2 + r2 * (1.f / 24 + r2 * (-1.f / 720 + r2 * (1.f / 40320 - r2 * (1.f / 3628800)))));
    bits turn = (bits)n + quarters;
    vec result = (vec)((bits)choose((turn & 1) != 0, even, odd) ^ (turn & 2) << 30);
    if (any(far))
        for (int i = 0; i < LANES; i++) result[i] = !far[i] ? result[i] : quarters ? cosf(x[i]) : sinf(x[i]);
    return result;
}

INLINE vec sine(vec x) { return shifted_sine(x, 0); }
INLINE vec cosine(vec x) { return shifted_sine(x, 1); }

// atan2. Mirrors the point into the first eighth of the circle, turns it to within pi / 8 of the axis, and sums a
// series.
INLINE vec angle_of(vec y, vec x) {
    vec low = minimum(absolute(x), absolute(y)), high = maximum(absolute(x), absolute(y));
    vec slope = choose(low == high, truth(high != 0), low / high);  // also for two zeros or two infinities
    mask turned = slope > 0.41421356f;
    vec t = choose(turned, (slope - 1) / (slope + 1), slope), t2 = t * t, series = splat(0);
    for (int power = 17; power > 1; power -= 2) series = t2 * (1.f / power - series);
    vec angle = t - t * series + choose(turned, splat(M_PI_4), splat(0));
    angle = choose(absolute(y) > absolute(x), (float)M_PI_2 - angle, angle);
    return with_sign(choose((mask)x < 0, (float)M_PI - angle, angle), y);
}

INLINE vec other_leg(vec x) { return square_root((1 - x) * (1 + x)); }
