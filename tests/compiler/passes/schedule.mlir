// RUN: npucc opt %s --pass schedule -c edge --set scratchpad.size=64KiB
npu.graph version = 1 {
  %a = npu.input "a" : tensor<128x128xf32>

  // A schedule that is written stays, however poor.
  // CHECK: %b = npu.kernel schedule = (tiles = (m = 3, n = 5), nests = [([n]), ([m])],
  %b = npu.kernel schedule = (tiles = (m = 3, n = 5), nests = [([n]), ([m])], engines = [array]) {
    %b = npu.contract (m = 128, n = 128, k = 128), out[m, n] += %a[m, k] * %a[n, k]
        : tensor<128x128xf32>
  }

  // These tensors do not fit in the scratchpad, so the search has to tile. The sizes are its own.
  // CHECK: %c = npu.kernel schedule = (tiles = (
  // CHECK: engines = [array
  %c = npu.contract (m = 128, n = 128, k = 128), out[m, n] += %a[m, k] * %b[k, n]
      : tensor<128x128xf32>
  npu.output "c", %c
}
