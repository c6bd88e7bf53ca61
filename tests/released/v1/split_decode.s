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
          origin={model="hf:llama", options={batch=1, seq=4, dtype=none, phase=decode, context=8, weight_dtype=none, weights=true, optimize=2, enable=[], disable=[], gather_scatter=[], autotune=false, mapping=none, mimic=none, chips=2, topology={format_version=1, name="ring-2", description="A two-way ring", kind=ring, chips=2, one_way=false, link={bandwidth="50GB/s", latency="1us"}, exceptions=[], machines=1, nics={bandwidth="12.5GB/s", latency="5us"}, issue_time="0s", bit_energy="10pJ"}, algorithm=ring, train=false, optimizer=none, lr=none, momentum=none, weight_decay=none, betas=none, eps=none, accumulate=none, loss_scale=none, bucket_size=none}, seed=0},
          state_parts=1, input_nesting={tuple=[{tuple=[{tensor=0}, {tensor=1}]}, {dict=[]}]},
          output_nesting={tensor=0}, constant_bytes=3232, dram_bytes=6416, scratchpad_bytes=768

.input tokens, dtype=i64, shape=[1, 1], strides=[1, 1], address=3328
.input position, dtype=i64, shape=[], strides=[], address=3584, argument=3

.output output0, dtype=f32, shape=[1, 10], strides=[0, 1], address=4608
.output cache.0.keys.new, dtype=f32, shape=[1, 1, 8, 4], strides=[32, 32, 4, 1], address=3840,
        updates=cache.0.keys
.output cache.0.values.new, dtype=f32, shape=[1, 1, 8, 4], strides=[32, 32, 4, 1], address=4096,
        updates=cache.0.values

.state cache.0.keys, dtype=f32, shape=[1, 1, 8, 4], strides=[32, 32, 4, 1], address=3840
.state cache.0.values, dtype=f32, shape=[1, 1, 8, 4], strides=[32, 32, 4, 1], address=4096

.allocation model.model.embed_tokens.weight, address=0, size_bytes=160, first_layer=-1,
            last_layer=1
.allocation model.model.layers.0.self_attn.q_proj.weight, address=512, size_bytes=128,
            first_layer=-1, last_layer=4
.allocation model.model.layers.0.self_attn.k_proj.weight, address=1024, size_bytes=128,
            first_layer=-1, last_layer=5
.allocation model.model.layers.0.self_attn.v_proj.weight, address=1280, size_bytes=128,
            first_layer=-1, last_layer=6
.allocation model.model.layers.0.self_attn.o_proj.weight, address=1536, size_bytes=128,
            first_layer=-1, last_layer=13
.allocation model.model.layers.0.mlp.gate_proj.weight, address=1792, size_bytes=128, first_layer=-1,
            last_layer=14
.allocation model.model.layers.0.mlp.up_proj.weight, address=2304, size_bytes=128, first_layer=-1,
            last_layer=15
.allocation model.model.layers.0.mlp.down_proj.weight, address=2560, size_bytes=128, first_layer=-1,
            last_layer=16
.allocation model.model.layers.0.input_layernorm.weight, address=768, size_bytes=32, first_layer=-1,
            last_layer=4
.allocation model.model.layers.0.post_attention_layernorm.weight, address=2048, size_bytes=32,
            first_layer=-1, last_layer=14
.allocation model.model.norm.weight, address=2816, size_bytes=32, first_layer=-1, last_layer=17
.allocation model.lm_head.weight, address=3072, size_bytes=160, first_layer=-1, last_layer=17
.allocation model.model.rotary_emb.inv_freq, address=256, size_bytes=8, first_layer=-1,
            last_layer=2
.allocation tokens, address=3328, size_bytes=8, first_layer=-1, last_layer=18
.allocation position, address=3584, size_bytes=8, first_layer=-1, last_layer=18
.allocation cache.0.keys, address=3840, size_bytes=128, first_layer=-1, last_layer=18
.allocation cache.0.values, address=4096, size_bytes=128, first_layer=-1, last_layer=18
.allocation position.1, address=4352, size_bytes=8, first_layer=0, last_layer=11
.allocation all_gather, address=4608, size_bytes=32, first_layer=1, last_layer=14
.allocation mul, address=4864, size_bytes=8, first_layer=2, last_layer=3
.allocation cat.1, address=5120, size_bytes=16, first_layer=2, last_layer=11
.allocation mul_1, address=4864, size_bytes=16, first_layer=4, last_layer=5
.allocation mul_4, address=5376, size_bytes=32, first_layer=4, last_layer=6
.allocation linear, address=5632, size_bytes=16, first_layer=4, last_layer=8
.allocation mul_5, address=5888, size_bytes=16, first_layer=4, last_layer=11
.allocation linear_1, address=6144, size_bytes=16, first_layer=5, last_layer=10
.allocation mul_7, address=6400, size_bytes=16, first_layer=5, last_layer=11
.allocation cat_1.1, address=4864, size_bytes=16, first_layer=7, last_layer=11
.allocation cat_2.1, address=5376, size_bytes=16, first_layer=9, last_layer=11
.allocation add_4, address=5632, size_bytes=16, first_layer=11, last_layer=12
.allocation scaled_dot_product_attention.7, address=4352, size_bytes=16, first_layer=12,
            last_layer=13
.allocation all_reduce, address=4864, size_bytes=32, first_layer=13, last_layer=14
.allocation add_6, address=4352, size_bytes=32, first_layer=14, last_layer=17
.allocation mul_10, address=5120, size_bytes=32, first_layer=14, last_layer=15
.allocation silu, address=5376, size_bytes=16, first_layer=14, last_layer=15
.allocation mul_11, address=4608, size_bytes=16, first_layer=15, last_layer=16
.allocation all_reduce_1, address=4864, size_bytes=32, first_layer=16, last_layer=17
.allocation all_gather_1, address=4608, size_bytes=40, first_layer=17, last_layer=18

.layer position, operators=[position], schedule="one tile", steers_addresses=true,
       tensors={out0=position.1}
.layer model.model.embed_tokens, operators=[embedding, all_gather], source="modeling_llama.py:372",
       schedule="one tile", least_dram_bytes=56, steers_addresses=true,
       tensors={in0=model.model.embed_tokens.weight, in1=tokens, out0=all_gather}
.layer model.model.rotary_emb, operators=[mul, cat], source="modeling_llama.py:111",
       schedule="one tile", least_dram_bytes=8,
       tensors={in0=model.model.rotary_emb.inv_freq, out0=mul, out1=cat.1}
.layer "model.model.rotary_emb#2", operators=[cat], source="modeling_llama.py:112",
       schedule="one tile", tensors={in0=mul, in1=cat.1, out0=cat.1}
.layer model.model.layers.0.self_attn.q_proj, operators=[cos, mul, pow, mean, add, rsqrt, linear],
       source="modeling_llama.py:244", schedule="one tile", array_steps={f32=32},
       least_dram_bytes=192,
       tensors={in0=cat.1, in1=all_gather, in2=model.model.layers.0.input_layernorm.weight, in3=model.model.layers.0.self_attn.q_proj.weight, out0=mul_1, out1=mul_4, out2=linear, out3=mul_5}
.layer model.model.layers.0.self_attn.k_proj, operators=[linear, mul],
       source="modeling_llama.py:245", schedule="one tile", array_steps={f32=32},
       least_dram_bytes=128,
       tensors={in0=mul_4, in1=model.model.layers.0.self_attn.k_proj.weight, in2=mul_1, out0=linear_1, out1=mul_7}
.layer model.model.layers.0.self_attn.v_proj, operators=[linear, index_copy],
       source="modeling_llama.py:246", schedule="one tile", array_steps={f32=32},
       least_dram_bytes=144, steers_addresses=true,
       tensors={in0=mul_4, in1=model.model.layers.0.self_attn.v_proj.weight, in2=position.1, in3=cache.0.values, out0=cache.0.values}
.layer model.model.layers.0.self_attn, operators=[neg, cat], source="layer.py:856",
       schedule="one tile", tensors={in0=linear, out0=cat_1.1}
.layer "model.model.layers.0.self_attn#2", operators=[cat], source="layer.py:856",
       schedule="one tile", tensors={in0=linear, in1=cat_1.1, out0=cat_1.1}
.layer "model.model.layers.0.self_attn#3", operators=[neg, cat], source="layer.py:856",
       schedule="one tile", tensors={in0=linear_1, out0=cat_2.1}
.layer "model.model.layers.0.self_attn#4", operators=[cat], source="layer.py:856",
       schedule="one tile", tensors={in0=linear_1, in1=cat_2.1, out0=cat_2.1}
.layer "model.model.rotary_emb#3", operators=[sin, mul, add, index_copy],
       source="modeling_llama.py:114", schedule="one tile", least_dram_bytes=16,
       steers_addresses=true,
       tensors={in0=cat.1, in1=cat_1.1, in2=mul_5, in3=cat_2.1, in4=mul_7, in5=position.1, in6=cache.0.keys, out0=add_4, out1=cache.0.keys}
.layer "model.model.layers.0.self_attn#5", operators=[scaled_dot_product_attention],
       source="modeling_llama.py:258", schedule="one tile",
       tensors={in0=add_4, in1=cache.0.keys, in2=cache.0.values, out0=scaled_dot_product_attention.7}
.layer model.model.layers.0.self_attn.o_proj, operators=[linear], source="modeling_llama.py:270",
       schedule="one tile", array_steps={f32=32}, least_dram_bytes=160,
       tensors={in0=scaled_dot_product_attention.7, in1=model.model.layers.0.self_attn.o_proj.weight, out0=all_reduce}
.layer model.model.layers.0.mlp.gate_proj, operators=[add, pow, mean, rsqrt, mul, linear, silu],
       source="modeling_llama.py:164", schedule="one tile", array_steps={f32=32},
       least_dram_bytes=224,
       tensors={in0=all_gather, in1=all_reduce, in2=model.model.layers.0.post_attention_layernorm.weight, in3=model.model.layers.0.mlp.gate_proj.weight, out0=add_6, out1=mul_10, out2=silu}
.layer model.model.layers.0.mlp.up_proj, operators=[linear, mul], source="modeling_llama.py:164",
       schedule="one tile", array_steps={f32=32}, least_dram_bytes=128,
       tensors={in0=mul_10, in1=model.model.layers.0.mlp.up_proj.weight, in2=silu, out0=mul_11}
.layer model.model.layers.0.mlp.down_proj, operators=[linear], source="modeling_llama.py:164",
       schedule="one tile", array_steps={f32=32}, least_dram_bytes=160,
       tensors={in0=mul_11, in1=model.model.layers.0.mlp.down_proj.weight, out0=all_reduce_1}
.layer model.lm_head, operators=[add, pow, mean, rsqrt, mul, linear, all_gather],
       source="modeling_llama.py:471", schedule="one tile", array_steps={f32=32},
       least_dram_bytes=264,
       tensors={in0=add_6, in1=all_reduce_1, in2=model.model.norm.weight, in3=model.lm_head.weight, out0=all_gather_1}

     0:  layer 0                          ; position (position)
     1:  set r1, add, 4352                ; out0 is position.1
     2:  call position_0
     3:  barrier
     4:  layer 1                          ; model.model.embed_tokens (embedding, all_gather)
     5:  set r1, add, 0                   ; in0 is model.model.embed_tokens.weight
     6:  set r2, add, 3328                ; in1 is tokens
     7:  set r3, add, 4608                ; out0 is all_gather
     8:  call embedding_1
     9:  collective all_gather, [all_gather:f32[] @ 4608], [8]
    10:  layer 2                          ; model.model.rotary_emb (mul, cat)
    11:  set r1, add, 256                 ; in0 is model.model.rotary_emb.inv_freq
    12:  set r2, add, 4864                ; out0 is mul
    13:  set r3, add, 5120                ; out1 is cat.1
    14:  call mul_2
    15:  barrier
    16:  layer 3                          ; model.model.rotary_emb#2 (cat)
    17:  set r1, add, 4864                ; in0 is mul
    18:  set r2, add, 5120                ; in1 is cat.1, out0 is cat.1
    19:  set r3, add, 5120                ; in1 is cat.1, out0 is cat.1
    20:  call cat_3
    21:  await
    22:  layer 4                          ; model.model.layers.0.self_attn.q_proj (cos, mul, pow, mean, add, rsqrt, linear)
    23:  set r1, add, 5120                ; in0 is cat.1
    24:  set r2, add, 4608                ; in1 is all_gather
    25:  set r3, add, 768                 ; in2 is model.model.layers.0.input_layernorm.weight
    26:  set r4, add, 512                 ; in3 is model.model.layers.0.self_attn.q_proj.weight
    27:  set r5, add, 4864                ; out0 is mul_1
    28:  set r6, add, 5376                ; out1 is mul_4
    29:  set r7, add, 5632                ; out2 is linear
    30:  set r8, add, 5888                ; out3 is mul_5
    31:  call cos_4
    32:  barrier
    33:  layer 5                          ; model.model.layers.0.self_attn.k_proj (linear, mul)
    34:  set r1, add, 5376                ; in0 is mul_4
    35:  set r2, add, 1024                ; in1 is model.model.layers.0.self_attn.k_proj.weight
    36:  set r3, add, 4864                ; in2 is mul_1
    37:  set r4, add, 6144                ; out0 is linear_1
    38:  set r5, add, 6400                ; out1 is mul_7
    39:  call linear_5
    40:  barrier
    41:  layer 6                          ; model.model.layers.0.self_attn.v_proj (linear, index_copy)
    42:  set r1, add, 5376                ; in0 is mul_4
    43:  set r2, add, 1280                ; in1 is model.model.layers.0.self_attn.v_proj.weight
    44:  set r3, add, 4352                ; in2 is position.1
    45:  set r4, add, 4096                ; in3 is cache.0.values, out0 is cache.0.values
    46:  set r5, add, 4096                ; in3 is cache.0.values, out0 is cache.0.values
    47:  call linear_6
    48:  barrier
    49:  layer 7                          ; model.model.layers.0.self_attn (neg, cat)
    50:  set r1, add, 5632                ; in0 is linear
    51:  set r2, add, 4864                ; out0 is cat_1.1
    52:  call neg_7
    53:  barrier
    54:  layer 8                          ; model.model.layers.0.self_attn#2 (cat)
    55:  set r1, add, 5632                ; in0 is linear
    56:  set r2, add, 4864                ; in1 is cat_1.1, out0 is cat_1.1
    57:  set r3, add, 4864                ; in1 is cat_1.1, out0 is cat_1.1
    58:  call cat_8
    59:  barrier
    60:  layer 9                          ; model.model.layers.0.self_attn#3 (neg, cat)
    61:  set r1, add, 6144                ; in0 is linear_1
    62:  set r2, add, 5376                ; out0 is cat_2.1
    63:  call neg_7
    64:  barrier
    65:  layer 10                         ; model.model.layers.0.self_attn#4 (cat)
    66:  set r1, add, 6144                ; in0 is linear_1
    67:  set r2, add, 5376                ; in1 is cat_2.1, out0 is cat_2.1
    68:  set r3, add, 5376                ; in1 is cat_2.1, out0 is cat_2.1
    69:  call cat_8
    70:  barrier
    71:  layer 11                         ; model.model.rotary_emb#3 (sin, mul, add, index_copy)
    72:  set r1, add, 5120                ; in0 is cat.1
    73:  set r2, add, 4864                ; in1 is cat_1.1
    74:  set r3, add, 5888                ; in2 is mul_5
    75:  set r4, add, 5376                ; in3 is cat_2.1
    76:  set r5, add, 6400                ; in4 is mul_7
    77:  set r6, add, 4352                ; in5 is position.1
    78:  set r7, add, 3840                ; in6 is cache.0.keys, out1 is cache.0.keys
    79:  set r8, add, 5632                ; out0 is add_4
    80:  set r9, add, 3840                ; in6 is cache.0.keys, out1 is cache.0.keys
    81:  call sin_9
    82:  barrier
    83:  layer 12                         ; model.model.layers.0.self_attn#5 (scaled_dot_product_attention)
    84:  set r1, add, 5632                ; in0 is add_4
    85:  set r2, add, 3840                ; in1 is cache.0.keys
    86:  set r3, add, 4096                ; in2 is cache.0.values
    87:  set r4, add, 4352                ; out0 is scaled_dot_product_attention.7
    88:  call scaled_dot_product_attention_10
    89:  barrier
    90:  layer 13                         ; model.model.layers.0.self_attn.o_proj (linear)
    91:  set r1, add, 4352                ; in0 is scaled_dot_product_attention.7
    92:  set r2, add, 1536                ; in1 is model.model.layers.0.self_attn.o_proj.weight
    93:  set r3, add, 4864                ; out0 is all_reduce
    94:  call linear_11
    95:  collective all_reduce, [all_reduce:f32[] @ 4864], [8]
    96:  await
    97:  layer 14                         ; model.model.layers.0.mlp.gate_proj (add, pow, mean, rsqrt, mul, linear, silu)
    98:  set r1, add, 4608                ; in0 is all_gather
    99:  set r2, add, 4864                ; in1 is all_reduce
   100:  set r3, add, 2048                ; in2 is model.model.layers.0.post_attention_layernorm.weight
   101:  set r4, add, 1792                ; in3 is model.model.layers.0.mlp.gate_proj.weight
   102:  set r5, add, 4352                ; out0 is add_6
   103:  set r6, add, 5120                ; out1 is mul_10
   104:  set r7, add, 5376                ; out2 is silu
   105:  call add_12
   106:  barrier
   107:  layer 15                         ; model.model.layers.0.mlp.up_proj (linear, mul)
   108:  set r1, add, 5120                ; in0 is mul_10
   109:  set r2, add, 2304                ; in1 is model.model.layers.0.mlp.up_proj.weight
   110:  set r3, add, 5376                ; in2 is silu
   111:  set r4, add, 4608                ; out0 is mul_11
   112:  call linear_13
   113:  barrier
   114:  layer 16                         ; model.model.layers.0.mlp.down_proj (linear)
   115:  set r1, add, 4608                ; in0 is mul_11
   116:  set r2, add, 2560                ; in1 is model.model.layers.0.mlp.down_proj.weight
   117:  set r3, add, 4864                ; out0 is all_reduce_1
   118:  call linear_14
   119:  collective all_reduce, [all_reduce_1:f32[] @ 4864], [8]
   120:  await
   121:  layer 17                         ; model.lm_head (add, pow, mean, rsqrt, mul, linear, all_gather)
   122:  set r1, add, 4352                ; in0 is add_6
   123:  set r2, add, 4864                ; in1 is all_reduce_1
   124:  set r3, add, 2816                ; in2 is model.model.norm.weight
   125:  set r4, add, 3072                ; in3 is model.lm_head.weight
   126:  set r5, add, 4608                ; out0 is all_gather_1
   127:  call add_15
   128:  collective all_gather, [all_gather_1:f32[] @ 4608], [10]
   129:  await
   130:  return

position_0:                               ; position
   131:  vector extents=[], outputs=[out0_tile:i64[] @ 0], ramps=[(r255, [])], body={index(0)}
   132:  wait store, vector
   133:  store axes=[], tensor=out0:i64[] @ r1, tile=out0_tile:i64[] @ 0
   134:  return

embedding_1:                              ; model.model.embed_tokens
   135:  load axes=[], tensor=in1:i64[] @ r2, tile=in1_tile:i64[] @ 0
   136:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 64,
              gather=(in1_tile:i64[0] @ 0, 4, 10)
   137:  wait vector, load
   138:  vector extents=[4], outputs=[tmp0_tile:f32[1] @ 128], inputs=[in0_tile:f32[1] @ 64],
                body={input(0)}
   139:  vector extents=[2, 4], outputs=[out0_tile:f32[4, 1] @ 192],
                inputs=[tmp0_tile:f32[0, 1] @ 128], body={input(0)}
   140:  wait store, vector
   141:  store axes=[(2, 0, 1, 2), (4, 0, 1, 4)], tensor=out0:f32[4, 1] @ r3,
               tile=out0_tile:f32[4, 1] @ 192
   142:  return

mul_2:                                    ; model.model.rotary_emb
   143:  load axes=[(2, 0, 1, 2)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   144:  wait vector, load
   145:  vector extents=[2], outputs=[out0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                ramps=[(r255, [0]), (0, [0])],
                body={v0=index(0), v1=index(1), mul(cast(add(v1, v0)):f32, input(0))}
   146:  wait store, vector
   147:  store axes=[(2, 0, 1, 2)], tensor=out0:f32[1] @ r2, tile=out0_tile:f32[1] @ 64
   148:  vector extents=[2], outputs=[out1_tile:f32[1] @ 128], inputs=[out0_tile:f32[1] @ 64],
                body={input(0)}
   149:  wait store, vector
   150:  store axes=[(2, 0, 1, 2)], tensor=out1:f32[1] @ r3, tile=out1_tile:f32[1] @ 128
   151:  return

cat_3:                                    ; model.model.rotary_emb#2
   152:  load axes=[(2, 0, 1, 2)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   153:  wait vector, load
   154:  vector extents=[2], outputs=[out0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                body={input(0)}
   155:  wait store, vector
   156:  store axes=[(2, 0, 1, 2)], tensor=out0:f32[1] @ r3 + 8, tile=out0_tile:f32[1] @ 64
   157:  return

cos_4:                                    ; model.model.layers.0.self_attn.q_proj
   158:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   159:  wait vector, load
   160:  vector extents=[4], outputs=[out0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                body={mul(cos(input(0)), 1.0)}
   161:  wait store, vector
   162:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r5, tile=out0_tile:f32[1] @ 64
   163:  load axes=[(8, 0, 1, 8)], tensor=in1:f32[1] @ r2, tile=in1_tile:f32[1] @ 128
   164:  wait vector, load
   165:  vector extents=[8], outputs=[tmp1_tile:f32[0] @ 192], combiners=[add],
                inputs=[in1_tile:f32[1] @ 128], body={v0=input(0), mul(v0, v0)}
   166:  vector extents=[], outputs=[tmp2_tile:f32[] @ 256], inputs=[tmp1_tile:f32[] @ 192],
                body={rsqrt(add(div(input(0), 8.0), 1e-06))}
   167:  load axes=[(8, 0, 1, 8)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 320
   168:  wait vector, load
   169:  vector extents=[8], outputs=[out1_tile:f32[1] @ 384],
                inputs=[in1_tile:f32[1] @ 128, tmp2_tile:f32[0] @ 256, in2_tile:f32[1] @ 320],
                body={v2=mul(input(0), input(1)), v3=input(2), mul(v3, v2)}
   170:  wait store, vector
   171:  store axes=[(8, 0, 1, 8)], tensor=out1:f32[1] @ r6, tile=out1_tile:f32[1] @ 384
   172:  load axes=[(4, 0, 1, 4), (8, 0, 1, 8)], tensor=in3:f32[8, 1] @ r4,
              tile=in3_tile:f32[8, 1] @ 448
   173:  wait matrix, load
   174:  wait matrix, vector
   175:  matmul extents=[4, 8], roles=[n, k], result=out2_tile:f32[1, 0] @ 576,
                lhs=out1_tile:f32[0, 1] @ 384, rhs=in3_tile:f32[8, 1] @ 448
   176:  wait store, matrix
   177:  store axes=[(4, 0, 1, 4)], tensor=out2:f32[1] @ r7, tile=out2_tile:f32[1] @ 576
   178:  wait vector, matrix
   179:  vector extents=[4], outputs=[out3_tile:f32[1] @ 640],
                inputs=[out2_tile:f32[1] @ 576, out0_tile:f32[1] @ 64],
                body={mul(input(0), input(1))}
   180:  wait store, vector
   181:  store axes=[(4, 0, 1, 4)], tensor=out3:f32[1] @ r8, tile=out3_tile:f32[1] @ 640
   182:  return

linear_5:                                 ; model.model.layers.0.self_attn.k_proj
   183:  load axes=[(8, 0, 1, 8)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   184:  load axes=[(4, 0, 1, 4), (8, 0, 1, 8)], tensor=in1:f32[8, 1] @ r2,
              tile=in1_tile:f32[8, 1] @ 64
   185:  wait matrix, load
   186:  matmul extents=[4, 8], roles=[n, k], result=out0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[8, 1] @ 64
   187:  wait store, matrix
   188:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r4, tile=out0_tile:f32[1] @ 192
   189:  load axes=[(4, 0, 1, 4)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 256
   190:  wait vector, load
   191:  wait vector, matrix
   192:  vector extents=[4], outputs=[out1_tile:f32[1] @ 320],
                inputs=[out0_tile:f32[1] @ 192, in2_tile:f32[1] @ 256],
                body={mul(input(0), input(1))}
   193:  wait store, vector
   194:  store axes=[(4, 0, 1, 4)], tensor=out1:f32[1] @ r5, tile=out1_tile:f32[1] @ 320
   195:  return

linear_6:                                 ; model.model.layers.0.self_attn.v_proj
   196:  load axes=[(8, 0, 1, 8)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   197:  load axes=[(4, 0, 1, 4), (8, 0, 1, 8)], tensor=in1:f32[8, 1] @ r2,
              tile=in1_tile:f32[8, 1] @ 64
   198:  wait matrix, load
   199:  matmul extents=[4, 8], roles=[n, k], result=tmp0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[8, 1] @ 64
   200:  load axes=[], tensor=in2:i64[] @ r3, tile=in2_tile:i64[] @ 256
   201:  wait vector, matrix
   202:  vector extents=[4], outputs=[out0_tile:f32[1] @ 320], inputs=[tmp0_tile:f32[1] @ 192],
                body={input(0)}
   203:  wait store, load
   204:  wait store, vector
   205:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r5, tile=out0_tile:f32[1] @ 320,
               gather=(in2_tile:i64[0] @ 256, 4, 8)
   206:  return

neg_7:                                    ; model.model.layers.0.self_attn, model.model.layers.0.self_attn#3
   207:  load axes=[(2, 0, 1, 2)], tensor=in0:f32[1] @ r1 + 8, tile=in0_tile:f32[1] @ 0
   208:  wait vector, load
   209:  vector extents=[2], outputs=[out0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                body={neg(input(0))}
   210:  wait store, vector
   211:  store axes=[(2, 0, 1, 2)], tensor=out0:f32[1] @ r2, tile=out0_tile:f32[1] @ 64
   212:  return

cat_8:                                    ; model.model.layers.0.self_attn#2, model.model.layers.0.self_attn#4
   213:  load axes=[(2, 0, 1, 2)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   214:  wait vector, load
   215:  vector extents=[2], outputs=[out0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                body={input(0)}
   216:  wait store, vector
   217:  store axes=[(2, 0, 1, 2)], tensor=out0:f32[1] @ r3 + 8, tile=out0_tile:f32[1] @ 64
   218:  return

sin_9:                                    ; model.model.rotary_emb#3
   219:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   220:  wait vector, load
   221:  vector extents=[4], outputs=[tmp0_tile:f32[1] @ 64], inputs=[in0_tile:f32[1] @ 0],
                body={mul(sin(input(0)), 1.0)}
   222:  load axes=[(4, 0, 1, 4)], tensor=in1:f32[1] @ r2, tile=in1_tile:f32[1] @ 128
   223:  load axes=[(4, 0, 1, 4)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 192
   224:  wait vector, load
   225:  vector extents=[4], outputs=[out0_tile:f32[1] @ 256],
                inputs=[in1_tile:f32[1] @ 128, tmp0_tile:f32[1] @ 64, in2_tile:f32[1] @ 192],
                body={v2=mul(input(0), input(1)), v3=input(2), add(v3, v2)}
   226:  wait store, vector
   227:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r8, tile=out0_tile:f32[1] @ 256
   228:  load axes=[], tensor=in5:i64[] @ r6, tile=in5_tile:i64[] @ 320
   229:  load axes=[(4, 0, 1, 4)], tensor=in3:f32[1] @ r4, tile=in3_tile:f32[1] @ 384
   230:  load axes=[(4, 0, 1, 4)], tensor=in4:f32[1] @ r5, tile=in4_tile:f32[1] @ 448
   231:  wait vector, load
   232:  vector extents=[4], outputs=[out1_tile:f32[1] @ 512],
                inputs=[in3_tile:f32[1] @ 384, tmp0_tile:f32[1] @ 64, in4_tile:f32[1] @ 448],
                body={v2=mul(input(0), input(1)), v3=input(2), add(v3, v2)}
   233:  wait store, load
   234:  wait store, vector
   235:  store axes=[(4, 0, 1, 4)], tensor=out1:f32[1] @ r9, tile=out1_tile:f32[1] @ 512,
               gather=(in5_tile:i64[0] @ 320, 4, 8)
   236:  return

scaled_dot_product_attention_10:          ; model.model.layers.0.self_attn#5
   237:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   238:  load axes=[(8, 0, 1, 8), (4, 0, 1, 4)], tensor=in1:f32[4, 1] @ r2,
              tile=in1_tile:f32[4, 1] @ 64
   239:  wait matrix, load
   240:  matmul extents=[8, 4], roles=[n, k], result=tmp0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[4, 1] @ 64
   241:  wait vector, matrix
   242:  vector extents=[8], outputs=[tmp1_tile:f32[1] @ 256], inputs=[tmp0_tile:f32[1] @ 192],
                ramps=[(r255, [0]), (0, [0]), (0, [1])],
                body={v0=index(0), v1=index(1), v2=add(v1, v0), v5=add(index(2), 0), select(le(v5, v2), mul(input(0), 0.5), -inf)}
   243:  vector extents=[8], outputs=[tmp2_tile:f32[0] @ 320], combiners=[max],
                inputs=[tmp1_tile:f32[1] @ 256], body={max(input(0), -3.4028234663852886e+38)}
   244:  vector extents=[8], outputs=[tmp3_tile:f32[1] @ 384],
                inputs=[tmp1_tile:f32[1] @ 256, tmp2_tile:f32[0] @ 320],
                body={exp(sub(input(0), input(1)))}
   245:  vector extents=[8], outputs=[tmp4_tile:f32[0] @ 256], combiners=[add],
                inputs=[tmp3_tile:f32[1] @ 384], body={input(0)}
   246:  load axes=[(8, 0, 1, 8), (4, 0, 1, 4)], tensor=in2:f32[4, 1] @ r3,
              tile=in2_tile:f32[4, 1] @ 448
   247:  wait matrix, load
   248:  wait matrix, vector
   249:  matmul extents=[4, 8], roles=[n, k], result=tmp5_tile:f32[1, 0] @ 576,
                lhs=tmp3_tile:f32[0, 1] @ 384, rhs=in2_tile:f32[1, 4] @ 448
   250:  vector extents=[], outputs=[tmp6_tile:f32[] @ 320], inputs=[tmp4_tile:f32[] @ 256],
                body={v0=input(0), v1=0.0, select(eq(v0, v1), v1, div(1.0, v0))}
   251:  wait vector, matrix
   252:  vector extents=[4], outputs=[out0_tile:f32[1] @ 640],
                inputs=[tmp5_tile:f32[1] @ 576, tmp6_tile:f32[0] @ 320],
                body={mul(input(0), input(1))}
   253:  wait store, vector
   254:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r4, tile=out0_tile:f32[1] @ 640
   255:  return

linear_11:                                ; model.model.layers.0.self_attn.o_proj
   256:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   257:  load axes=[(8, 0, 1, 8), (4, 0, 1, 4)], tensor=in1:f32[4, 1] @ r2,
              tile=in1_tile:f32[4, 1] @ 64
   258:  wait matrix, load
   259:  matmul extents=[8, 4], roles=[n, k], result=out0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[4, 1] @ 64
   260:  wait store, matrix
   261:  store axes=[(8, 0, 1, 8)], tensor=out0:f32[1] @ r3, tile=out0_tile:f32[1] @ 192
   262:  return

add_12:                                   ; model.model.layers.0.mlp.gate_proj
   263:  load axes=[(8, 0, 1, 8)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   264:  load axes=[(8, 0, 1, 8)], tensor=in1:f32[1] @ r2, tile=in1_tile:f32[1] @ 64
   265:  wait vector, load
   266:  vector extents=[8], outputs=[out0_tile:f32[1] @ 128],
                inputs=[in0_tile:f32[1] @ 0, in1_tile:f32[1] @ 64], body={add(input(0), input(1))}
   267:  wait store, vector
   268:  store axes=[(8, 0, 1, 8)], tensor=out0:f32[1] @ r5, tile=out0_tile:f32[1] @ 128
   269:  vector extents=[8], outputs=[tmp1_tile:f32[0] @ 192], combiners=[add],
                inputs=[out0_tile:f32[1] @ 128], body={v0=input(0), mul(v0, v0)}
   270:  vector extents=[], outputs=[tmp2_tile:f32[] @ 256], inputs=[tmp1_tile:f32[] @ 192],
                body={rsqrt(add(div(input(0), 8.0), 1e-06))}
   271:  load axes=[(8, 0, 1, 8)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 320
   272:  wait vector, load
   273:  vector extents=[8], outputs=[out1_tile:f32[1] @ 384],
                inputs=[out0_tile:f32[1] @ 128, tmp2_tile:f32[0] @ 256, in2_tile:f32[1] @ 320],
                body={v2=mul(input(0), input(1)), v3=input(2), mul(v3, v2)}
   274:  wait store, vector
   275:  store axes=[(8, 0, 1, 8)], tensor=out1:f32[1] @ r6, tile=out1_tile:f32[1] @ 384
   276:  load axes=[(4, 0, 1, 4), (8, 0, 1, 8)], tensor=in3:f32[8, 1] @ r4,
              tile=in3_tile:f32[8, 1] @ 448
   277:  wait matrix, load
   278:  wait matrix, vector
   279:  matmul extents=[4, 8], roles=[n, k], result=tmp4_tile:f32[1, 0] @ 576,
                lhs=out1_tile:f32[0, 1] @ 384, rhs=in3_tile:f32[8, 1] @ 448
   280:  wait vector, matrix
   281:  vector extents=[4], outputs=[out2_tile:f32[1] @ 640], inputs=[tmp4_tile:f32[1] @ 576],
                body={v0=input(0), v2=exp(neg(v0)), v3=1.0, mul(v0, div(v3, add(v3, v2)))}
   282:  wait store, vector
   283:  store axes=[(4, 0, 1, 4)], tensor=out2:f32[1] @ r7, tile=out2_tile:f32[1] @ 640
   284:  return

linear_13:                                ; model.model.layers.0.mlp.up_proj
   285:  load axes=[(8, 0, 1, 8)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   286:  load axes=[(4, 0, 1, 4), (8, 0, 1, 8)], tensor=in1:f32[8, 1] @ r2,
              tile=in1_tile:f32[8, 1] @ 64
   287:  wait matrix, load
   288:  matmul extents=[4, 8], roles=[n, k], result=tmp0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[8, 1] @ 64
   289:  load axes=[(4, 0, 1, 4)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 256
   290:  wait vector, load
   291:  wait vector, matrix
   292:  vector extents=[4], outputs=[out0_tile:f32[1] @ 320],
                inputs=[in2_tile:f32[1] @ 256, tmp0_tile:f32[1] @ 192],
                body={mul(input(0), input(1))}
   293:  wait store, vector
   294:  store axes=[(4, 0, 1, 4)], tensor=out0:f32[1] @ r4, tile=out0_tile:f32[1] @ 320
   295:  return

linear_14:                                ; model.model.layers.0.mlp.down_proj
   296:  load axes=[(4, 0, 1, 4)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   297:  load axes=[(8, 0, 1, 8), (4, 0, 1, 4)], tensor=in1:f32[4, 1] @ r2,
              tile=in1_tile:f32[4, 1] @ 64
   298:  wait matrix, load
   299:  matmul extents=[8, 4], roles=[n, k], result=out0_tile:f32[1, 0] @ 192,
                lhs=in0_tile:f32[0, 1] @ 0, rhs=in1_tile:f32[4, 1] @ 64
   300:  wait store, matrix
   301:  store axes=[(8, 0, 1, 8)], tensor=out0:f32[1] @ r3, tile=out0_tile:f32[1] @ 192
   302:  return

add_15:                                   ; model.lm_head
   303:  load axes=[(8, 0, 1, 8)], tensor=in0:f32[1] @ r1, tile=in0_tile:f32[1] @ 0
   304:  load axes=[(8, 0, 1, 8)], tensor=in1:f32[1] @ r2, tile=in1_tile:f32[1] @ 64
   305:  wait vector, load
   306:  vector extents=[8], outputs=[tmp0_tile:f32[1] @ 128],
                inputs=[in0_tile:f32[1] @ 0, in1_tile:f32[1] @ 64], body={add(input(0), input(1))}
   307:  vector extents=[8], outputs=[tmp1_tile:f32[0] @ 192], combiners=[add],
                inputs=[tmp0_tile:f32[1] @ 128], body={v0=input(0), mul(v0, v0)}
   308:  vector extents=[], outputs=[tmp2_tile:f32[] @ 256], inputs=[tmp1_tile:f32[] @ 192],
                body={rsqrt(add(div(input(0), 8.0), 1e-06))}
   309:  load axes=[(8, 0, 1, 8)], tensor=in2:f32[1] @ r3, tile=in2_tile:f32[1] @ 320
   310:  wait vector, load
   311:  vector extents=[8], outputs=[tmp3_tile:f32[1] @ 384],
                inputs=[tmp0_tile:f32[1] @ 128, tmp2_tile:f32[0] @ 256, in2_tile:f32[1] @ 320],
                body={v2=mul(input(0), input(1)), v3=input(2), mul(v3, v2)}
   312:  load axes=[(5, 0, 1, 5), (8, 0, 1, 8)], tensor=in3:f32[8, 1] @ r4,
              tile=in3_tile:f32[8, 1] @ 448
   313:  wait matrix, load
   314:  wait matrix, vector
   315:  matmul extents=[5, 8], roles=[n, k], result=tmp4_tile:f32[1, 0] @ 640,
                lhs=tmp3_tile:f32[0, 1] @ 384, rhs=in3_tile:f32[8, 1] @ 448
   316:  wait vector, matrix
   317:  vector extents=[2, 5], outputs=[out0_tile:f32[5, 1] @ 704],
                inputs=[tmp4_tile:f32[0, 1] @ 640], body={input(0)}
   318:  wait store, vector
   319:  store axes=[(2, 0, 1, 2), (5, 0, 1, 5)], tensor=out0:f32[5, 1] @ r5,
               tile=out0_tile:f32[5, 1] @ 704
   320:  return
