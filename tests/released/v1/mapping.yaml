format_version: 1
layers:
- name: linear
  loops: {i0: 3, i1: 6, n: 4}
  tiles: {}
  depth: 1
  engines: [array]
- name: mean
  loops: {i0: 3}
  tiles: {}
  depth: 1
