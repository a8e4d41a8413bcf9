"""C++ for `kth`: from a strided tensor to tiles of rows, and from a row to a few pairs.

One pass over a row keeps just the keys inside a bracket that is likely to hold the wanted ranks.
"""

_ROWS = """
struct Row {
  const Raw *elements, *readable_end;
  int64_t length;
  Key flip;

  Vector keys_at(int64_t at) const {
    if (readable_end - (elements + at) >= LANES) return to_keys(widened(load(elements + at)), flip);
    Raw last[LANES] = {};
    std::copy(elements + at, readable_end, last);
    return to_keys(widened(load(last)), flip);
  }
};

// Open at both ends, so that a value that fills most of a row is counted but never copied.
struct Bracket { Key low = LEAST, high = GREATEST; };
struct Sifted { int64_t under = 0, kept = 0; };

// Keeps the pairs of [begin, end) that lie in the bracket, and counts those under it.
static inline Sifted sift(Row row, int64_t begin, int64_t end, Bracket bracket, Pairs out) {
  Sifted tally;
  Vector indices = lane_numbers() + Key(begin);
  auto step = [&](Vector keys, Mask valid) {
    Mask over = less(splat(bracket.low), keys) & valid;
    tally.under += count(over ^ valid);
    out.append(tally.kept, keys, indices, over & less(keys, splat(bracket.high)));
    indices += LANES;
  };
  int64_t at = begin;
  for (; at + LANES <= end; at += LANES)
    step(to_keys(widened(load(row.elements + at)), row.flip), first_lanes(LANES));
  if (at < end) step(row.keys_at(at), first_lanes(end - at));
  return tally;
}

constexpr int MAX_PARTS = 64;

static Sifted sift_in_parts(Row row, Bracket bracket, Pairs out, int parts) {
  if (parts == 1) return sift(row, 0, row.length, bracket, out);
  Sifted tallies[MAX_PARTS], total;
  auto start = [&](int part) { return row.length * part / parts; };
  auto own = [&](int part) { return out + (start(part) + part * LANES); };
#pragma omp parallel for num_threads(parts)
  for (int part = 0; part < parts; part++)
    tallies[part] = sift(row, start(part), start(part + 1), bracket, own(part));
  for (int part = 0; part < parts; part++) {
    memmove(out.keys + total.kept, own(part).keys, tallies[part].kept * sizeof(Key));
    memmove(out.indices + total.kept, own(part).indices, tallies[part].kept * sizeof(Key));
    total.under += tallies[part].under, total.kept += tallies[part].kept;
  }
  return total;
}

// Picks among the ties of `key`, whose ranks run from `rank` in steps of STEP, as the wants do
// from `want`. False if the ties run out first.
template <int STEP>
static bool pick_ties(Row row, Key key, int64_t rank, const Want* want, int64_t wants, Key* picks) {
  int64_t at = STEP > 0 ? 0 : (row.length - 1) / LANES * LANES;
  for (; wants && at >= 0 && at < row.length; at += STEP * LANES) {
    Vector keys = row.keys_at(at);
    Mask ties = first_lanes(row.length - at) & ~(less(keys, splat(key)) | less(splat(key), keys));
    for (; wants && (want->rank - rank) * STEP < count(ties); wants--, want += STEP) {
      int64_t place = want->rank - rank + (STEP > 0 ? 0 : count(ties) - 1);
      picks[want->slot] = at + compress(lane_numbers(), ties)[place];
    }
    rank += STEP * count(ties);
  }
  return !wants;
}

// For memory that is about to be filled. For a few bytes, a huge page costs more than it saves.
template <class T> static void prefer_huge_pages(T* data, int64_t n) {
#ifdef MADV_HUGEPAGE
  if (n * sizeof(T) >= 4 << 20)
    madvise((void*)(uintptr_t(data) & -4096), n * sizeof(T), MADV_HUGEPAGE);
#endif
}

// One thread's working memory, and the ways to select from a row with it.
struct Selector {
  Pairs data, spare;
  int64_t samples;
  int parts;
  Random random;

  // The keys at two ranks of the first `n` in `data`. A rank outside them leaves its end open.
  Bracket between(int64_t n, Key low_rank, Key high_rank) {
    Want wants[] = {{low_rank, 0}, {high_rank, 1}};
    Key ends[] = {LEAST, GREATEST};
    for (int64_t at = 0; at < n; at += LANES) {  // with keys for indices, keys are what is picked
      Vector keys = load(data.keys + at);
      keys = keys < GREATEST - 1 ? keys : GREATEST - 1;
      store(data.keys + at, keys), store(data.indices + at, keys);
    }
    const Want *want = wants + (low_rank < 0), *end = wants + 1 + (high_rank < n);
    quickselect(data, spare, n, 0, want, end, ends, random);
    return {ends[0], ends[1]};
  }

  // As Floyd and Rivest do: three standard deviations around the ranks' places in a sample.
  Bracket by_sampling(Row row, int64_t first, int64_t last) {
    int64_t step = row.length / samples;
    for (int64_t s = 0; s < samples; s++)
      data.keys[s] = row.elements[s * step + random.below(step)];
    for (int64_t s = 0; s < samples; s += LANES)
      store(data.keys + s, to_keys(load(data.keys + s), row.flip));
    auto place = [&](int64_t rank, int side) {
      double share = double(rank) / row.length;
      return Key(share * samples + side * 3 * (__builtin_sqrt(samples * share * (1 - share)) + 1));
    };
    return between(samples, place(first, -1), place(last, 1));
  }

  // For a small top-k: the kth least of some groups' minima is no less than the row's kth least.
  Bracket by_minima(Row row, int64_t last, int64_t groups) {
    for (int64_t group = 0; group < groups; group += LANES) {
      Vector least = splat(GREATEST);
      for (int64_t at = group; at + LANES <= row.length; at += groups) {
        Vector keys = to_keys(widened(load(row.elements + at)), row.flip);
        least = keys < least ? keys : least;
      }
      store(data.keys + group, least);
    }
    return between(groups, -1, last);
  }

  // False if the bracket misses a wanted rank, which the widest cannot.
  bool select_within(Bracket bracket, Row row, const Want* want, const Want* end, Key* picks) {
    auto [low, high] = bracket;
    if ((low == LEAST && high == GREATEST) || end[-1].rank - want->rank > row.length / 16)
      for (Key* array : {data.keys, data.indices, spare.keys, spare.indices})
        prefer_huge_pages(array, row.length);
    auto [under, kept] = sift_in_parts(row, bracket, data, parts);
    const Want* inside = std::lower_bound(want, end, Want{Key(under), 0});
    const Want* over = std::lower_bound(inside, end, Want{Key(under + kept), 0});
    quickselect(data, spare, kept, under, inside, over, picks, random);
    if (want < inside && !pick_ties<-1>(row, low, under - 1, inside - 1, inside - want, picks))
      return false;
    if (over == end) return true;
    return low < high && pick_ties<1>(row, high, under + kept, over, end - over, picks);
  }

  void select(Row row, const Want* want, const Want* end, Key* picks) {
    int64_t first = want->rank, last = end[-1].rank, groups = (2 * last / LANES + 1) * LANES;
    auto within = [&](Bracket bracket) { return select_within(bracket, row, want, end, picks); };
    if (4 * groups <= row.length && row.length * sizeof(Raw) <= CACHED_BYTES) {
      if (within(by_minima(row, last, groups))) return;
    } else if (samples && last - first < row.length / 2) {
      for (int tries = 0; tries < 3; tries++)  // a new sample costs far less than the whole row
        if (within(by_sampling(row, first, last))) return;
    }
    within({});
  }
};
"""

_TILES = """
struct Axis { int64_t size, input, ranks, output; };  // a size, and three strides

// Rows are taken `width` at a time along the last batch axis. `along.size` is a row's length.
struct Layout {
  int64_t extent, wanted, rank_bound, flip, width, samples, batch_rank;
  Axis along, batch[];

  // A tile's width and its three offsets.
  Axis tile(int64_t number) const {
    Axis at{};
    for (int64_t d = batch_rank - 1, step = width; d >= 0; d--, step = 1) {
      int64_t steps = (batch[d].size - 1) / step + 1, i = number % steps * step;
      if (d == batch_rank - 1) at.size = std::min(width, batch[d].size - i);
      at.input += i * batch[d].input, at.ranks += i * batch[d].ranks;
      at.output += i * batch[d].output, number /= steps;
    }
    return at;
  }
};

template <class T> struct Buffer {
  T* data;
  explicit Buffer(int64_t n, bool is_filled = true) : data((T*)malloc((n + 1) * sizeof(T))) {
    if (data && is_filled) prefer_huge_pages(data, n);
  }
  ~Buffer() { free(data); }
};

// Visits a tile in blocks, so that cache lines are used up whichever way it lies in memory.
template <class F> static inline void by_blocks(int64_t width, int64_t length, F visit) {
  constexpr int BLOCK = 8;
  int64_t at = 0;
  for (; at + BLOCK <= length; at += BLOCK)
    for (int64_t c = 0; c < width; c++)
#pragma GCC unroll 8
      for (int i = 0; i < BLOCK; i++) visit(c, at + i);
  for (; at < length; at++)
    for (int64_t c = 0; c < width; c++) visit(c, at);
}

constexpr int SHORT = std::max(3 * LANES, 16);

// Sorts short rows side by side, one a lane. `keys[i][c]` is element i of row c.
static void sort_short(Key (*keys)[MAX_WIDTH], int64_t width, int n, Key flip,
                       uint8_t (*order)[SHORT]) {
  for (int64_t c = 0; c < width; c += LANES) {
    Vector own[SHORT];
    for (int i = 0; i < n; i++) own[i] = to_keys(load(keys[i] + c), flip);
    for (int i = 0; i < n; i++) {
      Vector place = {};
      for (int j = 0; j < i; j++) place -= own[j] <= own[i];
      for (int j = i + 1; j < n; j++) place -= own[j] < own[i];
      store(keys[i] + c, place);
    }
  }
  by_blocks(width, n, [=](int64_t c, int64_t i) { order[c][keys[i][c]] = i; });
}

enum Status { DONE, RANK_OUTSIDE, NO_MEMORY };
struct Tensors { const Raw* input; const int64_t* ranks; Raw* values; int64_t* indices; };

static Status select_short(const Layout& layout, Tensors tensors, int64_t begin, int64_t end) {
  const Axis along = layout.along, across = layout.batch[layout.batch_rank - 1];
  Key keys[SHORT][MAX_WIDTH] = {};
  uint8_t order[MAX_WIDTH][SHORT];
  Status status = DONE;
  for (int64_t number = begin; number < end; number++) {
    const Axis at = layout.tile(number);
    auto element = [=](int64_t c, int64_t i) {
      return tensors.input[at.input + c * across.input + i * along.input];
    };
    by_blocks(at.size, along.size, [&](int64_t c, int64_t i) { keys[i][c] = element(c, i); });
    sort_short(keys, at.size, along.size, layout.flip, order);
    by_blocks(at.size, layout.wanted, [&](int64_t c, int64_t j) {
      uint64_t rank = tensors.ranks[at.ranks + c * across.ranks + j * along.ranks];
      if (rank >= uint64_t(layout.rank_bound)) rank = 0, status = RANK_OUTSIDE;
      int64_t place = at.output + c * across.output + j * along.output, index = order[c][rank];
      tensors.values[place] = element(c, index), tensors.indices[place] = index;
    });
  }
  return status;
}

static Status select_tiles(const Layout& layout, Tensors tensors, int64_t begin, int64_t end,
                           int parts) {
  const Axis along = layout.along, across = layout.batch[layout.batch_rank - 1];
  const int64_t n = along.size, m = layout.wanted, room = n + FEW + parts * LANES;
  if (n <= SHORT) return select_short(layout, tensors, begin, end);
  const bool copies = along.input != 1;
  const int64_t pitch = copies ? n + 64 / sizeof(Raw) : across.input;
  Buffer<Raw> copy(copies ? layout.width * pitch : 0);
  Buffer<Key> scratch(4 * room, false), picks(layout.width * m);
  Buffer<Want> wants(m);
  if (!copy.data || !scratch.data || !picks.data || !wants.data) return NO_MEMORY;
  Pairs data{scratch.data, scratch.data + room};
  Selector selector{data, data + 2 * room, layout.samples, parts};
  const int64_t* last_ranks = nullptr;

  for (int64_t number = begin; number < end; number++) {
    const Axis at = layout.tile(number);
    const Raw *rows = tensors.input + at.input, *readable_end = tensors.input + layout.extent;
    if (copies) {
      by_blocks(at.size, n, [=, to = copy.data](int64_t c, int64_t i) {
        const Raw* element = rows + c * across.input + i * along.input;
        to[c * pitch + i] = *element;
        __builtin_prefetch(element + 16 * along.input, 0, 2);  // the CPU's own stops at a page
      });
      rows = copy.data, readable_end = rows + at.size * pitch;
    }
    for (int64_t c = 0; c < at.size; c++) {
      if (const int64_t* ranks = tensors.ranks + at.ranks + c * across.ranks; ranks != last_ranks) {
        for (int64_t j = 0; j < m; j++) {
          if (uint64_t(ranks[j * along.ranks]) >= uint64_t(layout.rank_bound)) return RANK_OUTSIDE;
          wants.data[j] = {Key(ranks[j * along.ranks]), Key(j)};
        }
        if (!std::is_sorted(wants.data, wants.data + m)) std::sort(wants.data, wants.data + m);
        last_ranks = ranks;
      }
      Row row{rows + c * pitch, readable_end, n, Key(layout.flip)};
      selector.select(row, wants.data, wants.data + m, picks.data + c * m);
    }
    by_blocks(at.size, m, [=, picked = picks.data](int64_t c, int64_t j) {
      int64_t place = at.output + c * across.output + j * along.output, index = picked[c * m + j];
      tensors.values[place] = rows[c * pitch + index], tensors.indices[place] = index;
    });
  }
  return DONE;
}

// `workers` threads share out the tiles, or else `parts` threads share each row.
extern "C" int kth(const Layout* layout, const Raw* input, const int64_t* ranks, Raw* values,
                   int64_t* indices, int64_t tiles, int workers, int parts) {
  Tensors tensors{input, ranks, values, indices};
  if (workers == 1) return select_tiles(*layout, tensors, 0, tiles, std::min(parts, MAX_PARTS));
  int status = DONE;
#pragma omp parallel for num_threads(workers) reduction(max : status)
  for (int w = 0; w < workers; w++) {
    int64_t begin = tiles * w / workers, end = tiles * (w + 1) / workers;
    status = std::max<int>(status, select_tiles(*layout, tensors, begin, end, 1));
  }
  return status;
}
"""

SOURCE = _ROWS + _TILES
