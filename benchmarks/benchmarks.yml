# The project's own benchmarks: npucc bench benchmarks/benchmarks.yml --benchmark NAME
# Each script's docstring says what it measures.

parse:
  description: Time to parse and verify ten copies of a graph, over that for one.
  cmd: python3 parse.py
  data:
    time_ratio: {regexp: 'takes (\S+) times as long'}

gather_scatter:
  description: Cycles of the way that the compiler picks, over those of the quicker way.
  cmd: python3 gather_scatter.py
  data:
    worst_cycle_ratio: {regexp: 'quicker way: (\S+)'}

layers:
  description: Cycles over the lower bound, for layers that are easily compiled badly.
  cmd: python3 layers.py
  data:
    mean_cycle_ratio: {regexp: 'Geometric mean (\S+),'}
    worst_cycle_ratio: {regexp: 'worst (\S+)'}

hazards:
  description: Time of the hazard check, over that of timing the same binary.
  cmd: python3 hazards.py
  data:
    least_time_ratio: {regexp: &last_column ' (\d+\.\d+)$', reduction_type: min}
    worst_time_ratio: {regexp: *last_column, reduction_type: max}

colocation:
  description: Host time and memory of simulating two models together.
  cmd: python3 colocation.py
  data:
    worst_time_ratio: {regexp: '^  (?:a core|weighted|one core).* (\S+)$', reduction_type: max}
    memory_ratio: {regexp: '^Peak memory .*: (\S+)$'}

sweep:
  description: CPU time of a 100-point sweep, over that of 100 separate commands.
  cmd: python3 sweep.py
  data:
    time_ratio: {regexp: '^ratio +(\S+)'}

scaling:
  description: Growth of compiling and timing with four times the layers of a language model.
  cmd: python3 scaling.py
  data:
    import_time_ratio: {regexp: '^import .* (\S+)$'}
    simulate_time_ratio: {regexp: '^simulate .* (\S+)$'}

power:
  description: Modelled power of the TPU presets on a large matrix product.
  cmd: python3 power.py
  data:
    tpuv3_watts: {regexp: '^gemm:4096\S+ +(\d+)'}
    tpuv4_watts: {regexp: '^gemm:4096\S+ +\d+ +(\d+)'}

area:
  description: Modelled area of real chips.
  cmd: python3 area.py
  data:
    gemmini_mm2: {regexp: '^Gemmini +(\S+)', better: lower}

opinfo:
  description: The entries of PyTorch's OpInfo database that match eager PyTorch.
  cmd: python3 opinfo.py
  data:
    entries: {regexp: '^(\d+) entries:'}
    samples_matched: {regexp: '(\d+) samples matched', better: higher}

speed_scalesim:
  description: How many times quicker than SCALE-Sim a matrix product is timed.
  cmd: python3 speed.py scalesim
  data:
    speedup_512: {regexp: '^Timing a 512.* (\S+) +at least'}
    speedup_1024: {regexp: '^Timing a 1024.* (\S+) +at least'}

speed_pytorch:
  description: Executing, timing and compiling, over PyTorch's eager run or export.
  cmd: python3 speed.py pytorch
  data:
    execute_time_ratio: {regexp: '^Executing .* ms +(\S+)  ', reduction_type: max}
    simulate_time_ratio: {regexp: '^Timing .* ms +(\S+)  ', reduction_type: max}
    compile_time_ratio: {regexp: '^Compiling .* ms +(\S+)  ', reduction_type: max}

speed_bursts:
  description: Cycles with DRAM served in runs, against DRAM served burst by burst.
  cmd: python3 speed.py bursts
  data:
    least_error_percent: {regexp: &signed_percent ' ([+-][\d.]+)%$', reduction_type: min, better: higher}
    most_error_percent: {regexp: *signed_percent, reduction_type: max}

speed_growth:
  description: Time to simulate ten times the work, over that for the first.
  cmd: python3 speed.py growth
  data:
    worst_time_ratio: {regexp: ' (\S+)x +\S+ to \S+ MB$', reduction_type: max}

roofline_bounds:
  description: Cycles of compiled code over their lower bound, as geometric means.
  cmd: python3 roofline.py bounds
  data:
    large_gemm_cycle_ratio: {regexp: '^Large GEMMs: geometric mean ([\d.]+)', better: lower}
    gemm_cycle_ratio: {regexp: '^Random GEMMs: geometric mean ([\d.]+)', better: lower}
    convolution_cycle_ratio: {regexp: '^Random convolutions: geometric mean ([\d.]+)', better: lower}
    model_cycle_ratio: {regexp: '^Models: geometric mean ([\d.]+)', better: lower}

roofline_scaling:
  description: What a second core gains, and the most that a larger chip ever loses.
  cmd: python3 roofline.py scaling
  data:
    two_core_speedup: {regexp: 'twice the channels: (\S+) times', reduction_type: min}
    doubling_loss_percent: {regexp: '^Doubling .*: (\S+)% ', reduction_type: max}

roofline_autotune:
  description: Cycles of the default schedules, above those of autotuned ones.
  cmd: python3 roofline.py autotune
  data:
    mean_loss_percent: {regexp: 'autotuned: mean (\S+)%,'}
    worst_loss_percent: {regexp: 'autotuned: .* worst (\S+)% '}

ddp_chips:
  description: Time to simulate a training step on many chips, over that on one.
  cmd: python3 ddp.py chips
  data:
    time_ratio_16: {regexp: '^ +16 chips .* (\S+)  at most'}
    worst_time_ratio_256: {regexp: '^ 256 chips .* (\S+)  at most', reduction_type: max}

ddp_table:
  description: CPU time and memory of npucc ddp with its four default models.
  cmd: python3 ddp.py table
  data:
    cpu_seconds: {regexp: '^CPU time: (\d+)'}
    peak_gib: {regexp: '^Peak memory: (\S+)', better: lower}

llm_host:
  description: Llama 3 8B at full size, against PyTorch's export and the least DRAM traffic.
  cmd: python3 llm.py host
  data:
    worst_time_ratio: {regexp: "PyTorch's export +(\\S+)", reduction_type: max}
    peak_gib: {regexp: 'peak GiB +(\S+)', reduction_type: max}
    decode_byte_ratio: {regexp: 'weights and cache +(\S+)'}
    decode_time_ratio: {regexp: 'theirs at peak +(\S+)'}

llm_attention:
  description: MACs of causal attention at 8,192 tokens, over those without a mask.
  cmd: python3 llm.py attention
  data:
    mac_ratio: {regexp: 'unmasked +(\S+)'}

llm_chips:
  description: Simulated time of a decode step on eight chips.
  cmd: python3 llm.py chips
  data:
    llama3_70b_ms: {regexp: '^llama3-70b.* ms per token +(\S+)'}
    mixtral_ms: {regexp: '^mixtral.* ms per token +(\S+)'}

commands:
  description: CPU time of whole commands, over that of importing torch.
  cmd: python3 commands.py
  data:
    decode_time_ratio: {regexp: '^40 layers.* (\S+)$'}
    other_chip_time_ratio: {regexp: '^the same on another chip.* (\S+)$'}
    resnet18_again_time_ratio: {regexp: '^resnet18, second time.* (\S+)$'}
    ddp_time_ratio: {regexp: '^ddp resnet50.* (\S+)$'}
    depth_time_ratio: {regexp: 'over llama3-8b: (\S+)$'}

startup:
  description: Time of npucc --help, over that of importing torch.
  cmd: python3 startup.py
  data:
    time_ratio: {regexp: 'ratio (\S+)'}

cliffs:
  description: Cycles over the lower bound, for 1,000 random layers on random chips.
  cmd: python3 cliffs.py
  data:
    mean_cycle_ratio: {regexp: 'Geometric mean (\S+);'}
    percent_within_two: {regexp: '(\S+)% within 2'}

zoo:
  description: Cycles over the lower bound, for real architectures.
  cmd: python3 zoo.py
  data:
    mean_cycle_ratio: {regexp: 'Geometric mean (\S+),'}
    worst_cycle_ratio: {regexp: 'worst (\S+)'}

cores:
  description: Time on a mesh of 64 cores, over that on one core of the same size.
  cmd: python3 cores.py
  data:
    worst_time_ratio: {regexp: 'multicast: .* (\S+) × one core', reduction_type: max}
    host_time_ratio: {regexp: 'the host (\S+) times', reduction_type: max}
