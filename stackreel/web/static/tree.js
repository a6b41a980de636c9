// A call tree as parallel arrays in depth-first order, from the graph of daemon/query/flame.py.
"use strict";

class CallTree {
  constructor(graph) {
    this.graph = graph;
    this.isDiff = "change" in graph;
    this.functions = graph.functions.map(([name, file, origin]) => {
      const key = hash(`${name}\0${file}`);
      const shade = origin === "other" ? origin : `${origin}-${1 + (key % 3)}`;
      return { name: printable(name), file, shade, key: String(key) };
    });
    const { depth, total } = graph;
    const count = (this.count = depth.length);
    this.left = new Float64Array(count); // where a node starts, in the root's units
    this.own = Float64Array.from(total); // what its children leave
    this.parent = new Int32Array(count).fill(-1);
    this.end = new Int32Array(count).fill(count); // the first node after its subtree
    this.key = new Uint32Array(count); // names the same call path in another graph

    const path = [];
    for (let node = 0; node < count; node++) {
      while (path.length > depth[node]) this.end[path.pop()] = node;
      if (node) {
        const parent = (this.parent[node] = path.at(-1));
        this.left[node] = this.left[parent] + total[parent] - this.own[parent];
        this.own[parent] -= total[node];
        this.key[node] = hash(this.at(node).key, this.key[parent]);
      }
      path.push(node);
    }
  }

  at(node) {
    return this.functions[this.graph.function[node]];
  }

  children(node) {
    const found = [];
    for (let child = node + 1; child < this.end[node]; child = this.end[child]) found.push(child);
    return found;
  }

  ancestors(node) {
    const found = [];
    while ((node = this.parent[node]) >= 0) found.unshift(node);
    return found;
  }

  rowsBelow(root) {
    let deepest = 0;
    for (let node = root; node < this.end[root]; node++) deepest = Math.max(deepest, this.graph.depth[node]);
    return deepest + 1;
  }

  /** The outermost nodes of the marked functions, so that recursion counts once. */
  outermost(marked) {
    const found = [];
    for (let node = 1; node < this.count; ) {
      const hit = marked[this.graph.function[node]];
      if (hit) found.push(node);
      node = hit ? this.end[node] : node + 1;
    }
    return found;
  }
}
