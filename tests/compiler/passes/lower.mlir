// RUN: npucc opt %s --pass lower -c edge --set cores=2
npu.graph version = 1 {
  %x = npu.input "x" : tensor<40x16xf32>
  %w = npu.input "w" : tensor<16x16xf32>

  // CHECK: npu.func @kernel_0(%in0, %in1, %out0)
  // Each core takes one part of the work.
  // CHECK: npu.for %part = %core to 2 step 2
  // No loop changes the tile of %w, so its load is hoisted out.
  // CHECK: npu.load %in1_tile
  // CHECK: npu.for %m = 2 * %part to 2 * %part + 2
  // Tiles of 12 rows leave 4 for the last.
  // CHECK-NEXT: %m_size = npu.min -12 * %m + 40, 12
  // CHECK-NEXT: %in0_tile = npu.alloc depth = 2 : memref<12x16xf32>
  // CHECK: (%m_size, start = 12 * %m, limit = 40)
  // CHECK: npu.matmul %out0_tile
  // CHECK: roles = [m, n, k]
  // CHECK: npu.store %out0
  %y = npu.kernel schedule = (tiles = (m = 12), nests = [([m], cores = 2)], engines = [array]) {
    %y = npu.contract (m = 40, n = 16, k = 16), out[m, n] += %x[m, k] * %w[k, n] : tensor<40x16xf32>
  }

  // An equal kernel shares the function.
  // CHECK-NOT: npu.func
  // CHECK: npu.launch @kernel_0, [%x, %w, %y]
  // CHECK: npu.launch @kernel_0, [%y, %w, %z]
  %z = npu.kernel schedule = (tiles = (m = 12), nests = [([m], cores = 2)], engines = [array]) {
    %z = npu.contract (m = 40, n = 16, k = 16), out[m, n] += %y[m, k] * %w[k, n] : tensor<40x16xf32>
  }
  npu.output "z", %z
}
