; y = relu(x @ w + bias), sixteen rows at a time, double buffered, on two cores.
;
;   npucc as examples/linear_relu.s -o linear_relu.npu
;   npucc sim linear_relu.npu --check-hazards --inputs in.npz --outputs out.npz

.version 1
.config edge, cores=2

.define M, 256
.define K, 48
.define N, 8
.define ROWS, 16

.input x, f32, [M, K]
.input w, f32, [K, N]
.constant bias, f32, [-4, -3, -2, -1, 0, 1, 2, 3]
.output y, f32, [M, N]

.tile weights, K * N * 4
.tile offsets, N * 4
.tile rows, 2 * ROWS * K * 4            ; two slots
.tile sums, 2 * ROWS * N * 4

.define first, r1
.define row, r2
.define slot, r3

load axes=[(K), (N)], tensor=w:f32[N, 1], tile=weights:f32[N, 1]
load axes=[(N)], tensor=bias:f32[1], tile=offsets:f32[1]

set first, add, r0 * ROWS               ; r0 is the core's number
loop row, first, M, step=2 * ROWS       ; the two cores take turns
  set slot, mod, slot + 1, 2

  wait load, matrix, lag=1              ; the product before last has read this slot
  load axes=[(ROWS, row, limit=M), (K)],
       tensor=x:f32[K, 1],
       tile=rows:f32[K, 1] @ rows + slot * ROWS * K * 4

  wait matrix, load
  wait matrix, store, lag=1             ; the store before last has emptied this slot
  matmul extents=[ROWS, N, K], roles=[m, n, k],
         result=sums:f32[N, 1, 0] @ sums + slot * ROWS * N * 4,
         lhs=rows:f32[K, 0, 1] @ rows + slot * ROWS * K * 4,
         rhs=weights:f32[0, 1, N]

  wait vector, matrix
  vector extents=[ROWS, N],
         outputs=[sums:f32[N, 1] @ sums + slot * ROWS * N * 4],
         inputs=[sums:f32[N, 1] @ sums + slot * ROWS * N * 4, offsets:f32[0, 1]],
         body={max(add(input(0), input(1)), 0.0)}

  wait store, vector
  store axes=[(ROWS, row, limit=M), (N)],
        tensor=y:f32[N, 1],
        tile=sums:f32[N, 1] @ sums + slot * ROWS * N * 4
end
return
