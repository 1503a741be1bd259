// Sorts the rows of a product by the matrix that each has chosen.
#pragma once
#include "product.h"

namespace fw {

// Replaces each row's group by its place. Group g then has the places from starts[g] up to starts[g + 1].
inline void sort_rows(i64* places, i64 rows, i64* starts, i64 groups) {
  for (i64 group = 0; group <= groups; group++) starts[group] = 0;
  for (i64 row = 0; row < rows; row++) starts[places[row]]++;
  for (i64 group = 1; group <= groups; group++) starts[group] += starts[group - 1];
  for (i64 row = rows - 1; row >= 0; row--) places[row] = --starts[places[row]];
}

}  // namespace fw
