// A block's keys and values in 16 bits, and whether that is precise enough. Where it is not, floats are used.
#pragma once
#include "attention_call.h"

namespace attention {

constexpr int BLOCK = 64;  // Keys between two updates of the softmax.
// No sum overflows 32 bits: a score is at most the product of two norms, and a value has BLOCK terms.
constexpr float NORM = 32000, MOST_CHANCE = 8191, MOST_VALUE = 4095;
constexpr float MOST_SCORE_ERROR = 0.01f;  // A standard deviation, in base 2.
constexpr float FEWEST_VALUE_STEPS = 64;   // A smaller value is rounded coarsely.

struct IntegerBlock {
  int32_t keys[BLOCK][HEAD_SIZE / 2], values[BLOCK / 2][HEAD_SIZE];  // Paired along the axis that is summed.
  float key_step, value_steps[HEAD_SIZE];  // A step for each channel, so that a loud one costs the others nothing.
  bool has_precise_values;                 // False if a few loud tokens leave the rest too few steps.

  void convert(const float* float_keys, const float* float_values, int count) {
    if (count < BLOCK) *this = {};
    convert_keys(float_keys, count);
    convert_values(float_values, count);
  }

  // A loud channel or token makes a norm large, and a score's error grows with the product of the two norms.
  bool scores_precisely(float query_step) const {
    return query_step * key_step * NORM / std::sqrt(6.0f) <= MOST_SCORE_ERROR;
  }

 private:
  void convert_keys(const float* from, int count) {
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
    float square_norm = 1e-30f;
    for (int key = 0; key < count; ++key) {
      Floats squares{};
      for (int at = key * HEAD_SIZE; at < (key + 1) * HEAD_SIZE; at += LANES)
        squares += load(from + at) * load(from + at);
      square_norm = std::max(square_norm, total(squares));
    }
    key_step = std::sqrt(square_norm) / NORM;
    const float factor = 1 / key_step;
    for (int key = 0; key < count; ++key)
      for (int column = 0; column < HEAD_SIZE; column += LANES) {
        const Shorts narrow = __builtin_convertvector(rounded(load(from + key * HEAD_SIZE + column) * factor), Shorts);
        std::memcpy(&keys[key][column / 2], &narrow, sizeof narrow);
      }
  }

  void convert_values(const float* from, int count) {
    has_precise_values = true;
    for (int column = 0; column < HEAD_SIZE; column += LANES) {
      const auto row = [&](int key) { return key < count ? load(from + key * HEAD_SIZE + column) : Floats{}; };
      Floats peaks{};
      for (int key = 0; key < count; ++key) peaks = larger(peaks, magnitude(row(key)));
      const Floats steps = larger(peaks, broadcast(1e-30f)) / MOST_VALUE, factors = 1 / steps;
      store(value_steps + column, steps);
      for (int key = 0; key < count; key += 2) {
        const Ints pairs = paired(row(key) * factors, row(key + 1) * factors);
        std::memcpy(&values[key / 2][column], &pairs, sizeof pairs);
      }
      Ints coarse{};  // A comparison that holds is -1.
      for (int key = 0; key < count; ++key) coarse -= magnitude(row(key)) < peaks * (FEWEST_VALUE_STEPS / MOST_VALUE);
      has_precise_values &= largest(as_floats(coarse)) <= count / 4;
    }
  }
};

}  // namespace attention
