.version 1
.config format_version=1, name=edge,
        description="A small edge NPU with one 32x32 array and four LPDDR5 channels", cores=1,
        clock="1GHz", launch_cycles=200, barrier_cycles=20, queue_depth=8,
        array={rows=32, cols=32, count=1, dataflow=ws, overlap_loads=true, rates={fp32=1.0, bf16=1.0, fp16=1.0, int8=1.0}, efficiency=1.0},
        vector={lanes=64, alus=1, latency_cycles=4, costs={simple=1.0, multiply=1.0, divide=4.0, transcendental=4.0, cross_lane=2.0, transpose=2.0}},
        scratchpad={size="2MiB", bytes_per_cycle=512}, shared_memory={size="0B"},
        dma={issue_cycles=8, in_flight="32KiB"},
        network={topology=crossbar, latency_cycles=4, link_bytes_per_cycle=256.0, chiplets=1},
        dram={model=banked, standard=lpddr5, channels=4, capacity="8GiB", controller_latency="50ns", address_map="channel-bank_group-column-bank-row", interleave="512B", hash_channels=true, hash_banks=true, queue_bursts=128, run_bursts=32, protect_row_hits=true, write_high=0.8, write_low=0.0, starvation_limit="500ns"},
        energy={mac={fp32="1.69pJ", bf16="0.59pJ", fp16="0.72pJ", int8="0.1pJ"}, vector_op="0.845pJ", scratchpad_byte="1.75pJ", shared_byte="1.75pJ", network_byte="2pJ", dram_activation="909pJ", dram_bit="5pJ", static_per_core="200mW"},
        area={pe_mm2=0.0006, alu_mm2=0.004, sram_mib_mm2=0.85, channel_mm2=1.5},
        xla={tensor_share=0.0, tile_size="1MiB", score_passes=4}
.manifest npucc_version="0.1.0",
          origin={model="net.py:build", options={batch=3, seq=none, dtype=none, phase=none, context=none, weight_dtype=none, weights=true, optimize=2, enable=[], disable=[], gather_scatter=[], autotune=false, mapping=none, mimic=none, chips=none, topology=none, algorithm=none, train=false, optimizer=none, lr=none, momentum=none, weight_decay=none, betas=none, eps=none, accumulate=none, loss_scale=none, bucket_size=none}, seed=0},
          input_nesting={tuple=[{tuple=[{tensor=0}]}, {dict=[]}]}, output_nesting={tensor=0},
          constant_bytes=528, dram_bytes=1284, scratchpad_bytes=832

.input ids, dtype=i64, shape=[3], strides=[1], address=768

.output output0, dtype=f32, shape=[], strides=[], address=1280

.allocation table.weight, address=0, size_bytes=120, first_layer=-1, last_layer=0
.allocation linear.weight, address=256, size_bytes=96, first_layer=-1, last_layer=0
.allocation linear.bias, address=512, size_bytes=16, first_layer=-1, last_layer=0
.allocation ids, address=768, size_bytes=24, first_layer=-1, last_layer=2
.allocation _softmax.4, address=1024, size_bytes=48, first_layer=0, last_layer=1
.allocation mean.1, address=1280, size_bytes=4, first_layer=1, last_layer=2

.layer linear, operators=[embedding, linear, softmax], source="net.py:11", schedule="one tile",
       array_steps={f32=32}, least_dram_bytes=208, steers_addresses=true,
       tensors={in0=table.weight, in1=ids, in2=linear.weight, in3=linear.bias, out0=_softmax.4}
.layer mean, operators=[mean], source="net.py:11", schedule="one tile", least_dram_bytes=4,
       tensors={in0=_softmax.4, out0=mean.1}

     0:  layer 0                          ; linear (embedding, linear, softmax)
     1:  set r1, add, 0                   ; in0 is table.weight
     2:  set r2, add, 768                 ; in1 is ids
     3:  set r3, add, 256                 ; in2 is linear.weight
     4:  set r4, add, 512                 ; in3 is linear.bias
     5:  set r5, add, 1024                ; out0 is _softmax.4
     6:  call embedding_0
     7:  barrier
     8:  layer 1                          ; mean (mean)
     9:  set r1, add, 1024                ; in0 is _softmax.4
    10:  set r2, add, 1280                ; out0 is mean.1
    11:  call mean_1
    12:  barrier
    13:  return

embedding_0:                              ; linear
    14:  load axes=[(3, 0, 1, 3)], tensor=in1:i64[1] @ r2, tile=in1_tile:i64[1] @ 0
    15:  load axes=[(3, 0, 1, 3), (6, 0, 1, 6)], tensor=in0:f32[0, 1] @ r1,
              tile=in0_tile:f32[6, 1] @ 64, gather=(in1_tile:i64[1, 0] @ 0, 6, 5)
    16:  wait vector, load
    17:  vector extents=[3, 6], outputs=[tmp0_tile:f32[6, 1] @ 192],
                inputs=[in0_tile:f32[6, 1] @ 64], body={input(0)}
    18:  load axes=[(4, 0, 1, 4), (6, 0, 1, 6)], tensor=in2:f32[6, 1] @ r3,
              tile=in2_tile:f32[6, 1] @ 320
    19:  wait matrix, load
    20:  wait matrix, vector
    21:  matmul extents=[3, 4, 6], roles=[m, n, k], result=tmp1_tile:f32[4, 1, 0] @ 448,
                lhs=tmp0_tile:f32[6, 0, 1] @ 192, rhs=in2_tile:f32[0, 6, 1] @ 320
    22:  load axes=[(4, 0, 1, 4)], tensor=in3:f32[1] @ r4, tile=in3_tile:f32[1] @ 512
    23:  wait vector, load
    24:  wait vector, matrix
    25:  vector extents=[3, 4], outputs=[tmp2_tile:f32[4, 1] @ 576],
                inputs=[tmp1_tile:f32[4, 1] @ 448, in3_tile:f32[0, 1] @ 512],
                body={add(input(0), input(1))}
    26:  vector extents=[3, 4], outputs=[tmp3_tile:f32[1, 0] @ 640], combiners=[max],
                inputs=[tmp2_tile:f32[4, 1] @ 576], body={input(0)}
    27:  vector extents=[3, 4], outputs=[tmp4_tile:f32[4, 1] @ 704],
                inputs=[tmp2_tile:f32[4, 1] @ 576, tmp3_tile:f32[1, 0] @ 640],
                body={exp(sub(input(0), input(1)))}
    28:  vector extents=[3, 4], outputs=[tmp5_tile:f32[1, 0] @ 576], combiners=[add],
                inputs=[tmp4_tile:f32[4, 1] @ 704], body={input(0)}
    29:  vector extents=[3], outputs=[tmp6_tile:f32[1] @ 640], inputs=[tmp5_tile:f32[1] @ 576],
                body={v0=input(0), v1=1.0, div(v1, v0)}
    30:  vector extents=[3, 4], outputs=[out0_tile:f32[4, 1] @ 768],
                inputs=[tmp4_tile:f32[4, 1] @ 704, tmp6_tile:f32[1, 0] @ 640],
                body={mul(input(0), input(1))}
    31:  wait store, vector
    32:  store axes=[(3, 0, 1, 3), (4, 0, 1, 4)], tensor=out0:f32[4, 1] @ r5,
               tile=out0_tile:f32[4, 1] @ 768
    33:  return

mean_1:                                   ; mean
    34:  load axes=[(9, 0, 1, 9)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
    35:  wait vector, load
    36:  vector extents=[3], outputs=[tmp0_tile:f32[0] @ 64], combiners=[add],
                inputs=[in0_tile:f32[4] @ 0], body={input(0)}
    37:  vector extents=[], outputs=[out0_tile:f32[] @ 128], inputs=[tmp0_tile:f32[] @ 64],
                body={div(input(0), 3.0)}
    38:  wait store, vector
    39:  store axes=[], tensor=out0:f32[] @ r2, tile=out0_tile:f32[] @ 128
    40:  return
