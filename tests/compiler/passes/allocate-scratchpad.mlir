// RUN: npucc opt %s --pass allocate-scratchpad
npu.program version = 1, cores = 1 {
  npu.func @twice_negated(%from, %to) {
    // A slot is rounded up to 64 bytes, so this ring takes 2 × 128.
    // CHECK: %in = npu.alloc depth = 2, address = 0
    %in = npu.alloc depth = 2 : memref<20xf32>
    npu.load %in<f32>[1], %from<f32>[1], axes = [(20, limit = 20)]
    // CHECK: %out = npu.alloc address = 256
    %out = npu.alloc : memref<20xf32>

    // CHECK: %first = npu.alloc address = 384
    %first = npu.alloc : memref<20xf32>
    npu.vector extents = [20], outputs = [%first<f32>[1]] {
      %0 = npu.read %in<f32>[1] : f32
      %1 = npu.neg %0 : f32
      npu.yield %1
    }
    npu.vector extents = [20], outputs = [%out<f32>[1]] {
      %0 = npu.read %first<f32>[1] : f32
      npu.yield %0
    }

    // %first is dead, and only the vector queue used it, so its space is taken again.
    // CHECK: %second = npu.alloc address = 384
    %second = npu.alloc : memref<20xf32>
    npu.vector extents = [20], outputs = [%second<f32>[1]] {
      %0 = npu.read %out<f32>[1] : f32
      %1 = npu.neg %0 : f32
      npu.yield %1
    }
    npu.vector extents = [20], outputs = [%out<f32>[1]] {
      %0 = npu.read %second<f32>[1] : f32
      npu.yield %0
    }
    npu.store %to<f32>[1], %out<f32>[1], axes = [(20, limit = 20)]
  }
  %x = npu.buffer : memref<20xf32>
  %y = npu.buffer : memref<20xf32>
  npu.input "x", %x
  npu.launch @twice_negated, [%x, %y]
  npu.output "y", %y
}
