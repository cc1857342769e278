# A long sweep on a small machine, of layers made elsewhere. Flags win over these keys:
#   shardprof profile --config configs/sweeps/edge-board.yml -M path/to/layers
model_name: google/vit-base-patch16-224
model_file: layers
shape_input: [3, 224, 224]
mode: [individual, range]
threads: 4
iterations: 30
memory_budget: 1.5 GiB
timeout: 600
results_yml: results/edge-board.yml
