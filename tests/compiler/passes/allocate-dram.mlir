// RUN: npucc opt %s --pass allocate-dram
npu.program version = 1, cores = 1 {
  npu.func @copy(%from, %to) {
    %tile = npu.alloc : memref<256xf32>
    npu.load %tile<f32>[1], %from<f32>[1], axes = [(256, limit = 256)]
    npu.store %to<f32>[1], %tile<f32>[1], axes = [(256, limit = 256)]
  }
  // Constants come first. %a and %b are live together, but %c is written after %a's last use.
  // CHECK: %w = npu.constant 1.0, address = 0
  // CHECK-NEXT: %a = npu.buffer address = 1024
  // CHECK-NEXT: %b = npu.buffer address = 2048
  // CHECK-NEXT: %c = npu.buffer address = 1024
  %w = npu.constant 1.0 : memref<256xf32>
  %a = npu.buffer : memref<256xf32>
  %b = npu.buffer : memref<256xf32>
  %c = npu.buffer : memref<256xf32>
  npu.launch @copy, [%w, %a]
  npu.launch @copy, [%a, %b]
  npu.launch @copy, [%b, %c]
  npu.output "c", %c
}
