// The operators of quantised matmuls, and the packing of their weights.
#pragma once
#include "custom_operator.h"
#include "int4.h"
#include "int8_rows.h"
#include "w8a8.h"

// (rows, smoothing) -> (codes, steps)
void quantise_rows(ort::Context context) {
  constexpr int64_t ROWS_A_JOB = 16;
  const auto rows = context.input<float>(0), smoothing = context.input<float>(1);
  const int64_t columns = smoothing.size();
  require(columns > 0 && columns % int8_rows::BLOCK == 0 && !rows.shape.empty() && rows.shape.back() == columns);
  ort::Shape one_a_row = rows.shape;
  one_a_row.back() = 1;
  uint8_t* codes = context.output<uint8_t>(0, rows.shape);
  float* steps = context.output<float>(1, one_a_row);
  const int64_t count = rows.size() / columns;
  context((count + ROWS_A_JOB - 1) / ROWS_A_JOB, [&](int64_t job) {
    for (int64_t row = job * ROWS_A_JOB; row < std::min(count, (job + 1) * ROWS_A_JOB); ++row)
      steps[row] = int8_rows::quantise(rows.data + row * columns, smoothing.data, columns, codes + row * columns, 128);
  });
}

// (rows, packed, widths, and for W8A8 the smoothing) -> a product for each width. A gated pair's width is negative.
template <typename Kind>
void multiply_by_panels(ort::Context context) {
  const auto rows = context.input<float>(0);
  const auto packed = context.input<panels::Line>(1);
  const auto widths = context.input<int64_t>(2);
  require(!rows.shape.empty() && widths.size() == int64_t(context.output_count()));
  const int64_t inputs = rows.shape.back();
  require(inputs > 0 && inputs % Kind::BLOCK == 0 && inputs <= panels::MOST_INPUTS);
  const float* smoothing = nullptr;
  if constexpr (std::is_same_v<Kind, panels::W8A8>) {
    const auto given = context.input<float>(3);
    require(given.size() == inputs), smoothing = given.data;
  }
  std::vector<panels::Result> results;
  for (int64_t index = 0; index < widths.size(); ++index) {
    ort::Shape shape = rows.shape;
    require(widths.data[index] && -packed.size() < widths.data[index] && widths.data[index] < packed.size());
    shape.back() = std::abs(widths.data[index]);
    results.push_back({{shape.back(), widths.data[index] < 0}, context.output<float>(index, shape)});
  }
  const panels::Call<Kind> call{packed.data, inputs, results};
  require(call.panel_count() * Kind::lines(inputs) * int64_t(sizeof(panels::Line)) == packed.size());
  require(reinterpret_cast<uintptr_t>(packed.data) % sizeof(Register) == 0);
  call.run(rows.data, rows.size() / inputs, smoothing, context);
}

// Returns its bytes. With null `parts` it does no more.
template <typename Kind>
int64_t pack_as(const void* parts, panels::Layout layout, int64_t inputs, panels::Line* packed) {
  if (parts) Kind::pack(static_cast<const typename Kind::Stored*>(parts), layout, inputs, packed);
  return layout.panels() * Kind::lines(inputs) * sizeof(panels::Line);
}

// `parts` has the addresses of the codes, scales and zero points: of one matrix, or of each of a gated pair.
EXPORTED int64_t pack(int64_t bits, const void* parts, int64_t inputs, int64_t width, panels::Line* packed) {
  return (bits == 8 ? pack_as<panels::W8A8> : pack_as<panels::Int4>)(parts, {std::abs(width), width < 0}, inputs,
                                                                     packed);
}
