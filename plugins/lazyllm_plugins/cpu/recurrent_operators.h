// The recurrent layers' operators.
#pragma once
#include "custom_operator.h"
#include "recurrence.h"

// Inputs 2 and 3 of both recurrent operators: the state pool, to which they write, and each sequence's segment.
struct Sequences {
  ort::Tensor<float> pool;
  ort::Tensor<recurrence::Segment> segments;
  int64_t column;

  Sequences(ort::Context context, int64_t rows, int64_t column, int64_t columns)
      : pool(context.input<float>(2)), segments(context.input<recurrence::Segment>(3)), column(column) {
    require(pool.shape.size() == 2 && column >= 0 && column <= pool.shape[1] - columns);
    require(segments.shape.size() == 2 && segments.shape[1] * sizeof(int64_t) == sizeof(recurrence::Segment));
    int64_t next_row = 0;
    for (int64_t index = 0; index < count(); ++index) {
      const recurrence::Segment& each = segments.data[index];
      require(each.first_row == next_row && each.rows > 0 && each.rows <= rows && each.source != each.target);
      require(std::min(each.source, each.target) >= 0 && std::max(each.source, each.target) < pool.shape[0]);
      next_row += each.rows;
    }
    require(next_row == rows);
  }

  int64_t count() const { return segments.shape[0]; }
  float* state(int64_t row) const { return pool.data + row * pool.shape[1] + column; }
};

// (inputs, taps, pool, segments, [column, has_silu]) -> convolved
void convolve(ort::Context context) {
  constexpr int64_t ROWS_A_JOB = 16;
  const auto inputs = context.input<float>(0), taps = context.input<float>(1);
  const auto settings = context.input<int64_t>(4);
  require(inputs.shape.size() == 3 && inputs.shape[0] == 1 && taps.shape.size() == 2 && settings.size() == 2);
  const int64_t rows = inputs.shape[1], channels = inputs.shape[2], count = taps.shape[0] - 1;
  require(taps.shape[1] == channels && channels % recurrence::COLUMNS == 0 && 0 < count &&
          count <= recurrence::MOST_TAPS);
  const Sequences sequences(context, rows, settings.data[0], (count - 1) * channels);
  const recurrence::Convolution convolution{taps.data, count, channels, settings.data[1] != 0};
  float* result = context.output<float>(0, inputs.shape);
  context((rows + ROWS_A_JOB - 1) / ROWS_A_JOB, [&](int64_t job) {
    const recurrence::Segment* each = sequences.segments.data;
    for (int64_t row = job * ROWS_A_JOB; row < std::min(rows, (job + 1) * ROWS_A_JOB); ++row) {
      while (row >= each->first_row + each->rows) ++each;
      const float *own = inputs.data + each->first_row * channels, *history = sequences.state(each->source);
      convolution.convolve(own, history, row - each->first_row, result + row * channels);
      if (row == each->first_row) convolution.remember(own, history, each->rows, sequences.state(each->target));
    }
  });
}

// (convolved, gates, pool, segments, settings) -> context
void scan(ort::Context context) {
  const auto inputs = context.input<float>(0), gates = context.input<float>(1);
  const auto given = context.input<recurrence::ScanSettings>(4);
  require(inputs.shape.size() == 3 && inputs.shape[0] == 1 && given.size() * sizeof(int64_t) == sizeof *given.data);
  const recurrence::ScanSettings& settings = *given.data;
  require(gates.shape.size() == 4 && gates.shape == ort::Shape{1, inputs.shape[1], 3, gates.shape[3]});
  const int64_t rows = inputs.shape[1], channels = inputs.shape[2], heads = gates.shape[3];
  require(std::min({heads, settings.key_heads, settings.key_size, settings.value_size}) > 0);
  require(heads % settings.key_heads == 0 && settings.key_size <= recurrence::MOST_KEY_SIZE);
  require(settings.value_size % recurrence::COLUMNS == 0 && settings.value_size <= channels / heads);
  const int64_t width = heads * settings.value_size, a_head = settings.key_size * settings.value_size;
  require(std::min({settings.first_query, settings.first_key, settings.first_value}) >= 0);
  require(std::max(settings.first_query, settings.first_key) <= channels - settings.key_heads * settings.key_size);
  require(settings.first_value <= channels - width);
  const Sequences sequences(context, rows, settings.column, heads * a_head);
  float* result = context.output<float>(0, {1, rows, width});
  context(sequences.count() * heads, [&](int64_t job) {
    const recurrence::Segment& each = sequences.segments.data[job / heads];
    const int64_t head = job % heads, row = each.first_row;
    recurrence::Scan(settings, heads, channels, head)
        .run(inputs.data + row * channels, gates.data + row * 3 * heads, each.rows,
             sequences.state(each.source) + head * a_head, sequences.state(each.target) + head * a_head,
             result + row * width);
  });
}
