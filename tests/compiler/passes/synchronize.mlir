// RUN: npucc opt %s --pass synchronize
npu.program version = 1, cores = 1 {
  npu.func @copy(%from, %to) {
    npu.for %row = 0 to 8 {
      // A slot may be filled again once the store from three rounds ago is done.
      // CHECK: %tile = npu.alloc depth = 3
      // CHECK-NEXT: npu.wait load, counter = 4, lag = 2
      %tile = npu.alloc depth = 3 : memref<64xf32>
      // CHECK-NEXT: npu.load
      npu.load %tile<f32>[1], %from<f32, offset = 256 * %row>[1], axes = [(64, limit = 64)]
      // The store waits for the load, and then marks the slot as free.
      // CHECK-NEXT: npu.wait store, counter = load
      // CHECK-NEXT: npu.store
      // CHECK-NEXT: npu.signal store, counter = 4
      npu.store %to<f32, offset = 256 * %row>[1], %tile<f32>[1], axes = [(64, limit = 64)]
    }
  }
  %x = npu.buffer : memref<8x64xf32>
  %y = npu.buffer : memref<8x64xf32>
  npu.input "x", %x
  npu.launch @copy, [%x, %y]
  npu.output "y", %y
}
