# A first look that needs no download: shardprof profile --config configs/sweeps/quick.yml
model_name: facebook/deit-tiny-distilled-patch16-224
random_weights: true
batch_size: 1
iterations: 3
results_yml: results/quick.yml
