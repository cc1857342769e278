# Written by shardprof. It is whole if its closing comment is.
format_version: 2
model_name: google/vit-base-patch16-224
dtype: torch.float32
batch_size: 8
layers: 48
system:
  cpu: "AMD EPYC"
  architecture: x86_64
  cores: 2
  memory_bytes: 25273532416
  os: "Debian GNU/Linux 12 (bookworm), kernel 7.3.0-fc-v793"
  cpu_capability: AVX512
  libtorch: "2.13.0"
  blas: "Intel(R) oneAPI Math Kernel Library Version 2026.1-Product Build 20260612 for Intel(R) 64 architecture applications"
  shardprof: "0.1.0"
settings:
  runtime: torchscript
  device: cpu
  threads: 2
  cpus: "0-1"
  cpu_quota: none
  warmup_passes: auto
  iterations: auto
  max_time: auto
  trial: true
  memory_budget_bytes: 12140380160
  spawn: fork
  libraries: []
  environment:
    OPENBLAS_CORETYPE: Haswell
    OPENBLAS_L2_SIZE: "512"
  model_path: /home/user/.cache/shardprof/vit_base_patch16_224-a7a6224d37bb9e7c/layers
  model_hash: ref-1b37ff347e814281062a2189f7526bc8
  model_source: google/vit-base-patch16-224
  model_commit: "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"
  inputs:
    1:
      tensors:
        - name: pixel_values
          dtype: torch.float32
          shape: [batch, 3, 224, 224]
runtime:
  resident_bytes: 142491648
  hand_over:
    - bytes: 1024
      send_time: 1.9e-05
      receive_time: 1.99e-05
    - bytes: 16384
      send_time: 1.97e-05
      receive_time: 2.04e-05
    - bytes: 262144
      send_time: 2.46e-05
      receive_time: 1.99e-05
    - bytes: 4194304
      send_time: 0.0001318
      receive_time: 2.79e-05
    - bytes: 24207360
      send_time: 0.0012921
      receive_time: 6.14e-05
  reference_time: 0.0001816025045045045
profile_data:
  - layer: 1
    name: vit.embeddings
    heaviest_module: vit.embeddings.patch_embeddings.projection
    shape_in: [[3, 224, 224]]
    shape_out: [[197, 768], [197, 768]]
    memory: 10.215424
    time: 0.040993693
    complete: true
    weights_bytes: 10063872
    shared_weights: {}
    peak_bytes: 24417664
    peak_rss_bytes: 160370688
    overhead_bytes: 13508304
    bytes_in: 4816896
    bytes_out: 9682944
    load_time: 0.006575293
    first_pass_time: 0.054717525
    compiled_bytes: 482224
    warmup_passes: 4
    timing:
      samples: [0.042131582, 0.040148844, 0.039528614, 0.04591298, 0.040993693]
      mean: 0.0417431426
      stddev: 0.002527153970330617
      min: 0.039528614
      max: 0.04591298
      p50: 0.040993693
      p90: 0.0444004208
      p95: 0.0451567004
      p99: 0.045761724079999996
      ci_low: 0.039528614
      ci_high: 0.04591298
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76939264
      after_passes: 104960000
      after_release: 95506432
      after_trim: 69636096
    growth_per_pass_bytes: 616
    leaking: false
  - layer: 2
    name: vit.layers.0.attention.o_proj
    heaviest_module: vit.layers.0.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133672960
    overhead_bytes: 24032
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0027000540000000003
    first_pass_time: 0.01611387
    compiled_bytes: 89296
    warmup_passes: 5
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009302658, 0.008887064, 0.008886964, 0.009122487, 0.008947444]
      mean: 0.0090293234
      stddev: 0.00018069271687259548
      min: 0.008886964
      max: 0.009302658
      p50: 0.008947444
      p90: 0.0092305896
      p95: 0.0092666238
      p99: 0.00929545116
      ci_low: 0.008886964
      ci_high: 0.009302658
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 3
    name: vit.layers.0.layernorm_after
    heaviest_module: vit.layers.0.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173109248
    overhead_bytes: 12967808
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.008356538
    first_pass_time: 0.050214694
    compiled_bytes: 116480
    warmup_passes: 4
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036899185, 0.03548376, 0.035193805, 0.036401017, 0.036145403]
      mean: 0.036024634
      stddev: 0.0006899112763189185
      min: 0.035193805
      max: 0.036899185
      p50: 0.036145403
      p90: 0.0366999178
      p95: 0.0367995514
      p99: 0.03687925828
      ci_low: 0.035193805
      ci_high: 0.036899185
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 552
    leaking: false
  - layer: 4
    name: vit.layers.0.mlp.fc2
    heaviest_module: vit.layers.0.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.0055777959999999994
    first_pass_time: 0.041563969
    compiled_bytes: 89168
    warmup_passes: 4
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.040865571, 0.034318991, 0.034208816, 0.034512942, 0.035028447]
      mean: 0.0357869534
      stddev: 0.0028564061770996975
      min: 0.034208816
      max: 0.040865571
      p50: 0.034512942
      p90: 0.0385307214
      p95: 0.0396981462
      p99: 0.04063208604
      ci_low: 0.034208816
      ci_high: 0.040865571
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 5
    name: vit.layers.1
    heaviest_module: vit.layers.1.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144883712
    overhead_bytes: 5994144
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.0053447550000000005
    first_pass_time: 0.044306032
    compiled_bytes: 334048
    warmup_passes: 6
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.035139013, 0.033624979, 0.033198278, 0.034249487, 0.03315971]
      mean: 0.0338742934
      stddev: 0.0008321763380956577
      min: 0.03315971
      max: 0.035139013
      p50: 0.033624979
      p90: 0.0347832026
      p95: 0.034961107799999995
      p99: 0.035103431959999994
      ci_low: 0.03315971
      ci_high: 0.035139013
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68988928
    growth_per_pass_bytes: 112
    leaking: false
  - layer: 6
    name: vit.layers.1.attention.o_proj
    heaviest_module: vit.layers.1.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0026680650000000003
    first_pass_time: 0.017122585
    compiled_bytes: 89296
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009146193, 0.008965552, 0.008753194, 0.008905342, 0.008772311]
      mean: 0.0089085184
      stddev: 0.00016002364011389074
      min: 0.008753194
      max: 0.009146193
      p50: 0.008905342
      p90: 0.0090739366
      p95: 0.0091100648
      p99: 0.00913896736
      ci_low: 0.008753194
      ci_high: 0.009146193
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 7
    name: vit.layers.1.layernorm_after
    heaviest_module: vit.layers.1.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.008014745
    first_pass_time: 0.055502309
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036974438, 0.035474556, 0.035366163, 0.035481397, 0.035211111]
      mean: 0.035701532999999994
      stddev: 0.0007199396382742784
      min: 0.035211111
      max: 0.036974438
      p50: 0.035474556
      p90: 0.036377221599999995
      p95: 0.0366758298
      p99: 0.036914716359999995
      ci_low: 0.035211111
      ci_high: 0.036974438
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 8
    name: vit.layers.1.mlp.fc2
    heaviest_module: vit.layers.1.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.013529194
    first_pass_time: 0.044245863
    compiled_bytes: 89600
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.034885872, 0.040467403, 0.034111179, 0.034240453, 0.034342297]
      mean: 0.0356094408
      stddev: 0.0027316624046873363
      min: 0.034111179
      max: 0.040467403
      p50: 0.034342297
      p90: 0.0382347906
      p95: 0.0393510968
      p99: 0.04024414176
      ci_low: 0.034111179
      ci_high: 0.040467403
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 9
    name: vit.layers.2
    heaviest_module: vit.layers.2.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5991008
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.010383061
    first_pass_time: 0.045718283
    compiled_bytes: 333088
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.038684405, 0.034081845, 0.033229796, 0.034062045, 0.033457508]
      mean: 0.0347031198
      stddev: 0.0022566470091706188
      min: 0.033229796
      max: 0.038684405
      p50: 0.034062045
      p90: 0.036843381
      p95: 0.037763893
      p99: 0.038500302599999994
      ci_low: 0.033229796
      ci_high: 0.038684405
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 69001216
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 10
    name: vit.layers.2.attention.o_proj
    heaviest_module: vit.layers.2.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0026716329999999996
    first_pass_time: 0.017238765
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.008987495, 0.012956144, 0.008806293, 0.009070139, 0.008879473]
      mean: 0.009739908799999999
      stddev: 0.001800755063929628
      min: 0.008806293
      max: 0.012956144
      p50: 0.008987495
      p90: 0.011401742
      p95: 0.012178942999999998
      p99: 0.012800703799999999
      ci_low: 0.008806293
      ci_high: 0.012956144
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 11
    name: vit.layers.2.layernorm_after
    heaviest_module: vit.layers.2.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.005451907000000001
    first_pass_time: 0.052730957
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036207577, 0.036355119, 0.0352042, 0.036973968, 0.035191882]
      mean: 0.035986549199999995
      stddev: 0.0007751224261261581
      min: 0.035191882
      max: 0.036973968
      p50: 0.036207577
      p90: 0.036726428400000004
      p95: 0.0368501982
      p99: 0.036949214040000004
      ci_low: 0.035191882
      ci_high: 0.036973968
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 12
    name: vit.layers.2.mlp.fc2
    heaviest_module: vit.layers.2.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.0050887810000000006
    first_pass_time: 0.04933626
    compiled_bytes: 89600
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.034459332, 0.034476447, 0.034231269, 0.034854355, 0.033936617]
      mean: 0.034391604
      stddev: 0.0003386164449004192
      min: 0.033936617
      max: 0.034854355
      p50: 0.034459332
      p90: 0.0347031918
      p95: 0.0347787734
      p99: 0.034839238679999995
      ci_low: 0.033936617
      ci_high: 0.034854355
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 13
    name: vit.layers.3
    heaviest_module: vit.layers.3.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5990448
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.007306556
    first_pass_time: 0.046334353
    compiled_bytes: 333648
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.033770618, 0.034108946, 0.043178594, 0.0342648, 0.033087472]
      mean: 0.035682086
      stddev: 0.004215057324149934
      min: 0.033087472
      max: 0.043178594
      p50: 0.034108946
      p90: 0.0396130764
      p95: 0.0413958352
      p99: 0.04282204224
      ci_low: 0.033087472
      ci_high: 0.043178594
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 68997120
    growth_per_pass_bytes: 112
    leaking: false
  - layer: 14
    name: vit.layers.3.attention.o_proj
    heaviest_module: vit.layers.3.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.005137298
    first_pass_time: 0.017700048
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.008829728, 0.00905067, 0.008835156, 0.009160895, 0.00886384]
      mean: 0.0089480578
      stddev: 0.0001497250255808963
      min: 0.008829728
      max: 0.009160895
      p50: 0.00886384
      p90: 0.009116805
      p95: 0.00913885
      p99: 0.009156486
      ci_low: 0.008829728
      ci_high: 0.009160895
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 15
    name: vit.layers.3.layernorm_after
    heaviest_module: vit.layers.3.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.004780538
    first_pass_time: 0.053939542
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.03594357, 0.036117561, 0.036010891, 0.046434043, 0.035298002]
      mean: 0.0379608134
      stddev: 0.004747505453321176
      min: 0.035298002
      max: 0.046434043
      p50: 0.036010891
      p90: 0.0423074502
      p95: 0.0443707466
      p99: 0.04602138372
      ci_low: 0.035298002
      ci_high: 0.046434043
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 16
    name: vit.layers.3.mlp.fc2
    heaviest_module: vit.layers.3.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169799680
    overhead_bytes: 23776
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.006708037
    first_pass_time: 0.044329332
    compiled_bytes: 89600
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.034426212, 0.034352902, 0.034680825, 0.035020535, 0.03393201]
      mean: 0.034482496800000005
      stddev: 0.0004036761348676684
      min: 0.03393201
      max: 0.035020535
      p50: 0.034426212
      p90: 0.034884650999999996
      p95: 0.034952593
      p99: 0.0350069466
      ci_low: 0.03393201
      ci_high: 0.035020535
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 17
    name: vit.layers.4
    heaviest_module: vit.layers.4.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5991456
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.0081511
    first_pass_time: 0.047612468
    compiled_bytes: 332640
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.033735645, 0.033481794, 0.034026842, 0.033657769, 0.036718694]
      mean: 0.0343241488
      stddev: 0.0013529780502390654
      min: 0.033481794
      max: 0.036718694
      p50: 0.033735645
      p90: 0.0356419532
      p95: 0.0361803236
      p99: 0.03661101992
      ci_low: 0.033481794
      ci_high: 0.036718694
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 68984832
    growth_per_pass_bytes: 168
    leaking: false
  - layer: 18
    name: vit.layers.4.attention.o_proj
    heaviest_module: vit.layers.4.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133672960
    overhead_bytes: 24272
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.002546884
    first_pass_time: 0.017947574
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.008833394, 0.008845592, 0.009003779, 0.008899183, 0.008825973]
      mean: 0.0088815842
      stddev: 7.408040616586812e-05
      min: 0.008825973
      max: 0.009003779
      p50: 0.008845592
      p90: 0.0089619406
      p95: 0.0089828598
      p99: 0.00899959516
      ci_low: 0.008825973
      ci_high: 0.009003779
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 19
    name: vit.layers.4.layernorm_after
    heaviest_module: vit.layers.4.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939392
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.006148832
    first_pass_time: 0.057113453
    compiled_bytes: 116224
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036485584, 0.035297941, 0.036179094, 0.035840676, 0.035019704]
      mean: 0.0357645998
      stddev: 0.0006062283883085661
      min: 0.035019704
      max: 0.036485584
      p50: 0.035840676
      p90: 0.036362988
      p95: 0.036424286
      p99: 0.0364733244
      ci_low: 0.035019704
      ci_high: 0.036485584
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72474624
    growth_per_pass_bytes: 2080
    leaking: false
  - layer: 20
    name: vit.layers.4.mlp.fc2
    heaviest_module: vit.layers.4.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.0052174940000000005
    first_pass_time: 0.045051051
    compiled_bytes: 88960
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.035163699, 0.034155725, 0.03507784, 0.034955698, 0.039609885]
      mean: 0.0357925694
      stddev: 0.002171280026572643
      min: 0.034155725
      max: 0.039609885
      p50: 0.03507784
      p90: 0.0378314106
      p95: 0.038720647799999994
      p99: 0.039432037559999994
      ci_low: 0.034155725
      ci_high: 0.039609885
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 21
    name: vit.layers.5
    heaviest_module: vit.layers.5.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144912384
    overhead_bytes: 6024784
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.004905184
    first_pass_time: 0.046756156
    compiled_bytes: 332080
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.035233124, 0.033353631, 0.034465702, 0.034133833, 0.033767744]
      mean: 0.03419080680000001
      stddev: 0.0007150321641602548
      min: 0.033353631
      max: 0.035233124
      p50: 0.034133833
      p90: 0.034926155199999996
      p95: 0.0350796396
      p99: 0.03520242712
      ci_low: 0.033353631
      ci_high: 0.035233124
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68980736
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 22
    name: vit.layers.5.attention.o_proj
    heaviest_module: vit.layers.5.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0031826790000000003
    first_pass_time: 0.029033099
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009258132, 0.00888429, 0.009032783, 0.009074886, 0.008925442]
      mean: 0.0090351066
      stddev: 0.00014671409284318967
      min: 0.00888429
      max: 0.009258132
      p50: 0.009032783
      p90: 0.009184833600000001
      p95: 0.0092214828
      p99: 0.00925080216
      ci_low: 0.00888429
      ci_high: 0.009258132
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 23
    name: vit.layers.5.layernorm_after
    heaviest_module: vit.layers.5.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.007506786
    first_pass_time: 0.123063049
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.038373439, 0.035309208, 0.035775068, 0.035695458, 0.035515798]
      mean: 0.0361337942
      stddev: 0.001264781961980879
      min: 0.035309208
      max: 0.038373439
      p50: 0.035695458
      p90: 0.0373340906
      p95: 0.0378537648
      p99: 0.03826950416
      ci_low: 0.035309208
      ci_high: 0.038373439
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 24
    name: vit.layers.5.mlp.fc2
    heaviest_module: vit.layers.5.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.007805971
    first_pass_time: 0.069585736
    compiled_bytes: 88960
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.036131182, 0.034323959, 0.034157499, 0.0339724, 0.034248405]
      mean: 0.034566689
      stddev: 0.0008843750302086201
      min: 0.0339724
      max: 0.036131182
      p50: 0.034248405
      p90: 0.0354082928
      p95: 0.0357697374
      p99: 0.03605889308
      ci_low: 0.0339724
      ci_high: 0.036131182
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 25
    name: vit.layers.6
    heaviest_module: vit.layers.6.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5992016
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.005308121
    first_pass_time: 0.079686448
    compiled_bytes: 332080
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.039328222, 0.038943846, 0.032953651, 0.033005819, 0.036439966]
      mean: 0.0361343008
      stddev: 0.003085937442670979
      min: 0.032953651
      max: 0.039328222
      p50: 0.036439966
      p90: 0.0391744716
      p95: 0.0392513468
      p99: 0.03931284696
      ci_low: 0.032953651
      ci_high: 0.039328222
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 68976640
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 26
    name: vit.layers.6.attention.o_proj
    heaviest_module: vit.layers.6.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.004834608
    first_pass_time: 0.032756935
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009404641, 0.008869798, 0.008931371, 0.008785551, 0.009194105]
      mean: 0.0090370932
      stddev: 0.0002560187671445198
      min: 0.008785551
      max: 0.009404641
      p50: 0.008931371
      p90: 0.009320426599999999
      p95: 0.0093625338
      p99: 0.00939621956
      ci_low: 0.008785551
      ci_high: 0.009404641
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 27
    name: vit.layers.6.layernorm_after
    heaviest_module: vit.layers.6.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.0052685909999999996
    first_pass_time: 0.120130355
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036870642, 0.038961502, 0.0358096, 0.035917872, 0.036307096]
      mean: 0.0367733424
      stddev: 0.0012918518076369297
      min: 0.0358096
      max: 0.038961502
      p50: 0.036307096
      p90: 0.038125158
      p95: 0.03854333
      p99: 0.038877867600000005
      ci_low: 0.0358096
      ci_high: 0.038961502
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 28
    name: vit.layers.6.mlp.fc2
    heaviest_module: vit.layers.6.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.009490921
    first_pass_time: 0.059893602
    compiled_bytes: 89600
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.035628707, 0.034217939, 0.034802447, 0.034437469, 0.034993273]
      mean: 0.034815967
      stddev: 0.000546137514831201
      min: 0.034217939
      max: 0.035628707
      p50: 0.034802447
      p90: 0.0353745334
      p95: 0.0355016202
      p99: 0.03560328964
      ci_low: 0.034217939
      ci_high: 0.035628707
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 29
    name: vit.layers.7
    heaviest_module: vit.layers.7.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5991472
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.0071847280000000005
    first_pass_time: 0.073785637
    compiled_bytes: 332624
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.034788876, 0.033385119, 0.034441615, 0.034123948, 0.034734184]
      mean: 0.034294748400000005
      stddev: 0.0005734618452454375
      min: 0.033385119
      max: 0.034788876
      p50: 0.034441615
      p90: 0.0347669992
      p95: 0.0347779376
      p99: 0.03478668832
      ci_low: 0.033385119
      ci_high: 0.034788876
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 68988928
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 30
    name: vit.layers.7.attention.o_proj
    heaviest_module: vit.layers.7.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.002064028
    first_pass_time: 0.033357814
    compiled_bytes: 89056
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.00919047, 0.008818821, 0.008935877, 0.008996028, 0.008879012]
      mean: 0.008964041599999998
      stddev: 0.00014265802671528842
      min: 0.008818821
      max: 0.00919047
      p50: 0.008935877
      p90: 0.009112693199999999
      p95: 0.0091515816
      p99: 0.00918269232
      ci_low: 0.008818821
      ci_high: 0.00919047
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 31
    name: vit.layers.7.layernorm_after
    heaviest_module: vit.layers.7.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.0047543789999999995
    first_pass_time: 0.123511627
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.037011855, 0.035306383, 0.035309789, 0.041005461, 0.035379233]
      mean: 0.0368025442
      stddev: 0.0024597231467320055
      min: 0.035306383
      max: 0.041005461
      p50: 0.035379233
      p90: 0.039408018600000004
      p95: 0.0402067398
      p99: 0.04084571676
      ci_low: 0.035306383
      ci_high: 0.041005461
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 32
    name: vit.layers.7.mlp.fc2
    heaviest_module: vit.layers.7.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.00513431
    first_pass_time: 0.05988136
    compiled_bytes: 89600
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.035122828, 0.034332742, 0.034919002, 0.034395506, 0.033975045]
      mean: 0.0345490246
      stddev: 0.00046527742347635945
      min: 0.033975045
      max: 0.035122828
      p50: 0.034395506
      p90: 0.0350412976
      p95: 0.0350820628
      p99: 0.03511467496
      ci_low: 0.033975045
      ci_high: 0.035122828
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 33
    name: vit.layers.8
    heaviest_module: vit.layers.8.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144879616
    overhead_bytes: 5991424
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.004345364
    first_pass_time: 0.075258303
    compiled_bytes: 332672
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.034656177, 0.03327983, 0.034585061, 0.033926311, 0.037437483]
      mean: 0.0347769724
      stddev: 0.0015886156198205398
      min: 0.03327983
      max: 0.037437483
      p50: 0.034585061
      p90: 0.036324960600000004
      p95: 0.0368812218
      p99: 0.03732623076
      ci_low: 0.03327983
      ci_high: 0.037437483
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100265984
      after_release: 93175808
      after_trim: 68993024
    growth_per_pass_bytes: 139
    leaking: false
  - layer: 34
    name: vit.layers.8.attention.o_proj
    heaviest_module: vit.layers.8.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.009020503999999999
    first_pass_time: 0.03284934
    compiled_bytes: 89360
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009106344, 0.008803319, 0.008820675, 0.008889278, 0.008815166]
      mean: 0.0088869564
      stddev: 0.00012715994756329555
      min: 0.008803319
      max: 0.009106344
      p50: 0.008820675
      p90: 0.0090195176
      p95: 0.0090629308
      p99: 0.00909766136
      ci_low: 0.008803319
      ci_high: 0.009106344
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 35
    name: vit.layers.8.layernorm_after
    heaviest_module: vit.layers.8.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.044213607
    first_pass_time: 0.115514859
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036761548, 0.035578252, 0.03532405, 0.041774576, 0.036067366]
      mean: 0.0371011584
      stddev: 0.0026693750290370973
      min: 0.03532405
      max: 0.041774576
      p50: 0.036067366
      p90: 0.0397693648
      p95: 0.040771970399999996
      p99: 0.04157405488
      ci_low: 0.03532405
      ci_high: 0.041774576
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 36
    name: vit.layers.8.mlp.fc2
    heaviest_module: vit.layers.8.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.032139889
    first_pass_time: 0.059566717
    compiled_bytes: 89408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.034461135, 0.034128956, 0.034470889, 0.035173764, 0.034119061]
      mean: 0.034470760999999996
      stddev: 0.0004286109664643463
      min: 0.034119061
      max: 0.035173764
      p50: 0.034461135
      p90: 0.034892614
      p95: 0.035033189
      p99: 0.035145649
      ci_low: 0.034119061
      ci_high: 0.035173764
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 37
    name: vit.layers.9
    heaviest_module: vit.layers.9.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.183104
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144883712
    overhead_bytes: 5995120
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.029637036
    first_pass_time: 0.074024266
    compiled_bytes: 333072
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.034388956, 0.033205179, 0.033697097, 0.034407083, 0.033354283]
      mean: 0.0338105196
      stddev: 0.0005652279014793934
      min: 0.033205179
      max: 0.034407083
      p50: 0.033697097
      p90: 0.0343998322
      p95: 0.0344034576
      p99: 0.03440635792
      ci_low: 0.033205179
      ci_high: 0.034407083
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68984832
    growth_per_pass_bytes: 21
    leaking: false
  - layer: 38
    name: vit.layers.9.attention.o_proj
    heaviest_module: vit.layers.9.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.00930362
    first_pass_time: 0.038158376
    compiled_bytes: 89360
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.008941436, 0.008862958, 0.008888687, 0.008941226, 0.008900114]
      mean: 0.0089068842
      stddev: 3.420405989352726e-05
      min: 0.008862958
      max: 0.008941436
      p50: 0.008900114
      p90: 0.008941352
      p95: 0.008941394
      p99: 0.008941427600000001
      ci_low: 0.008862958
      ci_high: 0.008941436
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 39
    name: vit.layers.9.layernorm_after
    heaviest_module: vit.layers.9.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.034437505
    first_pass_time: 0.112946893
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.044805687, 0.035138041, 0.035696249, 0.036370432, 0.035722489]
      mean: 0.0375465796
      stddev: 0.004081361643364722
      min: 0.035138041
      max: 0.044805687
      p50: 0.035722489
      p90: 0.041431585
      p95: 0.043118635999999995
      p99: 0.0444682768
      ci_low: 0.035138041
      ci_high: 0.044805687
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 40
    name: vit.layers.9.mlp.fc2
    heaviest_module: vit.layers.9.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.47536
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.051214796
    first_pass_time: 0.060635056
    compiled_bytes: 89408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.03519087, 0.034000984, 0.034659122, 0.034436227, 0.034327664]
      mean: 0.0345229734
      stddev: 0.00044237030385390946
      min: 0.034000984
      max: 0.03519087
      p50: 0.034436227
      p90: 0.0349781708
      p95: 0.0350845204
      p99: 0.03516960008
      ci_low: 0.034000984
      ci_high: 0.03519087
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 41
    name: vit.layers.10
    heaviest_module: vit.layers.10.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.18432
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144883712
    overhead_bytes: 5995888
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.03925304
    first_pass_time: 0.074168162
    compiled_bytes: 331088
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.034569196, 0.033681183, 0.033648104, 0.034219661, 0.034066091]
      mean: 0.034036847
      stddev: 0.0003857750733516883
      min: 0.033648104
      max: 0.034569196
      p50: 0.034066091
      p90: 0.034429382
      p95: 0.034499289
      p99: 0.0345552146
      ci_low: 0.033648104
      ci_high: 0.034569196
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68988928
    growth_per_pass_bytes: 43
    leaking: false
  - layer: 42
    name: vit.layers.10.attention.o_proj
    heaviest_module: vit.layers.10.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.009273684
    first_pass_time: 0.035701888
    compiled_bytes: 89360
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.012895804, 0.00882422, 0.008845892, 0.008974676, 0.008805892]
      mean: 0.0096692968
      stddev: 0.0018048867608986446
      min: 0.008805892
      max: 0.012895804
      p50: 0.008845892
      p90: 0.0113273528
      p95: 0.0121115784
      p99: 0.01273895888
      ci_low: 0.008805892
      ci_high: 0.012895804
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 43
    name: vit.layers.10.layernorm_after
    heaviest_module: vit.layers.10.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.039924929
    first_pass_time: 0.136897075
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.036934518, 0.035342057, 0.035964943, 0.03527082, 0.035402067]
      mean: 0.035782881
      stddev: 0.0007001724646303211
      min: 0.03527082
      max: 0.036934518
      p50: 0.035402067
      p90: 0.036546688
      p95: 0.036740603
      p99: 0.036895735
      ci_low: 0.03527082
      ci_high: 0.036934518
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 44
    name: vit.layers.10.mlp.fc2
    heaviest_module: vit.layers.10.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475376
    time: 0.034459332
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169771008
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.032006879
    first_pass_time: 0.060289247
    compiled_bytes: 89104
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0116
      scatter: 0.0067
    timing:
      samples: [0.034748617, 0.037968151, 0.03447116, 0.034100693, 0.034357389]
      mean: 0.035129202000000005
      stddev: 0.001603981118236744
      min: 0.034100693
      max: 0.037968151
      p50: 0.03447116
      p90: 0.0366803374
      p95: 0.037324244199999995
      p99: 0.037839369639999995
      ci_low: 0.034100693
      ci_high: 0.037968151
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 45
    name: vit.layers.11
    heaviest_module: vit.layers.11.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.18432
    time: 0.034026842
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144883712
    overhead_bytes: 5994656
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.033642655
    first_pass_time: 0.074806514
    compiled_bytes: 332320
    warmup_passes: 4
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0173
      scatter: 0.0228
    timing:
      samples: [0.033945571, 0.033144037, 0.033917979, 0.033409952, 0.033924229]
      mean: 0.0336683536
      stddev: 0.0003695652281503226
      min: 0.033144037
      max: 0.033945571
      p50: 0.033917979
      p90: 0.0339370342
      p95: 0.0339413026
      p99: 0.03394471732
      ci_low: 0.033144037
      ci_high: 0.033945571
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73895936
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68988928
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 46
    name: vit.layers.11.attention.o_proj
    heaviest_module: vit.layers.11.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.39752
    time: 0.008902728
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133644288
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.011463251999999998
    first_pass_time: 0.032391808
    compiled_bytes: 89360
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0146
      scatter: 0.007
    timing:
      samples: [0.009023189, 0.008774996, 0.00893779, 0.008687454, 0.008934225]
      mean: 0.008871530800000001
      stddev: 0.0001364956865937523
      min: 0.008687454
      max: 0.009023189
      p50: 0.008934225
      p90: 0.0089890294
      p95: 0.0090061092
      p99: 0.00901977304
      ci_low: 0.008687454
      ci_high: 0.009023189
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68808704
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 47
    name: vit.layers.11.layernorm_after
    heaviest_module: vit.layers.11.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.49696
    time: 0.035825138
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 173080576
    overhead_bytes: 12939136
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.029064189999999997
    first_pass_time: 0.121420847
    compiled_bytes: 116480
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0214
      scatter: 0.0103
    timing:
      samples: [0.037117343, 0.035179393, 0.038870555, 0.034993675, 0.034778181]
      mean: 0.036187829399999996
      stddev: 0.0017671353579301159
      min: 0.034778181
      max: 0.038870555
      p50: 0.035179393
      p90: 0.0381692702
      p95: 0.0385199126
      p99: 0.03880042652
      ci_low: 0.034778181
      ci_high: 0.038870555
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 880
    leaking: false
  - layer: 48
    name: vit.layers.11.mlp.fc2
    heaviest_module: vit.layers.11.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[1000]]
    memory: 12.579936
    time: 0.034876538
    complete: true
    weights_bytes: 12522400
    shared_weights: {}
    peak_bytes: 9695552
    peak_rss_bytes: 179392512
    overhead_bytes: 6399648
    bytes_in: 24207360
    bytes_out: 32000
    load_time: 0.03654316
    first_pass_time: 0.060495206
    compiled_bytes: 189376
    warmup_passes: 5
    timing:
      samples: [0.035842719, 0.03478453, 0.034876538, 0.03884709, 0.034435346]
      mean: 0.0357572446
      stddev: 0.0018044170932724514
      min: 0.034435346
      max: 0.03884709
      p50: 0.034876538
      p90: 0.0376453416
      p95: 0.0382462158
      p99: 0.03872691516
      ci_low: 0.034435346
      ci_high: 0.03884709
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0054
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 79241216
      after_passes: 95911936
      after_release: 83394560
      after_trim: 68898816
    growth_per_pass_bytes: 0
    leaking: false
ranges: []
failures: []
structure:
  - module: vit.embeddings
    blocks: 1
    holds: [vit.embeddings, vit.layers.0]
  - module: vit.layers.0.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.0.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.0.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.1
    blocks: 1
    holds: [vit.layers.1]
  - module: vit.layers.1.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.1.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.1.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.2
    blocks: 1
    holds: [vit.layers.2]
  - module: vit.layers.2.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.2.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.2.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.3
    blocks: 1
    holds: [vit.layers.3]
  - module: vit.layers.3.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.3.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.3.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.4
    blocks: 1
    holds: [vit.layers.4]
  - module: vit.layers.4.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.4.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.4.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.5
    blocks: 1
    holds: [vit.layers.5]
  - module: vit.layers.5.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.5.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.5.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.6
    blocks: 1
    holds: [vit.layers.6]
  - module: vit.layers.6.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.6.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.6.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.7
    blocks: 1
    holds: [vit.layers.7]
  - module: vit.layers.7.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.7.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.7.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.8
    blocks: 1
    holds: [vit.layers.8]
  - module: vit.layers.8.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.8.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.8.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.9
    blocks: 1
    holds: [vit.layers.9]
  - module: vit.layers.9.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.9.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.9.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.10
    blocks: 1
    holds: [vit.layers.10]
  - module: vit.layers.10.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.10.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.10.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.11
    blocks: 1
    holds: [vit.layers.11, vit.layernorm, classifier]
  - module: vit.layers.11.attention.o_proj
    blocks: 0
    mid_block: true
    takes_several: true
  - module: vit.layers.11.layernorm_after
    blocks: 0
    mid_block: true
  - module: vit.layers.11.mlp.fc2
    blocks: 0
    mid_block: true
    takes_several: true
# End of shardprof file.
