// Addressing in a paged cache, for every device. The lengths and the pages come from memory, so none is trusted.
// The fields are in the order of `Paged.pointers` and `Paged.values`.
struct Args : Constants {
  using i64 = fw::i64;
  // Latent attention has one head. Its key is k followed by v in one cache, and its value is k.
  static constexpr int depth = latent ? k_width + v_width : k_width, width = latent ? k_width : v_width;

  Element *q, *q_rest, *k, *v, *k_cache, *v_cache;
  const Page* table;
  const Length* lengths;
  const Start* starts;
  Element* output;
  float* partials;
  i64 tokens, sequences, pages, max_pages, splits;
  double scale;
  i64 q_steps[2], q_rest_steps[2], k_steps[2], v_steps[2], k_cache_steps[3], v_cache_steps[3];
  i64 table_steps[2], lengths_step, starts_step, output_steps[2];

  static FW_METHOD int clamped(i64 x, i64 high) { return int(x < 0 ? 0 : x > high ? high : x); }
  FW_METHOD int start(int sequence) const { return clamped(starts[sequence * starts_step], tokens); }
  FW_METHOD bool is_padding(int token) const { return token < start(0) || token >= start(sequences); }

  // How many of its sequence's keys there are up to a token's own, whether or not the table has room for them.
  FW_METHOD i64 count(int sequence, int token) const {
    return i64(clamped(lengths[sequence * lengths_step], 1 << 30)) - (start(sequence + 1) - 1 - token);
  }
  FW_METHOD int visible(int sequence, int token) const { return clamped(count(sequence, token), max_pages * page_size); }

  FW_METHOD const Page* entry(int sequence, unsigned key) const {
    return table + sequence * table_steps[0] + key / page_size * table_steps[1];
  }
  // These give -1 for a page that the cache does not have.
  FW_METHOD int checked(Page page) const { return page >= 0 && page < pages ? int(page) : -1; }
  FW_METHOD int page_of(int sequence, int key) const { return checked(*entry(sequence, key)); }
  FW_METHOD int page_to_write(int sequence, i64 key) const {
    return key >= 0 && key < max_pages * page_size ? page_of(sequence, key) : -1;
  }

  static FW_METHOD Element* at(Element* base, const i64 (&steps)[2], int token, int head) {
    return base + token * steps[0] + head * steps[1];
  }
  FW_METHOD Element* query(int token, int head, int column) const {
    return column < k_width ? at(q, q_steps, token, head) + column
                            : at(q_rest, q_rest_steps, token, head) + (column - k_width);
  }
  FW_METHOD Element* result(int token, int head) const { return at(output, output_steps, token, head); }

  static FW_METHOD i64 slot(const i64 (&steps)[3], unsigned page, unsigned key, int head) {
    return page * steps[0] + key % page_size * steps[1] + head * steps[2];
  }
  FW_METHOD Element* cached_k(int page, int key, int head) const { return k_cache + slot(k_cache_steps, page, key, head); }
  FW_METHOD Element* cached_v(int page, int key, int head) const {
    return v_cache + slot(v_cache_steps, page, key, head) + (latent ? k_width : 0);
  }
  FW_METHOD Element* value(int page, int key, int head) const {
    return latent ? cached_k(page, key, head) : cached_v(page, key, head);
  }
};
