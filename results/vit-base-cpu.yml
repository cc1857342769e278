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
  memory_bytes: 25273536512
  os: "Debian GNU/Linux 12 (bookworm), kernel 7.3.0-fc-v793"
  cpu_capability: AVX2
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
  memory_budget_bytes: 12067768320
  spawn: fork
  libraries: []
  environment: {}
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
  resident_bytes: 141062144
  hand_over:
    - bytes: 1024
      send_time: 2.44e-05
      receive_time: 1.94e-05
    - bytes: 16384
      send_time: 2.08e-05
      receive_time: 2.54e-05
    - bytes: 262144
      send_time: 3.78e-05
      receive_time: 2.5e-05
    - bytes: 4194304
      send_time: 0.000256
      receive_time: 3.1e-05
    - bytes: 24207360
      send_time: 0.0022973
      receive_time: 4.42e-05
  reference_time: 0.00019909015841584158
profile_data:
  - layer: 1
    name: vit.embeddings
    heaviest_module: vit.embeddings.patch_embeddings.projection
    shape_in: [[3, 224, 224]]
    shape_out: [[197, 768], [197, 768]]
    memory: 10.215424
    time: 0.0545499535
    complete: true
    weights_bytes: 10063872
    shared_weights: {}
    peak_bytes: 24417664
    peak_rss_bytes: 159965184
    overhead_bytes: 13384928
    bytes_in: 4816896
    bytes_out: 9682944
    load_time: 0.008190257
    first_pass_time: 0.072851025
    compiled_bytes: 482720
    warmup_passes: 4
    timing:
      samples: [0.054410117, 0.051673024, 0.053393209, 0.053325483, 0.05468979, 0.055525849, 0.05517469, 0.055419079, 0.054202667, 0.054796691]
      mean: 0.054261059900000005
      stddev: 0.0011831294062296036
      min: 0.051673024
      max: 0.055525849
      p50: 0.0545499535
      p90: 0.055429756000000004
      p95: 0.0554778025
      p99: 0.055516239700000004
      ci_low: 0.053325483
      ci_high: 0.055419079
      ci_level: 0.9785
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76939264
      after_passes: 104955904
      after_release: 95502336
      after_trim: 69619712
    growth_per_pass_bytes: 80
    leaking: false
  - layer: 2
    name: vit.layers.0.attention.o_proj
    heaviest_module: vit.layers.0.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0032590799999999997
    first_pass_time: 0.020568589
    compiled_bytes: 91728
    warmup_passes: 5
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.01084711, 0.010525738, 0.010484039, 0.010490632, 0.010700766, 0.010872187, 0.010998363, 0.010925266]
      mean: 0.010730512624999999
      stddev: 0.00020854898282584943
      min: 0.010484039
      max: 0.010998363
      p50: 0.010773938
      p90: 0.0109471951
      p95: 0.010972779050000001
      p99: 0.01099324621
      ci_low: 0.010484039
      ci_high: 0.010998363
      ci_level: 0.9922
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 3
    name: vit.layers.0.layernorm_after
    heaviest_module: vit.layers.0.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892704
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.010824107000000001
    first_pass_time: 0.070249317
    compiled_bytes: 117968
    warmup_passes: 4
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.04800218, 0.045256883, 0.044711691, 0.044454018, 0.047885542, 0.046455751]
      mean: 0.0461276775
      stddev: 0.0015669024472264714
      min: 0.044454018
      max: 0.04800218
      p50: 0.045856317
      p90: 0.047943861000000004
      p95: 0.0479730205
      p99: 0.047996348099999996
      ci_low: 0.044454018
      ci_high: 0.04800218
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1541
    leaking: false
  - layer: 4
    name: vit.layers.0.mlp.fc2
    heaviest_module: vit.layers.0.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.012975811
    first_pass_time: 0.051091523
    compiled_bytes: 91408
    warmup_passes: 4
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.046531884, 0.039811191, 0.040948244, 0.044531373, 0.040832276, 0.04152792]
      mean: 0.042363814666666666
      stddev: 0.002593652620266921
      min: 0.039811191
      max: 0.046531884
      p50: 0.041238082
      p90: 0.045531628500000004
      p95: 0.04603175625
      p99: 0.04643185845
      ci_low: 0.039811191
      ci_high: 0.046531884
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 5
    name: vit.layers.1
    heaviest_module: vit.layers.1.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933696
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.012552227
    first_pass_time: 0.055235333
    compiled_bytes: 330288
    warmup_passes: 5
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.040872211, 0.039617879, 0.040573571, 0.040403342, 0.041637987, 0.041814458]
      mean: 0.040819908
      stddev: 0.0008173373138816057
      min: 0.039617879
      max: 0.041814458
      p50: 0.040722891
      p90: 0.0417262225
      p95: 0.041770340249999996
      p99: 0.04180563445
      ci_low: 0.039617879
      ci_high: 0.041814458
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68997120
    growth_per_pass_bytes: 69
    leaking: false
  - layer: 6
    name: vit.layers.1.attention.o_proj
    heaviest_module: vit.layers.1.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.00483185
    first_pass_time: 0.020075784
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010638228, 0.010425469, 0.010498927, 0.010438073, 0.010593935, 0.010804329, 0.010643699]
      mean: 0.010577522857142857
      stddev: 0.00013448589022202093
      min: 0.010425469
      max: 0.010804329
      p50: 0.010593935
      p90: 0.010707951
      p95: 0.010756139999999999
      p99: 0.0107946912
      ci_low: 0.010425469
      ci_high: 0.010804329
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 7
    name: vit.layers.1.layernorm_after
    heaviest_module: vit.layers.1.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892864
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.009380409000000001
    first_pass_time: 0.074343013
    compiled_bytes: 117808
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.045543249, 0.044100093, 0.045014959, 0.044633443, 0.044828609, 0.046753449]
      mean: 0.04514563366666667
      stddev: 0.0009182857041097113
      min: 0.044100093
      max: 0.046753449
      p50: 0.044921784
      p90: 0.046148349000000005
      p95: 0.046450899000000004
      p99: 0.046692939
      ci_low: 0.044100093
      ci_high: 0.046753449
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1880
    leaking: false
  - layer: 8
    name: vit.layers.1.mlp.fc2
    heaviest_module: vit.layers.1.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.006516109
    first_pass_time: 0.051188816
    compiled_bytes: 91488
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.040800366, 0.041880522, 0.040084644, 0.039935193, 0.043054273, 0.040758107]
      mean: 0.0410855175
      stddev: 0.001185034480980658
      min: 0.039935193
      max: 0.043054273
      p50: 0.040779236499999996
      p90: 0.042467397500000004
      p95: 0.04276083525
      p99: 0.04299558545
      ci_low: 0.039935193
      ci_high: 0.043054273
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 9
    name: vit.layers.2
    heaviest_module: vit.layers.2.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933584
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.006648497
    first_pass_time: 0.054713535
    compiled_bytes: 330400
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.041674285, 0.038990923, 0.040906866, 0.040550347, 0.041093967, 0.041843934]
      mean: 0.040843387
      stddev: 0.0010272099121747228
      min: 0.038990923
      max: 0.041843934
      p50: 0.0410004165
      p90: 0.0417591095
      p95: 0.04180152175
      p99: 0.04183545155
      ci_low: 0.038990923
      ci_high: 0.041843934
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68988928
    growth_per_pass_bytes: 43
    leaking: false
  - layer: 10
    name: vit.layers.2.attention.o_proj
    heaviest_module: vit.layers.2.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.0035740819999999997
    first_pass_time: 0.019789168
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010681019, 0.010419618, 0.010555442, 0.010502404, 0.01058023, 0.011650717, 0.010595027]
      mean: 0.010712065285714285
      stddev: 0.00042172730896228593
      min: 0.010419618
      max: 0.011650717
      p50: 0.01058023
      p90: 0.0110688982
      p95: 0.011359807599999999
      p99: 0.011592535119999999
      ci_low: 0.010419618
      ci_high: 0.011650717
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 11
    name: vit.layers.2.layernorm_after
    heaviest_module: vit.layers.2.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892864
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.010496723
    first_pass_time: 0.067363716
    compiled_bytes: 117808
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.047291377, 0.044127555, 0.046048637, 0.044764971, 0.045450526, 0.045393699]
      mean: 0.04551279416666666
      stddev: 0.0010905661335138595
      min: 0.044127555
      max: 0.047291377
      p50: 0.0454221125
      p90: 0.046670007
      p95: 0.046980692000000004
      p99: 0.047229240000000006
      ci_low: 0.044127555
      ci_high: 0.047291377
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1880
    leaking: false
  - layer: 12
    name: vit.layers.2.mlp.fc2
    heaviest_module: vit.layers.2.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.015670665
    first_pass_time: 0.050020826
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.041525636, 0.03950107, 0.040323281, 0.040000116, 0.040625157, 0.041241844]
      mean: 0.040536184
      stddev: 0.0007601374969914315
      min: 0.03950107
      max: 0.041525636
      p50: 0.040474219000000006
      p90: 0.04138374
      p95: 0.041454687999999996
      p99: 0.0415114464
      ci_low: 0.03950107
      ci_high: 0.041525636
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 13
    name: vit.layers.3
    heaviest_module: vit.layers.3.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5932832
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.01072951
    first_pass_time: 0.055545475
    compiled_bytes: 331152
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.042207925, 0.039281548, 0.04205578, 0.040462172, 0.041324048, 0.041739297]
      mean: 0.04117846166666666
      stddev: 0.0011204076231094951
      min: 0.039281548
      max: 0.042207925
      p50: 0.041531672500000005
      p90: 0.0421318525
      p95: 0.04216988875
      p99: 0.04220031775
      ci_low: 0.039281548
      ci_high: 0.042207925
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68997120
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 14
    name: vit.layers.3.attention.o_proj
    heaviest_module: vit.layers.3.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.003297102
    first_pass_time: 0.019750254
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010956375, 0.010500971, 0.010754286, 0.010644199, 0.010659568, 0.013058897, 0.012795433]
      mean: 0.011338532714285716
      stddev: 0.0010965250016220507
      min: 0.010500971
      max: 0.013058897
      p50: 0.010754286
      p90: 0.0129008186
      p95: 0.0129798578
      p99: 0.01304308916
      ci_low: 0.010500971
      ci_high: 0.013058897
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 15
    name: vit.layers.3.layernorm_after
    heaviest_module: vit.layers.3.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892864
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.00693837
    first_pass_time: 0.074125274
    compiled_bytes: 117808
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.046190514, 0.045606077, 0.045051417, 0.044214448, 0.044436395, 0.046265504]
      mean: 0.045294059166666664
      stddev: 0.0008723204429284954
      min: 0.044214448
      max: 0.046265504
      p50: 0.045328747
      p90: 0.046228009
      p95: 0.0462467565
      p99: 0.0462617545
      ci_low: 0.044214448
      ci_high: 0.046265504
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1880
    leaking: false
  - layer: 16
    name: vit.layers.3.mlp.fc2
    heaviest_module: vit.layers.3.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.006524165
    first_pass_time: 0.050593499
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.040858645, 0.040071099, 0.040271073, 0.039975108, 0.040358658, 0.043321093]
      mean: 0.04080927933333334
      stddev: 0.0012684732970204239
      min: 0.039975108
      max: 0.043321093
      p50: 0.0403148655
      p90: 0.042089869
      p95: 0.042705480999999997
      p99: 0.043197970599999996
      ci_low: 0.039975108
      ci_high: 0.043321093
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 17
    name: vit.layers.4
    heaviest_module: vit.layers.4.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933008
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.011180635
    first_pass_time: 0.054579794
    compiled_bytes: 330976
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.044027727, 0.039900589, 0.040647709, 0.04031719, 0.041008406, 0.041553349]
      mean: 0.041242495000000004
      stddev: 0.0014778103129101526
      min: 0.039900589
      max: 0.044027727
      p50: 0.0408280575
      p90: 0.042790538
      p95: 0.0434091325
      p99: 0.0439040081
      ci_low: 0.039900589
      ci_high: 0.044027727
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68993024
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 18
    name: vit.layers.4.attention.o_proj
    heaviest_module: vit.layers.4.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.010786496
    first_pass_time: 0.019559927
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010666551, 0.010445337, 0.010681379, 0.010426832, 0.010537259, 0.010710043, 0.010566213]
      mean: 0.010576230571428572
      stddev: 0.00011415773677366623
      min: 0.010426832
      max: 0.010710043
      p50: 0.010566213
      p90: 0.0106928446
      p95: 0.0107014438
      p99: 0.01070832316
      ci_low: 0.010426832
      ci_high: 0.010710043
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 19
    name: vit.layers.4.layernorm_after
    heaviest_module: vit.layers.4.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12893296
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.007584151
    first_pass_time: 0.066098914
    compiled_bytes: 117376
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.048388875, 0.044924689, 0.044783676, 0.04637005, 0.046298626, 0.046193249]
      mean: 0.04615986083333334
      stddev: 0.0013001990874858226
      min: 0.044783676
      max: 0.048388875
      p50: 0.0462459375
      p90: 0.0473794625
      p95: 0.04788416875
      p99: 0.04828793375
      ci_low: 0.044783676
      ci_high: 0.048388875
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72458240
    growth_per_pass_bytes: 512
    leaking: false
  - layer: 20
    name: vit.layers.4.mlp.fc2
    heaviest_module: vit.layers.4.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.010576513
    first_pass_time: 0.05054048
    compiled_bytes: 91200
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.041924534, 0.039695815, 0.040456061, 0.040356684, 0.04087702, 0.042829962]
      mean: 0.041023346
      stddev: 0.0011511734474444755
      min: 0.039695815
      max: 0.042829962
      p50: 0.0406665405
      p90: 0.042377248
      p95: 0.042603605
      p99: 0.0427846906
      ci_low: 0.039695815
      ci_high: 0.042829962
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 21
    name: vit.layers.5
    heaviest_module: vit.layers.5.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933008
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.009848868
    first_pass_time: 0.0552657
    compiled_bytes: 330976
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.039517391, 0.039449483, 0.041182213, 0.040683807, 0.041224441, 0.041630292]
      mean: 0.0406146045
      stddev: 0.0009264853613534865
      min: 0.039449483
      max: 0.041630292
      p50: 0.040933010000000006
      p90: 0.0414273665
      p95: 0.041528829249999996
      p99: 0.04160999945
      ci_low: 0.039449483
      ci_high: 0.041630292
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68993024
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 22
    name: vit.layers.5.attention.o_proj
    heaviest_module: vit.layers.5.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.006856577
    first_pass_time: 0.019726639
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010488087, 0.010447391, 0.010459062, 0.01044752, 0.010626075, 0.01074069, 0.010720393]
      mean: 0.010561316857142858
      stddev: 0.00013128915547933206
      min: 0.010447391
      max: 0.01074069
      p50: 0.010488087
      p90: 0.0107285118
      p95: 0.0107346009
      p99: 0.010739472180000001
      ci_low: 0.010447391
      ci_high: 0.01074069
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 23
    name: vit.layers.5.layernorm_after
    heaviest_module: vit.layers.5.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892864
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.006513875000000001
    first_pass_time: 0.065522543
    compiled_bytes: 117808
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.044285792, 0.047293622, 0.044655786, 0.044293487, 0.047081454, 0.045721925]
      mean: 0.04555534433333333
      stddev: 0.0013705197066413413
      min: 0.044285792
      max: 0.047293622
      p50: 0.0451888555
      p90: 0.047187538
      p95: 0.047240580000000004
      p99: 0.0472830136
      ci_low: 0.044285792
      ci_high: 0.047293622
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1880
    leaking: false
  - layer: 24
    name: vit.layers.5.mlp.fc2
    heaviest_module: vit.layers.5.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.006463509
    first_pass_time: 0.05527064
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039835076, 0.039856286, 0.040720146, 0.040266415, 0.040969483, 0.040869816]
      mean: 0.040419537
      stddev: 0.0005055393650437143
      min: 0.039835076
      max: 0.040969483
      p50: 0.0404932805
      p90: 0.0409196495
      p95: 0.04094456625
      p99: 0.04096449965
      ci_low: 0.039835076
      ci_high: 0.040969483
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 25
    name: vit.layers.6
    heaviest_module: vit.layers.6.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5932480
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.0064203
    first_pass_time: 0.053895501
    compiled_bytes: 331504
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.039411622, 0.039829666, 0.04121332, 0.040511675, 0.041568917, 0.041584907]
      mean: 0.040686684499999994
      stddev: 0.0009223205740697198
      min: 0.039411622
      max: 0.041584907
      p50: 0.0408624975
      p90: 0.041576911999999994
      p95: 0.0415809095
      p99: 0.041584107499999995
      ci_low: 0.039411622
      ci_high: 0.041584907
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68993024
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 26
    name: vit.layers.6.attention.o_proj
    heaviest_module: vit.layers.6.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.006646473
    first_pass_time: 0.019650958
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010470975, 0.01053758, 0.010519736, 0.010461536, 0.010716023, 0.010623852, 0.010633099]
      mean: 0.010566114428571428
      stddev: 9.420409633141761e-05
      min: 0.010461536
      max: 0.010716023
      p50: 0.01053758
      p90: 0.0106662686
      p95: 0.0106911458
      p99: 0.010711047559999999
      ci_low: 0.010461536
      ci_high: 0.010716023
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 27
    name: vit.layers.6.layernorm_after
    heaviest_module: vit.layers.6.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892864
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.012371749
    first_pass_time: 0.07593617
    compiled_bytes: 117808
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.045087595, 0.04549505, 0.043641905, 0.044278688, 0.043705264, 0.043968767]
      mean: 0.04436287816666667
      stddev: 0.0007644210677131861
      min: 0.043641905
      max: 0.04549505
      p50: 0.0441237275
      p90: 0.0452913225
      p95: 0.04539318625
      p99: 0.045474677250000005
      ci_low: 0.043641905
      ci_high: 0.04549505
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72466432
    growth_per_pass_bytes: 1880
    leaking: false
  - layer: 28
    name: vit.layers.6.mlp.fc2
    heaviest_module: vit.layers.6.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.009790359
    first_pass_time: 0.058108852
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039744836, 0.039617618, 0.042515683, 0.040060038, 0.040635947, 0.040239574]
      mean: 0.04046894933333334
      stddev: 0.001066389572683016
      min: 0.039617618
      max: 0.042515683
      p50: 0.040149805999999996
      p90: 0.041575815
      p95: 0.042045749
      p99: 0.0424216962
      ci_low: 0.039617618
      ci_high: 0.042515683
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 29
    name: vit.layers.7
    heaviest_module: vit.layers.7.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933120
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.009001609
    first_pass_time: 0.069593767
    compiled_bytes: 330864
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.039385943, 0.039339397, 0.040862443, 0.040684018, 0.041014308, 0.040677846]
      mean: 0.04032732583333333
      stddev: 0.0007577062210391088
      min: 0.039339397
      max: 0.041014308
      p50: 0.040680932
      p90: 0.0409383755
      p95: 0.04097634175
      p99: 0.04100671475
      ci_low: 0.039339397
      ci_high: 0.041014308
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68980736
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 30
    name: vit.layers.7.attention.o_proj
    heaviest_module: vit.layers.7.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.007294468
    first_pass_time: 0.02820643
    compiled_bytes: 91728
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010405812, 0.010422113, 0.010556775, 0.010526298, 0.010705584, 0.010793579, 0.01047953]
      mean: 0.010555670142857144
      stddev: 0.0001449316086405681
      min: 0.010405812
      max: 0.010793579
      p50: 0.010526298
      p90: 0.010740782
      p95: 0.0107671805
      p99: 0.0107882993
      ci_low: 0.010405812
      ci_high: 0.010793579
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 31
    name: vit.layers.7.layernorm_after
    heaviest_module: vit.layers.7.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12892896
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.010739558
    first_pass_time: 0.105911178
    compiled_bytes: 117776
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.047546856, 0.04498884, 0.044745694, 0.044243252, 0.043866566, 0.044473063]
      mean: 0.044977378500000005
      stddev: 0.001317816675279797
      min: 0.043866566
      max: 0.047546856
      p50: 0.044609378500000005
      p90: 0.046267848
      p95: 0.046907352
      p99: 0.0474189552
      ci_low: 0.043866566
      ci_high: 0.047546856
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72450048
    growth_per_pass_bytes: 920
    leaking: false
  - layer: 32
    name: vit.layers.7.mlp.fc2
    heaviest_module: vit.layers.7.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.007441113
    first_pass_time: 0.058447778
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039637195, 0.040043126, 0.040548794, 0.042571708, 0.040681534, 0.040207094]
      mean: 0.0406149085
      stddev: 0.0010283040357170151
      min: 0.039637195
      max: 0.042571708
      p50: 0.040377944
      p90: 0.041626621
      p95: 0.0420991645
      p99: 0.0424771993
      ci_low: 0.039637195
      ci_high: 0.042571708
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 33
    name: vit.layers.8
    heaviest_module: vit.layers.8.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933472
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.006933982
    first_pass_time: 0.069020783
    compiled_bytes: 330512
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.03956035, 0.039172563, 0.040292043, 0.04079711, 0.041156213, 0.040654172]
      mean: 0.04027207516666667
      stddev: 0.0007640991698033477
      min: 0.039172563
      max: 0.041156213
      p50: 0.0404731075
      p90: 0.0409766615
      p95: 0.04106643725
      p99: 0.04113825785
      ci_low: 0.039172563
      ci_high: 0.041156213
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68993024
    growth_per_pass_bytes: 112
    leaking: false
  - layer: 34
    name: vit.layers.8.attention.o_proj
    heaviest_module: vit.layers.8.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.006652344
    first_pass_time: 0.032674289
    compiled_bytes: 91600
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010465654, 0.010417194, 0.01042028, 0.010407997, 0.010580549, 0.010679105, 0.010562436]
      mean: 0.010504745
      stddev: 0.00010421428493573529
      min: 0.010407997
      max: 0.010679105
      p50: 0.010465654
      p90: 0.010619971399999999
      p95: 0.0106495382
      p99: 0.01067319164
      ci_low: 0.010407997
      ci_high: 0.010679105
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 35
    name: vit.layers.8.layernorm_after
    heaviest_module: vit.layers.8.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12893024
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.024546749
    first_pass_time: 0.099619981
    compiled_bytes: 117648
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.044624427, 0.059928775, 0.044623565, 0.045419227, 0.04470064, 0.044074616]
      mean: 0.047228541666666665
      stddev: 0.006236575933352327
      min: 0.044074616
      max: 0.059928775
      p50: 0.044662533500000004
      p90: 0.052674001
      p95: 0.056301387999999994
      p99: 0.059203297599999996
      ci_low: 0.044074616
      ci_high: 0.059928775
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72450048
    growth_per_pass_bytes: 1408
    leaking: false
  - layer: 36
    name: vit.layers.8.mlp.fc2
    heaviest_module: vit.layers.8.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.02141239
    first_pass_time: 0.058887793
    compiled_bytes: 91408
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039641353, 0.050087049, 0.040120852, 0.040439148, 0.04260495, 0.040442675]
      mean: 0.04222267116666666
      stddev: 0.003985593163837847
      min: 0.039641353
      max: 0.050087049
      p50: 0.040440911499999996
      p90: 0.0463459995
      p95: 0.048216524250000004
      p99: 0.04971294405
      ci_low: 0.039641353
      ci_high: 0.050087049
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 37
    name: vit.layers.9
    heaviest_module: vit.layers.9.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.185872
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5932352
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.018242337
    first_pass_time: 0.06997906
    compiled_bytes: 331632
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.039056536, 0.040192736, 0.041055074, 0.042116143, 0.041472436, 0.041494548]
      mean: 0.04089791216666667
      stddev: 0.0011029757722659937
      min: 0.039056536
      max: 0.042116143
      p50: 0.041263755
      p90: 0.0418053455
      p95: 0.04196074425
      p99: 0.04208506325
      ci_low: 0.039056536
      ci_high: 0.042116143
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68976640
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 38
    name: vit.layers.9.attention.o_proj
    heaviest_module: vit.layers.9.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.008218741
    first_pass_time: 0.028485164
    compiled_bytes: 91600
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.01037764, 0.010413126, 0.01046314, 0.010667072, 0.010550193, 0.010531939, 0.01065542]
      mean: 0.010522647142857144
      stddev: 0.00011246876312474286
      min: 0.01037764
      max: 0.010667072
      p50: 0.010531939
      p90: 0.010660080800000001
      p95: 0.0106635764
      p99: 0.01066637288
      ci_low: 0.01037764
      ci_high: 0.010667072
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 39
    name: vit.layers.9.layernorm_after
    heaviest_module: vit.layers.9.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12893024
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.029807714000000003
    first_pass_time: 0.09862241
    compiled_bytes: 117648
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.043902944, 0.044694728, 0.043504417, 0.046186255, 0.043918643, 0.045265689]
      mean: 0.04457877933333334
      stddev: 0.001011538907016566
      min: 0.043504417
      max: 0.046186255
      p50: 0.0443066855
      p90: 0.045725972000000004
      p95: 0.0459561135
      p99: 0.0461402267
      ci_low: 0.043504417
      ci_high: 0.046186255
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72450048
    growth_per_pass_bytes: 1408
    leaking: false
  - layer: 40
    name: vit.layers.9.mlp.fc2
    heaviest_module: vit.layers.9.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475056
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.01896944
    first_pass_time: 0.058265324
    compiled_bytes: 91488
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039246001, 0.040271495, 0.040084294, 0.040427828, 0.040542182, 0.04002406]
      mean: 0.04009931
      stddev: 0.000462110733735973
      min: 0.039246001
      max: 0.040542182
      p50: 0.0401778945
      p90: 0.040485005000000004
      p95: 0.0405135935
      p99: 0.040536464300000005
      ci_low: 0.039246001
      ci_high: 0.040542182
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 128
    leaking: false
  - layer: 41
    name: vit.layers.10
    heaviest_module: vit.layers.10.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.184672
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144535552
    overhead_bytes: 5929104
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.023060651999999997
    first_pass_time: 0.070190817
    compiled_bytes: 331984
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.039353413, 0.040540098, 0.040914661, 0.040703404, 0.041027803, 0.040544146]
      mean: 0.040513920833333335
      stddev: 0.0006014895957256185
      min: 0.039353413
      max: 0.041027803
      p50: 0.040623775
      p90: 0.040971231999999996
      p95: 0.0409995175
      p99: 0.0410221459
      ci_low: 0.039353413
      ci_high: 0.041027803
      ci_level: 0.9688
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100265984
      after_release: 93175808
      after_trim: 69001216
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 42
    name: vit.layers.10.attention.o_proj
    heaviest_module: vit.layers.10.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.006337925
    first_pass_time: 0.028886296
    compiled_bytes: 91184
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.010415851, 0.010455435, 0.012313038, 0.010432162, 0.010574007, 0.010642797, 0.010530917]
      mean: 0.010766315285714286
      stddev: 0.000686917381910594
      min: 0.010415851
      max: 0.012313038
      p50: 0.010530917
      p90: 0.0113108934
      p95: 0.0118119657
      p99: 0.012212823539999999
      ci_low: 0.010415851
      ci_high: 0.012313038
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 43
    name: vit.layers.10.layernorm_after
    heaviest_module: vit.layers.10.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12893024
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.028924136
    first_pass_time: 0.101584064
    compiled_bytes: 117648
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.044521353, 0.044907087, 0.044198418, 0.045456287, 0.045985158]
      mean: 0.0450136606
      stddev: 0.0007172988446723566
      min: 0.044198418
      max: 0.045985158
      p50: 0.044907087
      p90: 0.0457736096
      p95: 0.0458793838
      p99: 0.045964003159999996
      ci_low: 0.044198418
      ci_high: 0.045985158
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72454144
    growth_per_pass_bytes: 2648
    leaking: false
  - layer: 44
    name: vit.layers.10.mlp.fc2
    heaviest_module: vit.layers.10.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[197, 768]]
    memory: 9.475072
    time: 0.040427828
    complete: true
    weights_bytes: 9440256
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 169472000
    overhead_bytes: 0
    bytes_in: 24207360
    bytes_out: 4841472
    load_time: 0.019068235
    first_pass_time: 0.058775943
    compiled_bytes: 91568
    warmup_passes: 2
    pool:
      first_layer: 4
      layers: 11
      margin: 0.0236
      scatter: 0.0086
    timing:
      samples: [0.039550874, 0.039945863, 0.03984788, 0.040298494, 0.041434676]
      mean: 0.0402155574
      stddev: 0.0007319245867203791
      min: 0.039550874
      max: 0.041434676
      p50: 0.039945863
      p90: 0.040980203199999996
      p95: 0.0412074396
      p99: 0.04138922872
      ci_low: 0.039550874
      ci_high: 0.041434676
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76165120
      after_passes: 87932928
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 240
    leaking: false
  - layer: 45
    name: vit.layers.11
    heaviest_module: vit.layers.11.attention.q_proj
    shape_in: [[197, 768]]
    shape_out: [[197, 768], [197, 768]]
    memory: 7.184672
    time: 0.040756494
    complete: true
    weights_bytes: 7093248
    shared_weights: {}
    peak_bytes: 19576192
    peak_rss_bytes: 144539648
    overhead_bytes: 5933840
    bytes_in: 4841472
    bytes_out: 9682944
    load_time: 0.020150584
    first_pass_time: 0.069980332
    compiled_bytes: 331344
    warmup_passes: 3
    pool:
      first_layer: 5
      layers: 11
      margin: 0.0248
      scatter: 0.0074
    timing:
      samples: [0.042057673, 0.040756494, 0.040342107, 0.040525191, 0.041665178]
      mean: 0.0410693286
      stddev: 0.0007507768694307895
      min: 0.040342107
      max: 0.042057673
      p50: 0.040756494
      p90: 0.041900675
      p95: 0.041979173999999994
      p99: 0.0420419732
      ci_low: 0.040342107
      ci_high: 0.042057673
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 73904128
      after_passes: 100270080
      after_release: 93179904
      after_trim: 68993024
    growth_per_pass_bytes: 104
    leaking: false
  - layer: 46
    name: vit.layers.11.attention.o_proj
    heaviest_module: vit.layers.11.attention.o_proj
    shape_in: [[197, 768], [197, 768]]
    shape_out: [[197, 768]]
    memory: 2.397216
    time: 0.010555442
    complete: true
    weights_bytes: 2362368
    shared_weights: {}
    peak_bytes: 9682944
    peak_rss_bytes: 133345280
    overhead_bytes: 0
    bytes_in: 9682944
    bytes_out: 4841472
    load_time: 0.006526268
    first_pass_time: 0.036577558
    compiled_bytes: 91184
    warmup_passes: 3
    pool:
      first_layer: 2
      layers: 12
      margin: 0.0096
      scatter: 0.0096
    timing:
      samples: [0.01044723, 0.010478038, 0.010451808, 0.010593935, 0.010622278, 0.010437802, 0.010435709]
      mean: 0.010495257142857144
      stddev: 7.875026533802654e-05
      min: 0.010435709
      max: 0.010622278
      p50: 0.010451808
      p90: 0.0106052722
      p95: 0.0106137751
      p99: 0.010620577420000001
      ci_low: 0.010435709
      ci_high: 0.010622278
      ci_level: 0.9844
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 69087232
      after_passes: 80855040
      after_release: 78491648
      after_trim: 68804608
    growth_per_pass_bytes: 0
    leaking: false
  - layer: 47
    name: vit.layers.11.layernorm_after
    heaviest_module: vit.layers.11.mlp.fc1
    shape_in: [[197, 768]]
    shape_out: [[197, 3072], [197, 768]]
    memory: 9.496848
    time: 0.044915888
    complete: true
    weights_bytes: 9455616
    shared_weights: {}
    peak_bytes: 38731776
    peak_rss_bytes: 172752896
    overhead_bytes: 12893024
    bytes_in: 4841472
    bytes_out: 24207360
    load_time: 0.019002914
    first_pass_time: 0.100269719
    compiled_bytes: 117648
    warmup_passes: 2
    pool:
      first_layer: 3
      layers: 12
      margin: 0.0143
      scatter: 0.0136
    timing:
      samples: [0.044878142, 0.044013711, 0.044649764, 0.048658752, 0.046063625]
      mean: 0.0456527988
      stddev: 0.0018369345110198403
      min: 0.044013711
      max: 0.048658752
      p50: 0.044878142
      p90: 0.0476207012
      p95: 0.0481397266
      p99: 0.04855494692
      ci_low: 0.044013711
      ci_high: 0.048658752
      ci_level: 0.9375
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 76177408
      after_passes: 125431808
      after_release: 115990528
      after_trim: 72454144
    growth_per_pass_bytes: 2648
    leaking: false
  - layer: 48
    name: vit.layers.11.mlp.fc2
    heaviest_module: vit.layers.11.mlp.fc2
    shape_in: [[197, 3072], [197, 768]]
    shape_out: [[1000]]
    memory: 12.578592
    time: 0.0410762835
    complete: true
    weights_bytes: 12522400
    shared_weights: {}
    peak_bytes: 9695552
    peak_rss_bytes: 179052544
    overhead_bytes: 6341824
    bytes_in: 24207360
    bytes_out: 32000
    load_time: 0.024203215
    first_pass_time: 0.059885553
    compiled_bytes: 191200
    warmup_passes: 5
    timing:
      samples: [0.040608155, 0.040788574, 0.040662026, 0.040576786, 0.04162371, 0.041600757, 0.04160229, 0.041607159, 0.040852423, 0.041300144]
      mean: 0.041122202399999995
      stddev: 0.00046373238577035724
      min: 0.040576786
      max: 0.04162371
      p50: 0.0410762835
      p90: 0.041608814099999995
      p95: 0.04161626205
      p99: 0.04162222041
      ci_low: 0.040608155
      ci_high: 0.041607159
      ci_level: 0.9785
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66723840
      after_load: 79241216
      after_passes: 95911936
      after_release: 83394560
      after_trim: 68907008
    growth_per_pass_bytes: 0
    leaking: false
ranges:
  - layer_start: 1
    layer_end: 48
    name: vit.embeddings
    shape_in: [[3, 224, 224]]
    shape_out: [[1000]]
    memory: 348.563408
    time: 1.6721967850000001
    complete: true
    weights_bytes: 346270624
    shared_weights: {}
    peak_bytes: 43573248
    peak_rss_bytes: 549683200
    overhead_bytes: 37217424
    bytes_in: 4816896
    bytes_out: 32000
    load_time: 0.640735304
    first_pass_time: 1.782190503
    compiled_bytes: 8864672
    warmup_passes: 4
    timing:
      samples: [1.620741324, 1.643381938, 1.638807872, 1.648111757, 1.727397168, 1.7008506, 1.686140697, 1.676913284, 1.674023285, 1.670370285]
      mean: 1.668673821
      stddev: 0.031868181366663424
      min: 1.620741324
      max: 1.727397168
      p50: 1.6721967850000001
      p90: 1.7035052568
      p95: 1.7154512124
      p99: 1.72500797688
      ci_low: 1.638807872
      ci_high: 1.7008506
      ci_level: 0.9785
    factors:
      - stages: 1
        factor: 1.0048
        error: 0.0
    memory_phases:
      before_load: 66740224
      after_load: 415186944
      after_passes: 492240896
      after_release: 146767872
      after_trim: 75784192
    growth_per_pass_bytes: 0
    leaking: false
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
