// Multiply rows, rounded to int8, by packed matrices that share that input. w8a8.h and int4.h are the kinds of matrix.
//
// A step is four inputs, which fill a 32-bit lane. A tile of rows meets a panel of columns, a step at a time.
#pragma once
#include <alloca.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "vectors.h"

namespace panels {

constexpr int STEP = 4, VECTORS = 2, PANEL = VECTORS * LANES;
constexpr int ROWS = LANES * 3 / 4;       // With VECTORS, as many sums as the registers hold.
constexpr int MOST_WAYS = 6;              // One core reads memory half as fast again from several places at once.
constexpr int64_t MOST_INPUTS = 1 << 16;  // A row lies on the stack, and a sum fits 32 bits.

// A panel is a run of these. A lane belongs to a column.
struct Line {
  Ints lanes[VECTORS];
};

// Unsigned weights by signed codes. Without VNNI a lane holds two sums of 16 bits, which may wrap on the way: widening
// every product would double the multiplications. They are in assembly because GCC copies and spills the sums.
#ifdef __AVX512VNNI__
using Sums = Ints;
inline Sums add(Sums sums, Ints weights, Ints codes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(codes));
  return sums;
}
inline Ints widened(Sums sums) { return sums; }
inline Sums in_every_sum(Ints values) { return values; }
inline bool any_above(Sums, int) { return false; }  // It asks whether 16 bits would overflow.
#else
typedef uint16_t Sums __attribute__((vector_size(4 * LANES)));
inline Sums add(Sums sums, Ints weights, Ints codes) {
  Sums products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(weights), "v"(codes));
  return sums;
}
inline Ints widened(Sums sums) { return (Ints)WIDEST(madd_epi16)((Register)sums, WIDEST(set1_epi16)(1)); }
inline Sums in_every_sum(Ints values) { return (Sums)(values | values << 16); }
inline bool any_above(Sums sums, uint16_t most) { return any((Ints)(sums > most)); }
#endif

inline Sums add_codes(Sums sums, Ints codes) { return add(sums, broadcast(0x01010101), codes); }

inline void prefetch(const Line* line) {
  for (size_t byte = 0; byte < sizeof(Line); byte += 64) __builtin_prefetch(reinterpret_cast<const char*>(line) + byte);
}

// In lines. Several panels at once are read sooner, so they need less.
template <int WAYS>
constexpr int AHEAD = (WAYS == 1 ? 2048 : 512) / sizeof(Line);

// Up to ROWS rows. Lane r of each step's codes, and of all that its runs hold, is row r's.
template <typename Run>
struct Tile {
  Ints* codes;
  Run* runs;
  Floats scales;
  int rows;

  // `flipped` are the bits to change in each step.
  void set_row(int row, const uint8_t* own, int64_t inputs, uint32_t flipped = 0) {
    for (int64_t step = 0; step < inputs / STEP; ++step) {
      uint32_t four;
      std::memcpy(&four, own + step * STEP, STEP);
      reinterpret_cast<int32_t*>(codes + step)[row] = four ^ flipped;
    }
  }
};

// It allocates, which a thread of the pool must not.
template <typename Kind>
struct Tiles {
  using Run = typename Kind::Run;
  std::vector<Tile<Run>> all;

  Tiles(int64_t count, int64_t inputs)
      : all(count), steps(inputs / STEP), most_runs(Kind::most_runs(inputs)), codes(new Ints[count * steps]),
        runs(new Run[count * most_runs]) {}

  Tile<Run>& emptied(int64_t index, int rows) {
    Tile<Run>& tile = all[index];
    tile.codes = &codes[index * steps], tile.runs = &runs[index * most_runs], tile.rows = rows;
    std::fill_n(tile.codes, steps, Ints{});
    return tile;
  }

 private:
  int64_t steps, most_runs;
  std::unique_ptr<Ints[]> codes;
  std::unique_ptr<Run[]> runs;
};

// products [rows, VECTORS]
template <typename Kind, int COUNT = ROWS>
void multiply_tile(const Tile<typename Kind::Run>& tile, const Line* panel, int64_t inputs, Floats* products) {
  if (tile.rows == COUNT) Kind::template multiply<COUNT, 1>(tile, &panel, inputs, products);
  else if constexpr (COUNT > 1) multiply_tile<Kind, COUNT - 1>(tile, panel, inputs, products);
}

// Columns [first, first + count) of one of the matrices.
struct Columns {
  int matrix;
  int64_t first, count;
};

// A gated pair of matrices shares its panels: one vector of each, for SiLU(first's) x second's.
struct Layout {
  int64_t outputs;
  bool is_gated;

  int width() const { return is_gated ? LANES : PANEL; }
  int64_t panels() const { return (outputs + width() - 1) / width(); }
  Columns columns(int64_t panel, int vector) const {
    const int64_t first = panel * width() + (is_gated ? 0 : vector * LANES);
    return {is_gated ? vector : 0, first, std::clamp<int64_t>(outputs - first, 0, LANES)};
  }
};

struct Result {
  Layout layout;
  float* data;
};

template <typename Kind>
struct Call {
  using OwnTile = Tile<typename Kind::Run>;
  const Line* lines;
  int64_t inputs;
  const std::vector<Result>& results;  // Their panels lie one after another.

  // in_parallel(count, job) calls job(0) to job(count - 1).
  template <typename InParallel>
  void run(const float* rows, int64_t count, const float* smoothing, InParallel in_parallel) const {
    Tiles<Kind> tiles((count + ROWS - 1) / ROWS, inputs);
    in_parallel(tiles.all.size(), [&](int64_t index) {
      OwnTile& tile = tiles.emptied(index, std::min<int64_t>(ROWS, count - index * ROWS));
      Kind::fill(tile, rows + index * ROWS * inputs, smoothing, inputs);
    });
    if (count == 1) multiply_few<1>(tiles.all[0], in_parallel);
    else if (count == 2) multiply_few<2>(tiles.all[0], in_parallel);
    else if (count == 3) multiply_few<3>(tiles.all[0], in_parallel);
    else multiply_many(tiles.all, in_parallel);
  }

  int64_t panel_count() const {
    int64_t count = 0;
    for (const Result& each : results) count += each.layout.panels();
    return count;
  }

 private:
  // Reading the weights is the cost. The panels are cut into stretches, and a job goes along all of them at once.
  template <int COUNT, typename InParallel>
  void multiply_few(const OwnTile& tile, InParallel in_parallel) const {
    constexpr int WAYS = std::min(MOST_WAYS, ROWS / COUNT);
    const int64_t count = panel_count(), stretch = (count + WAYS - 1) / WAYS;
    in_parallel(stretch, [&](int64_t job) {
      const Line* starts[WAYS];  // A way that has ended repeats the first.
      for (int way = 0; way < WAYS; ++way)
        starts[way] = start_of(way * stretch + job < count ? way * stretch + job : job);
      Floats products[WAYS * COUNT * VECTORS];
      Kind::template multiply<COUNT, WAYS>(tile, starts, inputs, products);
      for (int way = 0; way < WAYS && way * stretch + job < count; ++way)
        write(products + way * COUNT * VECTORS, 0, COUNT, way * stretch + job);
    });
  }

  // A job's panels stay in the second-level cache, and a tile in the first.
  template <typename InParallel>
  void multiply_many(const std::vector<OwnTile>& tiles, InParallel in_parallel) const {
    constexpr int64_t JOB_BYTES = 96 << 10, JOB_TILES = 32;
    const int64_t count = panel_count(), a_job = std::max<int64_t>(1, JOB_BYTES / (inputs * PANEL));
    const int64_t strips = (count + a_job - 1) / a_job, tile_count = tiles.size();
    in_parallel((tile_count + JOB_TILES - 1) / JOB_TILES * strips, [&](int64_t job) {
      const int64_t first_tile = job / strips * JOB_TILES, first_panel = job % strips * a_job;
      for (int64_t tile = first_tile; tile < std::min(tile_count, first_tile + JOB_TILES); ++tile)
        for (int64_t panel = first_panel; panel < std::min(count, first_panel + a_job); ++panel) {
          Floats products[ROWS * VECTORS];
          multiply_tile<Kind>(tiles[tile], start_of(panel), inputs, products);
          write(products, tile * ROWS, tiles[tile].rows, panel);
        }
    });
  }

  const Line* start_of(int64_t panel) const { return lines + panel * Kind::lines(inputs); }

  __attribute__((noinline)) void write(Floats* products, int64_t first_row, int rows, int64_t panel) const {
    const Result* result = results.data();
    while (panel >= result->layout.panels()) panel -= result++->layout.panels();
    const Layout& layout = result->layout;
    const int64_t column = panel * layout.width(), count = std::min<int64_t>(layout.width(), layout.outputs - column);
    float* to = result->data + first_row * layout.outputs + column;
    for (int row = 0; row < rows; ++row, to += layout.outputs, products += VECTORS) {
      __builtin_prefetch(to + PANEL, 1);
      if (layout.is_gated) products[0] = silu(products[0]) * products[1];
      if (count == PANEL) std::memcpy(to, products, sizeof(Line));
      else if (count == LANES) store(to, *products);
      else std::memcpy(to, products, count * sizeof *to);
    }
  }
};

}  // namespace panels
