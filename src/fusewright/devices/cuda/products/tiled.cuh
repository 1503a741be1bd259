// A product on Hopper. Blocks stay resident and take tiles of the result in turn. One warpgroup feeds a ring of stages
// in shared memory, and teams of warpgroups multiply. Of two teams, one multiplies while the other runs its epilogue.
#ifndef FW_TILED_CUH
#define FW_TILED_CUH

#include "codes.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace fw {

// A stage holds this much of K, which is one line of shared memory.
constexpr int tile_depth = 64, line_bytes = 128;

// How an operand gets to shared memory: by the copy engine, in lines along or across K, or else element by element.
// B may also be decoded from the codes of quantized weights, and either may be the windows of a convolution.
enum class Feed { along, across, gathered, decoded, windows };

// `Early` says that it may be read before the previous kernel ends.
template <Feed How, bool Early, Eviction When> struct Operand {
  static constexpr bool across = How == Feed::across, gathered = How == Feed::gathered, early = Early;
  static constexpr bool decoded = How == Feed::decoded, windows = How == Feed::windows, mapped = How <= Feed::across;
  static constexpr int arrivals = windows ? 128 : gathered ? 64 : 1;  // at the barrier of a stage that it has filled
  static constexpr Eviction eviction = When;
};

// Rows of A, or columns of B, each with K elements.
template <class T> struct Matrix {
  const T* data;
  i64 extent, stride, depth_stride, batch_stride;
};

// A tile stores only the rows from `own_row` on. Any before that are another tile's.
struct Corner { int row, column, batch, own_row; };

// A place in the ring, and the parity of the lap.
template <int Stages> struct Cursor {
  int stage = 0;
  u32 parity = 0;

  FW_INLINE void step() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }

  FW_INLINE void skip(int steps) {
    parity ^= (stage + steps) / Stages & 1;
    stage = (stage + steps) % Stages;
  }
};

// The blocks of a cluster take tiles one below the other, and each fetches its share of B for all. Two products of the
// same A are multiplied as one: each has half of a stage's columns, and the epilogue gets both sums.
template <int Rows, int Columns, int Team, int Teams, int Cluster, int Stages, class Body> struct Tiled {
  using T = typename Body::Element;
  using A = typename Body::A;
  using B = typename Body::B;
  using Index = typename Body::Index;
  using Point = typename Body::Point;
  static constexpr int V = Body::lanes, consumers = Team * Teams, slabs = Rows / Team / 64;
  static constexpr bool gathers = A::gathered || B::gathered, windows = A::windows || B::windows;
  static constexpr int products = Body::products, own_columns = Columns / products;
  // A warp's epilogue takes patches of 16 rows and this many columns, half of a patch at a time.
  static constexpr int width = own_columns < 64 ? own_columns : 64, abreast = own_columns / width;
  static constexpr int patches = slabs * abreast;
  static constexpr int vectors = 8 * width / (32 * V);
  // Tiles that run at the same time should cover a square of the result, which needs the least of A and B.
  static constexpr int band = 2048 / (Rows * Cluster);

  struct Desk { float sums[8 * width]; };
  struct Shared {
    u8 stages[Stages][(Rows + Columns) * line_bytes];
    Desk desks[4 * consumers];
    Barrier full[Stages], empty[Stages], turn[Teams];
  };

  const Body& body;
  Shared& shared;
  const int first, stride, rank;

  FW_INLINE Corner corner(int tile) const {
    const u32 down = body.tiles_down(), along = body.tiles_along();
    const u32 batch = tile / (down * along), within = tile % (down * along);
    const u32 top = within / (band * along) * band, rest = within - top * along;
    const u32 height = minimum<u32>(band, down - top);
    const int row = int((top + rest % height) * Cluster + rank) * Rows, rows = body.rows();
    // The copy engine is slow to fill lines with zeros, so the last tile moves up until it lies inside the matrix.
    const int start = Body::overlaps && row < rows ? maximum(minimum(row, rows - Rows), 0) : row;
    return {start, int(rest / height) * own_columns, int(batch), row};
  }

  // ---- The producers. Each operand has two warps, of which one thread is enough to drive the copy engine.

  // A box that lies wholly outside its matrix is very slow to load, so lines that nobody needs come from the start.
  template <class Side, int Lines, int Blocks>
  FW_INLINE void copy(u8* to, const TensorMap* map, int extent, int start, int batch, int step, Barrier* full) const {
    const int share = Blocks == 1 ? 0 : rank * ((Side::across ? tile_depth : Lines) / Blocks), k = step * tile_depth;
    FW_EACH(i, Side::across ? Lines / 64 : 1) {
      const int wanted = start + (Side::across ? 64 * i : share), line = wanted < extent ? wanted : 0;
      const int x = Side::across ? line : k, y = Side::across ? k + share : line;
      load_tile<Side::eviction, Blocks>(to + (64 * i + share) * line_bytes, map, x, y, batch, full);
    }
  }

  template <int Lines> FW_INLINE void gather(u8* to, const Matrix<T>& from, int start, int batch, int step) const {
    const int piece = threadIdx.x % 8, k = step * tile_depth + 8 * piece;
    const T* column = from.data + batch * from.batch_stride + k * from.depth_stride;
#pragma unroll 2
    for (int line = threadIdx.x % 64 / 8; line < Lines; line += 8) {
      Pack<T, 8> loaded;
      FW_EACH(i, 8) {
        const bool exists = start + line < from.extent && k + i < body.depth();
        loaded.v[i] = load_one(column + (start + line) * from.stride + i * from.depth_stride, exists);
      }
      reinterpret_cast<Pack<T, 8>*>(to + line * line_bytes)[piece ^ line % 8] = loaded;
    }
  }

  // The operand lies `Offset` bytes into a stage, which is 0 for A.
  template <class Side, int Offset, int Lines, int Blocks>
  FW_INLINE void produce(const TensorMap* maps, const Matrix<T>& from, bool leads) const {
    constexpr int parts = Offset ? products : 1, part_bytes = Lines * line_bytes;
    if (!Side::gathered && !(leads && elect_one())) return;
    if constexpr (!Side::early) wait_for_previous_kernel();
    const int steps = body.steps();
    Cursor<Stages> cursor;
    for (int tile = first; tile < body.tiles(); tile += stride) {
      const Corner at = corner(tile);
      const int start = Offset ? at.column : at.row, z = from.batch_stride ? at.batch : 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, cursor.step()) {
        u8* to = shared.stages[cursor.stage] + Offset;
        Barrier* full = shared.full + cursor.stage;
        barrier_wait(shared.empty + cursor.stage, cursor.parity ^ 1);
        if constexpr (Side::gathered) {
          FW_EACH(i, parts) gather<Lines>(to + i * part_bytes, i ? body.b(i) : from, start, z, step);
          fence_async_shared();
          barrier_arrive(full);
        } else {
          barrier_arrive_expecting(full, parts * part_bytes);
          FW_EACH(i, parts) {
            copy<Side, Lines, Blocks>(to + i * part_bytes, maps + i, int(from.extent), start, z, step, full);
          }
        }
      }
    }
    if constexpr (Blocks > 1) drain(cursor);
  }

  // A block must outlive its own copies, and the last arrivals of the other blocks at its barriers.
  FW_INLINE void drain(Cursor<Stages> cursor) const {
    for (int i = 0; i < Stages; ++i, cursor.step()) barrier_wait(shared.empty + cursor.stage, cursor.parity ^ 1);
  }

  // All the producers copy the windows, with eight threads to a line. One thread also has the other operand copied.
  FW_INLINE void produce_windows() const {
    constexpr int count = (A::windows ? Rows : Columns) / 16;
    const int piece = threadIdx.x % 8, first_line = threadIdx.x / 8, steps = body.steps();
    const int offset = ((A::windows ? 0 : Rows) + first_line) * line_bytes + 16 * (piece ^ first_line % 8);
    const bool leads = shuffle(int(threadIdx.x / 32), 0) == 0;
    wait_for_previous_kernel();
    Cursor<Stages> cursor;
    for (int tile = first; tile < body.tiles(); tile += stride) {
      const Corner at = corner(tile);
      Point lines[count] = {};
      Index starts[count];
      FW_EACH(i, count) {
        if (A::windows) body.place_row(lines[i], minimum<Index>(at.row + first_line + 16 * i, body.rows() - 1));
        else body.place_column(lines[i], minimum<Index>(at.column + first_line + 16 * i, body.columns() - 1));
        starts[i] = body.distance(lines[i]);
      }
#pragma unroll 1
      for (int step = 0; step < steps; ++step, cursor.step()) {
        u8* to = shared.stages[cursor.stage];
        Barrier* full = shared.full + cursor.stage;
        const Index k = step * tile_depth + 8 * piece;
        barrier_wait(shared.empty + cursor.stage, cursor.parity ^ 1);
        if (leads && elect_one()) {
          barrier_arrive_expecting(full, (A::windows ? Columns : Rows) * line_bytes);
          if (B::windows) copy<A, Rows, 1>(to, body.map_a(), body.rows(), at.row, 0, step, full);
          else copy<B, Columns, Cluster>(to + Rows * line_bytes, body.map_b(), body.columns(), at.column, 0, step, full);
        }
        Point tap{};
        body.place_depth(tap, k);
        FW_EACH(i, count) {
          body.place_depth(lines[i], k);
          const bool is_loaded = (k < body.depth()) & body.is_loaded(lines[i]);
          copy_async16<Body::short_runs>(to + offset + 16 * i * line_bytes, body.image() + (starts[i] + body.distance(tap)), is_loaded);
        }
        barrier_arrive_after_copies(full);
      }
    }
    drain(cursor);
  }

  // All the producers decode B, from pieces of 16 bytes of codes, and one thread also copies A. The fence after each step
  // would wait for any load that is on its way, so the codes of several steps are loaded at once, from L2.
  FW_INLINE void produce_decoded() const {
    using Decoder = typename Body::Decoder;
    using Piece = Pack<u32, 4>;
    constexpr int own = 4 * Decoder::fields, pieces = tile_depth / own, threads = 128 * Body::producers;
    constexpr int apart = threads / pieces, count = Columns / apart, pairs = Decoder::pairs;
    constexpr int batch = count == 1 ? 4 : 8 / Body::producers / count;
    const int piece = threadIdx.x % pieces, first_line = threadIdx.x / pieces, steps = body.steps();
    wait_for_previous_kernel();
    Decoder decoder;
    decoder.prepare(body, 0);
    Cursor<Stages> cursor;
    for (int tile = first; tile < body.tiles(); tile += stride) {
      const Corner at = corner(tile);
      const Matrix<T> a = body.a();
      Point columns[count] = {};
      const Piece* lines[count];
      FW_EACH(i, count) {
        body.place_batch(columns[i], at.batch);
        body.place_column(columns[i], min(Index(at.column + first_line + i * apart), body.columns() - 1));
        lines[i] = body.codes(0, columns[i]) + piece;
      }
#pragma unroll 1
      for (int step = 0; step < steps; step += batch) {
        Piece words[batch][count] = {};
        GroupFactors<Body> factors[batch][count];
        const auto k_of = [&](int s) { return Index((step + s) * tile_depth + piece * own); };
        // Steps that lie in one group share its factors.
        constexpr int sharing = Decoder::run < tile_depth ? 1 : Decoder::run / tile_depth;
        FW_EACH(s, batch) FW_EACH(i, count) {
          if (k_of(s) < body.depth()) words[s][i] = lines[i][(step + s) * pieces];
          if (s % sharing == 0) factors[s][i].fetch(body, columns[i], k_of(s));
        }
        FW_EACH(s, batch) FW_EACH(i, count) {
          if (k_of(s + 2 * batch) < body.depth()) prefetch_l2(lines[i] + (step + s + 2 * batch) * pieces);
        }
        FW_EACH(s, batch) {
          if (step + s >= steps) break;
          u8* to = shared.stages[cursor.stage];
          Barrier* full = shared.full + cursor.stage;
          barrier_wait(shared.empty + cursor.stage, cursor.parity ^ 1);
          if (threadIdx.x == 0) {
            barrier_arrive_expecting(full, Rows * line_bytes);
            copy<A, Rows, 1>(to, body.map_a(), int(a.extent), at.row, a.batch_stride ? at.batch : 0, step + s, full);
          }
          FW_EACH(i, count) {
            const auto current = factors[s - s % sharing][i].values(body, columns[i], k_of(s));
            Piece* vectors = reinterpret_cast<Piece*>(to + (Rows + first_line + i * apart) * line_bytes);
            FW_EACH(v, own / 8) {
              Piece vector;
              FW_EACH(w, 4 / pairs) {
                const u32 word = words[s][i].words[v * 4 / pairs + w];
                decoder.template weights<Body::narrow_scales>(vector.words + w * pairs, word, current.zeros[0],
                                                              current.scales[0]);
              }
              vectors[(piece * own / 8 + v) ^ first_line % 8] = vector;
            }
          }
          fence_async_shared();
          __syncwarp();
          if (threadIdx.x % 32 == 0) barrier_arrive(full);
          cursor.step();
        }
      }
    }
  }

  // ---- The consumers.

  using Sums = float[slabs][Columns / 2];
  struct Loaded {
    typename Body::template Held<V> points[2][vectors];
    typename Body::template ColumnLoads<V> columns;
  };

  FW_INLINE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if constexpr (Cluster > 1) {
      if (lane < Cluster) barrier_arrive_at(shared.empty + stage, lane);
    } else {
      if (lane == 0) barrier_arrive(shared.empty + stage);
    }
  }

  // Leaves the last step running, and returns its stage.
  FW_INLINE int multiply(Sums& sums, Cursor<Stages>& cursor, int member) const {
    // In units of 16 bytes, as descriptors count.
    constexpr int line = line_bytes / 16, a_step = A::across ? 16 * line : 2, b_step = B::across ? 16 * line : 2;
    const u32 ring = describe(shared.stages);
    const int steps = body.steps();
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.step()) {
      const u32 start = ring + cursor.stage * (Rows + Columns) * line;
      const u32 a = start + member * slabs * 64 * line, b = start + Rows * line;
      barrier_wait(shared.full + cursor.stage, cursor.parity);
      if constexpr (windows) fence_async_shared();
      wgmma_fence();
      FW_EACH(k, tile_depth / 16) FW_EACH(slab, slabs) {
        wgmma<T, A::across, B::across>(sums[slab], a + slab * 64 * line + k * a_step, b + k * b_step, step || k);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(previous);
      previous = cursor.stage;
    }
    return previous;
  }

  // Where a desk keeps an element, so that neither the pairs that go in nor the vectors that come out share a bank.
  static FW_INLINE int on_desk(int element) { return element ^ (element / width % 4 * 8) ^ (element / 32 % 2 * 4); }

  static FW_INLINE Corner corner_of(const Corner& own, int patch, int half) {
    return {own.row + patch / abreast * 64 + 8 * half, own.column + patch % abreast * width, own.batch, own.own_row};
  }

  // Finds this lane's point for one vector of half a patch, and says whether it exists.
  FW_INLINE bool locate(Point& point, const Corner& at, int vector) const {
    const int element = (vector * 32 + threadIdx.x % 32) * V;
    const int row = at.row + element / width, column = at.column + element % width;
    body.place_batch(point, at.batch);
    body.place_row(point, row);
    body.place_column(point, column);
    return row < body.rows() && column < body.columns();
  }

  // The same, but it says whether this tile is to store the point.
  FW_INLINE bool locate_own(Point& point, const Corner& at, int vector) const {
    const int row = at.row + (vector * 32 + int(threadIdx.x % 32)) * V / width;
    return locate(point, at, vector) && !(Body::overlaps && row < at.own_row);
  }

  FW_INLINE void fetch(Loaded& loaded, const Corner& own, int patch, int half) const {
    FW_EACH(u, vectors) {
      if (Point point; locate_own(point, corner_of(own, patch, half), u)) body.load(loaded.points[half][u], point);
    }
  }

  FW_INLINE void fetch_columns(Loaded& loaded, const Corner& own, int patch) const {
    if (Point point; locate(point, corner_of(own, patch, 0), 0)) body.load(loaded.columns, point);
  }

  // Registers hold only the next patch. L2 gets the others, one line for each of their rows.
  FW_INLINE void prefetch(const Corner& own) const {
    FW_EACH(i, patches / 2) {
      const int patch = 1 + 2 * i + threadIdx.x % 32 / 16;
      const Corner at = corner_of(own, patch, 0);
      const int row = at.row + threadIdx.x % 16;
      Point point;
      body.place_batch(point, at.batch), body.place_row(point, row), body.place_column(point, at.column);
      if (patch < patches && row < body.rows() && at.column < body.columns()) body.prefetch(point);
    }
  }

  // The sums cross the warp's desk, so that each lane gets neighbours in a row. The loop over patches stays a loop,
  // because the epilogue may be long: only the copy out of the registers is repeated.
  FW_INLINE void finish(const Sums& sums, Loaded& loaded, const Corner& own, Desk& desk) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int patch = 0; patch < patches; ++patch) {
      typename Body::template Factors<V> factors;
      if constexpr (!Body::early_columns) fetch_columns(loaded, own, patch);
      if (Point point; locate(point, corner_of(own, patch, 0), 0)) body.derive(factors, loaded.columns, point);
      if (Body::early_columns && patch + 1 < patches) fetch_columns(loaded, own, patch + 1);
      FW_EACH(half, 2) {
        const Corner at = corner_of(own, patch, half);
        float values[vectors][products][V];
        FW_EACH(product, products) {
          if (product) __syncwarp();
          FW_EACH(p, patches) {
            if (p != patch) continue;
            FW_EACH(j, width / 8) {
              const float* pair = sums[p / abreast] + (product * own_columns + p % abreast * width) / 2 + 4 * j + 2 * half;
              store(desk.sums + on_desk(lane / 4 * width + 8 * j + lane % 4 * 2), {pair[0], pair[1]});
            }
          }
          __syncwarp();
          constexpr int run = V < 4 ? V : 4;
          FW_EACH(u, vectors) FW_EACH(i, V / run) {
            const auto part = fw::load<run>(desk.sums + on_desk((u * 32 + lane) * V + i * run));
            FW_EACH(l, run) values[u][product][i * run + l] = part.v[l];
          }
        }
        FW_EACH(u, vectors) {
          if (Point point; locate_own(point, at, u)) body.store(loaded.points[half][u], factors, values[u], point);
        }
        __syncwarp();
        if (patch + 1 < patches) fetch(loaded, own, patch + 1, half);
      }
    }
  }

  FW_INLINE void consume(int warp) const {
    const int team = warp / 4 / Team, member = warp / 4 % Team;
    Cursor<Stages> cursor;
    u32 lap = team == 0;
    if (team) cursor.skip(body.steps());
    wait_for_previous_kernel();
    for (int tile = first + team * stride; tile < body.tiles(); tile += Teams * stride, lap ^= 1) {
      Corner own = corner(tile);
      own.row += member * slabs * 64 + warp % 4 * 16;
      Sums sums;
      Loaded loaded;
      FW_EACH(half, 2) fetch(loaded, own, 0, half);
      if constexpr (Body::early_columns) fetch_columns(loaded, own, 0);
      prefetch(own);
      if constexpr (Teams > 1) barrier_wait(shared.turn + team, lap);
      const int last = multiply(sums, cursor, member);
      if constexpr (Teams > 1) {
        if (threadIdx.x % 32 == 0) barrier_arrive(shared.turn + (team ^ 1));
        cursor.skip(body.steps());
      }
      wgmma_wait<0>();
      FW_EACH(slab, slabs) wgmma_settle(sums[slab]);
      release(last);
      finish(sums, loaded, own, shared.desks[warp]);
    }
  }
};

template <int Rows, int Columns, int Team, int Teams, int Cluster, int Stages, class Body>
FW_INLINE void tiled(const Body& body, u32 block) {
  using Self = Tiled<Rows, Columns, Team, Teams, Cluster, Stages, Body>;
  using A = typename Body::A;
  using B = typename Body::B;
  launch_dependents();
  // A shuffle tells the compiler that a warp does not diverge on a value, and keeps it from computing that again.
  u8* memory = dynamic_shared();
  auto& shared = *reinterpret_cast<typename Self::Shared*>(memory + shuffle((0 - shared_address(memory)) % 1024, 0));
  if (threadIdx.x < Stages) {
    barrier_init(shared.full + threadIdx.x, A::arrivals + (B::decoded ? 4 * Body::producers : B::arrivals));
    barrier_init(shared.empty + threadIdx.x, 4 * Team * Cluster);
    if (threadIdx.x < Teams) barrier_init(shared.turn + threadIdx.x, 4 * Team);
    fence_barrier_init();
  } else if (threadIdx.x == 32) {
    if constexpr (A::mapped) prefetch_map(body.map_a());
    if constexpr (B::mapped) FW_EACH(i, Body::products) prefetch_map(body.map_b() + i);
  }
  if constexpr (Cluster > 1) cluster_sync();
  else __syncthreads();

  const Self self{body, shared, int(block / Cluster), int(body.clusters()), int(block % Cluster)};
  const int warp = shuffle(int(threadIdx.x / 32), 0);
  constexpr int decoding_registers = Body::producers > 1 ? 56 : 104;
  constexpr bool computes_addresses = Self::gathers || Self::windows;
  if (warp < 4 * Body::producers) {
    if constexpr (Self::consumers > 1) release_registers<B::decoded ? decoding_registers : computes_addresses ? 72 : 40>();
    if constexpr (B::decoded) self.produce_decoded();
    else if constexpr (Self::windows) self.produce_windows();
    else if (warp < 2) self.template produce<A, 0, Rows, 1>(body.map_a(), body.a(), warp == 0);
    else self.template produce<B, Rows * line_bytes, Self::own_columns, Cluster>(body.map_b(), body.b(), warp == 2);
  } else {
    if constexpr (Self::consumers > 1) claim_registers<B::decoded ? 200 : computes_addresses ? 216 : 232>();
    self.consume(warp - 4 * Body::producers);
  }
}

}  // namespace fw

#endif
