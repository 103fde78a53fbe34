// Multiply rounded rows by their own experts' W8A8 matrices, in panels. A job is as in experts.h.
#pragma once
#include "experts.h"
#include "w8a8.h"

namespace experts {

struct InPanels {
  using Kind = panels::W8A8;
  static constexpr int WAYS = 4;  // A job's panels. They lie far apart, and a lone row reads them all at once.
  const panels::Line* lines;      // [experts, panels, lines]
  int64_t inputs, outputs;

  // `codes` have a zero point of 128.
  template <typename InParallel>
  void run(const Routing& routing, const uint8_t* codes, float* result, InParallel in_parallel) const {
    std::vector<Group> parts;
    for (const Group& group : routing.groups)
      for (int64_t first = 0; first < group.count; first += panels::ROWS)
        parts.push_back({group.expert, group.first_pair + first, std::min<int64_t>(panels::ROWS, group.count - first)});
    panels::Tiles<Kind> tiles(parts.size(), inputs);
    in_parallel(parts.size(), [&](int64_t index) {
      auto& tile = tiles.emptied(index, parts[index].count);
      for (int row = 0; row < tile.rows; ++row) {
        const Pair& pair = routing.pairs[parts[index].first_pair + row];
        tile.set_row(row, codes + pair.source * inputs, inputs, 0x80808080), tile.scales[row] = pair.factor;
      }
      Kind::find_runs(tile, inputs);
    });
    const int64_t count = panel_count(), stretch = (count + WAYS - 1) / WAYS;
    in_parallel(stretch, [&](int64_t job) {
      const int ways = (count - job + stretch - 1) / stretch;
      for (size_t index = 0; index < parts.size(); ++index) {
        const auto& tile = tiles.all[index];
        const Pair* pairs = &routing.pairs[parts[index].first_pair];
        const panels::Line* starts[WAYS];
        for (int way = 0; way < ways; ++way)
          starts[way] = lines + (parts[index].expert * count + way * stretch + job) * Kind::lines(inputs);
        Floats products[std::max(WAYS, panels::ROWS) * panels::VECTORS];
        const bool at_once = tile.rows == 1 && ways == WAYS;
        if (at_once) Kind::multiply<1, WAYS>(tile, starts, inputs, products);
        for (int way = 0; way < ways; ++way) {
          float* first = result + (way * stretch + job) * panels::PANEL;
          for (int row = 0; row < tile.rows; ++row) __builtin_prefetch(first + pairs[row].target * outputs, 1);
          if (!at_once) panels::multiply_tile<Kind>(tile, starts[way], inputs, products);
          add(products + at_once * way * panels::VECTORS, pairs, tile.rows, first - result, result);
        }
      }
    });
  }

  int64_t panel_count() const { return panels::Layout{outputs, false}.panels(); }

 private:
  void add(const Floats* products, const Pair* pairs, int rows, int64_t column, float* result) const {
    for (int row = 0; row < rows; ++row)
      for (int vector = 0; vector < panels::VECTORS && column + vector * LANES < outputs; ++vector) {
        float* to = result + pairs[row].target * outputs + column + vector * LANES;
        store(to, products[row * panels::VECTORS + vector] + (pairs[row].is_first ? Floats{} : load(to)));
      }
  }
};

}  // namespace experts
