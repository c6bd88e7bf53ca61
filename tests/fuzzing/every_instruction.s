.version 2
; Uses every kind of instruction and memory. It has no hazard, but computes nothing of use.
.config edge, cores=2, scratchpad.size="4KiB", shared_memory.size="4KiB"
.layer first, affects_addresses=true
.layer second
.input ids, i32, [4]
.input table, f32, [8, 4]
.output sums, f32, [8, 4]
.output copy, f32, [4, 4]
.allocation near, size_bytes=256, space=shared
.allocation far, size_bytes=64, space=scratchpads, address=6144
.tile places, 16
.tile rows, 64
.tile product, 64

layer first
set r1, add, 1 - r0
loop r2, 0, r1
  call fetch
  wait store, load
  store axes=[(8), (4)], tensor=sums:f32[4, 1], tile=rows:f32[0, 1]
  store axes=[(4), (4)], tensor=sums:f32[0, 1], tile=rows:f32[4, 1],
        gather=(places:i32[1, 0], stride=4, limit=8), combiner=add
  store axes=[(16)], tensor=near:f32[1], tile=rows:f32[1], space=shared
  store axes=[(16)], tensor=far:f32[1], tile=rows:f32[1], space=scratchpads
end
collective all_reduce, tensors=[sums:f32[]], sizes=[32]
await
layer second
set r3, div, r0 + 1, 2
loop r2, 0, r3
  load axes=[(4, -1, limit=4), (4)], tensor=near:f32[4, 1], tile=rows:f32[4, 1], space=shared
  signal 5, load
  wait matrix, 5
  matmul extents=[4, 4, 4], roles=[m, n, k], result=product:f32[4, 1, 0],
         lhs=rows:f32[4, 0, 1], rhs=rows:f32[0, 1, 4]
  wait vector, matrix
  vector extents=[4, 4], outputs=[product:f32[4, 0]], combiners=[max],
         inputs=[rows:f32[4, 1]], ramps=[(r2, [1, 2])],
         body={add(input(0), cast(index(0)):f32)}
  wait store, vector
  store axes=[(4), (4)], tensor=copy:f32[1, 4], tile=product:f32[4, 1]
end
barrier
return

fetch:
load axes=[(4)], tensor=ids:i32[1], tile=places:i32[1]
load axes=[(4), (4)], tensor=table:f32[0, 1], tile=rows:f32[4, 1],
     gather=(places:i32[1, 0], stride=4, limit=8)
return
