// The tile model's dream, as world.py has it. `data` comes from `World.for_browser`.

class Dream {
  constructor(data, random = Math.random) {
    this.data = data;
    this.random = random;
    this.cells = data.usual.length;
    this.size = data.entries.length / (data.side ** 2 * data.shape[2]);
    this.depth = data.embeddings.length / (this.size + 1);
  }

  // Begin at one of the first frames. `width` is that of an action.
  reset(number, width) {
    const start = (number % (this.data.first.length / this.cells)) * this.cells;
    this.tiles = Array(this.data.PAST).fill(this.data.first.subarray(start, start + this.cells));
    this.ages = new Int32Array(this.cells);
    this.actions = Array(this.data.PAST - 1).fill(Array(width).fill(0));
  }

  // Gives the reward, and the chance that the episode ends here.
  step(action) {
    const { data, cells } = this, now = this.tiles.at(-1), next = now.slice();
    const summary = this.summary(action), outcome = this.linear("outcome", normed(summary));
    const logits = outcome.subarray(1).map((x, i) => (data.possible[i] ? x : -Infinity));
    const reward = data.rewards[this.draw(logits, 0)];
    add(summary, data.sign, Math.sign(reward) + 1);
    const gains = this.linear("steer", [...this.actions, action].flat()), sudden = new Float32Array(this.depth);
    for (let cell = 0; cell < cells; cell++) {
      const near = this.around(cell).some((other) => other < cells && this.ages[other] < data.PAST - 1);
      if (!(near && data.moves[cell]) && cell && !data.spontaneous[cell] && now[cell] === data.usual[cell]) continue;
      const hidden = this.hidden(summary, gains, next, sudden, cell), cut = near ? data.cut : data.sudden_cut;
      if (this.draw([0, this.linear("change", hidden)[0]], cut) && this.size > 1) {
        next[cell] = this.drawEntry(this.choices(hidden, cell), data.usual[cell], cut);
        if (!near) add(add(sudden, data.embeddings, next[cell]), data.far_place, cell);
      }
    }
    this.ages = this.ages.map((age, cell) => (next[cell] === now[cell] ? Math.min(age + 1, data.OLDEST) : 0));
    this.tiles = [...this.tiles.slice(1), next];
    this.actions = [...this.actions.slice(1), action];
    return { reward, ending: 1 / (1 + Math.exp(5 - outcome[0])) };
  }

  // The frame as RGBA. Of a stack of frames, it is the newest.
  picture() {
    const { entries, side, grid, shape: [height, width, channels] } = this.data;
    const pixels = new Uint8ClampedArray(4 * height * width).fill(255), now = this.tiles.at(-1);
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        const tile = now[Math.floor(y / side) * grid[1] + Math.floor(x / side)];
        const end = ((tile * side + (y % side)) * side + (x % side) + 1) * channels;
        for (let c = 0; c < 3; c++) pixels[4 * (y * width + x) + c] = entries[channels % 3 ? end - 1 : end - 3 + c];
      }
    }
    return new ImageData(pixels, width, height);
  }

  summary(action) {
    const { data, ages } = this, now = this.tiles.at(-1);
    const interest = ages.map((age, i) => data.OLDEST - age + (now[i] === data.usual[i] ? 0 : data.OLDEST >> 1));
    const order = [...interest.keys()].sort((a, b) => interest[b] - interest[a] || b - a);
    const pooled = new Float32Array(data["notice.bias"].length);
    for (const cell of order.slice(0, data.NOTICED).filter((one) => interest[one])) {
      const thing = this.linear("notice", this.embedded(this.tiles.map((frame) => frame[cell])));
      add(thing, data.notice_age, ages[cell]).forEach((x, i) => {
        pooled[i] += (Math.max(x, 0) * data.notice_place[cell * pooled.length + i]) / Math.sqrt(data.NOTICED);
      });
    }
    return this.block("mix", add(this.linear("gather", pooled), this.linear("act", [...this.actions, action].flat())));
  }

  around(cell) {
    const count = this.data.neighbours.length / this.cells;
    return this.data.neighbours.subarray(cell * count, (cell + 1) * count);
  }

  // `sudden` is the sum over the cells before it that have changed with nothing going on near them.
  hidden(summary, gains, next, sudden, cell) {
    const { data, cells, size } = this, around = Array.from(this.around(cell));
    const read = (frame) => around.map((other) => (other < cells ? frame[other] : size));
    let x = this.linear("around", this.embedded(this.tiles.flatMap(read), true)).map((one, i) => one * (1 + gains[i]));
    x = add(add(x, summary), this.linear("far", sudden.map(Math.asinh)));
    x = add(x, this.linear("earlier", this.embedded(read(next).slice(0, around.length >> 1), true)));
    x = add(add(x, data.place, cell), data.age, this.ages[cell]);
    for (let layer = 0; layer < data.layers; layer++) x = this.block(`blocks.${layer}`, x);
    return normed(x);
  }

  choices(hidden, cell) {
    const { data } = this, query = this.linear("query", hidden), width = query.length - data.PAST;
    const logits = product(data.keys, query.subarray(0, width)), own = this.tiles.map((frame) => frame[cell]);
    [data.usual[cell], ...own.slice(0, -1)].forEach((tile, i) => (logits[tile] += 4 * query[width + i]));
    logits[own.at(-1)] = -Infinity;
    return logits;
  }

  // The embeddings of `tiles`, one after the other, or with `byChannel` each channel of them all.
  embedded(tiles, byChannel = false) {
    const { depth, data: { embeddings } } = this, x = new Float32Array(tiles.length * depth);
    tiles.forEach((tile, i) => {
      for (let c = 0; c < depth; c++) x[byChannel ? c * tiles.length + i : i * depth + c] = embeddings[tile * depth + c];
    });
    return x;
  }

  linear(name, x) {
    return add(product(this.data[`${name}.weight`], x instanceof Array ? Float32Array.from(x) : x), this.data[`${name}.bias`]);
  }

  block(name, x) {
    const up = this.linear(`${name}.up`, normed(x));
    return add(this.linear(`${name}.down`, x.map((_, i) => (up[i] / (1 + Math.exp(-up[i]))) * up[x.length + i])), x);
  }

  drawEntry(logits, usual, cut) {
    const others = logits.with(usual, -1e4), top = others.reduce((a, b) => Math.max(a, b));
    const anyOther = top + Math.log(others.reduce((sum, x) => sum + Math.exp(x - top), 0));
    return this.draw([anyOther, logits[usual]], cut) ? usual : this.draw(others, cut);
  }

  draw(logits, cut) {
    const top = logits.reduce((a, b) => Math.max(a, b));
    const odds = Array.from(logits, (x) => Math.exp(x - top)).map((x) => (x > cut + 1e-20 ? x : 0));
    const point = (1 - this.random()) * odds.reduce((a, b) => a + b);
    let total = 0;
    return odds.findIndex((x) => (total += x) >= point);
  }
}

// Four rows of the matrix at a time, which is about twice as fast as one.
function product(matrix, x) {
  const n = x.length, y = new Float32Array(matrix.length / n), last = y.length - 1;
  for (let row = 0; row <= last; row += 4) {
    const a = row * n, b = Math.min(row + 1, last) * n, c = Math.min(row + 2, last) * n, d = Math.min(row + 3, last) * n;
    let p = 0, q = 0, r = 0, s = 0;
    for (let i = 0; i < n; i++) {
      const value = x[i];
      p += matrix[a + i] * value;
      q += matrix[b + i] * value;
      r += matrix[c + i] * value;
      s += matrix[d + i] * value;
    }
    y[a / n] = p, y[b / n] = q, y[c / n] = r, y[d / n] = s;
  }
  return y;
}

// Adds a row of `table` to `x`, in place.
function add(x, table, row = 0) {
  for (let i = 0; i < x.length; i++) x[i] += table[row * x.length + i];
  return x;
}

function normed(x) {
  const scale = 1 / Math.sqrt(x.reduce((sum, value) => sum + value * value, 0) / x.length + 1e-4);
  return x.map((value) => value * scale);
}
