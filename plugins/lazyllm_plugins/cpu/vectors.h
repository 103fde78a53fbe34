// The widest vectors that this processor has, and the few operations that the compiler does not supply.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstring>

#if defined(__AVX512BW__)
constexpr int LANES = 16;
#define WIDEST(operation) _mm512_##operation
using Register = __m512i;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr int LANES = 8;
#define WIDEST(operation) _mm256_##operation
using Register = __m256i;
#else
#error "the operators need AVX2 and FMA"
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

inline Floats load(const float* from) { return WIDEST(loadu_ps)(from); }
inline void store(float* to, Floats values) { WIDEST(storeu_ps)(to, values); }
inline Floats broadcast(float value) { return WIDEST(set1_ps)(value); }
inline Ints broadcast(int32_t value) { return (Ints)WIDEST(set1_epi32)(value); }
inline Floats larger(Floats one, Floats other) { return WIDEST(max_ps)(one, other); }
inline Floats magnitude(Floats values) { return (Floats)((Ints)values & INT32_MAX); }
inline Ints rounded(Floats values) { return (Ints)WIDEST(cvtps_epi32)(values); }
inline Floats as_floats(Floats values) { return values; }
inline Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

#ifdef __AVX512BW__
inline Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)); }
inline bool any(Ints values) { return _mm512_test_epi32_mask((Register)values, (Register)values); }
inline uint32_t sign_bits(Ints values) { return _mm512_cmplt_epi32_mask((Register)values, Register{}); }
inline Floats by_sign(Ints signs, Floats negative, Floats other) { return signs < 0 ? negative : other; }
inline void store_low_bytes(void* to, Ints values) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((Register)values));
}
#else
inline Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
inline bool any(Ints values) { return !_mm256_testz_si256((Register)values, (Register)values); }
inline uint32_t sign_bits(Ints values) { return _mm256_movemask_ps((Floats)values); }
inline Floats by_sign(Ints signs, Floats negative, Floats other) {
  asm("vblendvps %1, %2, %0, %0" : "+x"(other) : "x"(signs), "x"(negative));  // GCC compares with 0 first.
  return other;
}
inline void store_low_bytes(void* to, Ints values) {
  const Register halves = _mm256_shuffle_epi8((Register)values, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to,
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
#endif

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}

// Each lane takes the value of the lane whose number differs in `bit`.
inline Floats swapped(Floats values, int bit) { return __builtin_shuffle(values, lane_numbers() ^ bit); }

inline float largest(Floats values) {
  for (int bit = 1; bit < LANES; bit *= 2) values = larger(values, swapped(values, bit));
  return values[0];
}

inline float total(Floats values) {
  for (int bit = 1; bit < LANES; bit *= 2) values += swapped(values, bit);
  return values[0];
}

// In each four lanes, lane i has the total of those four of vector i.
inline Floats totals_of_fours(Floats a, Floats b, Floats c, Floats d) {
  const auto paired = [](Floats one, Floats other) -> Floats {
    return WIDEST(shuffle_ps)(one, other, 0x88) + WIDEST(shuffle_ps)(one, other, 0xdd);
  };
  return paired(paired(a, b), paired(c, d));
}

// Lane i has the total of vector i.
inline Floats totals(const Floats (&vectors)[LANES]) {
  const Ints even_fours = lane_numbers() / 4 * 8 + lane_numbers() % 4;
  Floats fours[LANES / 4];
  for (int at = 0; at < LANES; at += 4)
    fours[at / 4] = totals_of_fours(vectors[at], vectors[at + 1], vectors[at + 2], vectors[at + 3]);
  for (int count = LANES / 8; count; count /= 2)
    for (int at = 0; at < count; ++at) {
      const Floats one = fours[2 * at], other = fours[2 * at + 1];
      fours[at] = __builtin_shuffle(one, other, even_fours) + __builtin_shuffle(one, other, even_fours + 4);
    }
  return fours[0];
}

inline void transpose(Floats (&square)[LANES]) {
  const Ints zip = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
  for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
    for (int row = 0; row < LANES; ++row)
      zipped[row] = __builtin_shuffle(square[row / 2], square[row / 2 + LANES / 2], zip + row % 2 * LANES / 2);
    for (int row = 0; row < LANES; ++row) square[row] = zipped[row];
  }
}

// Two 16-bit integers in each lane.
inline Ints paired(Floats low, Floats high) { return (rounded(low) & 0xffff) | rounded(high) << 16; }

inline Floats add_products(Floats sums, Floats one, Floats other) { return sums + one * other; }

// Of pairs, so it does twice the work of the floating-point one.
inline Ints add_products(Ints sums, Ints one, Ints other) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(one), "v"(other));  // Around the intrinsic, GCC copies every sum.
  return sums;
#else
  return sums + (Ints)WIDEST(madd_epi16)((Register)one, (Register)other);
#endif
}

// 2 to these powers, which are at most 0, to 2 parts in 10 million. The smallest give 0, as subnormals are slow.
inline Floats power_of_two(Floats exponents) {
  const Ints whole = rounded(exponents);
  const Floats x = exponents - as_floats(whole);
  const Floats power =
      1 + x * (0.69314698f + x * (0.24022242f + x * (0.05550734f + x * (0.00967151f + x * 0.00132647f))));
  return exponents > -40 ? (Floats)((Ints)power + (whole << 23)) : Floats{};
}

inline Floats silu(Floats values) {
  const Floats small = power_of_two(magnitude(values) * -1.44269504f);
  return values * (values < 0 ? small : broadcast(1.0f)) / (1 + small);
}
