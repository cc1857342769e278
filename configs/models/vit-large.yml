name: google/vit-large-patch16-224
class: ViTForImageClassification
config:
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 16
  intermediate_size: 4096
  image_size: 224
  patch_size: 16
  num_labels: 1000
inputs:
  - {name: pixel_values, shape: [3, 224, 224]}
output: logits
blocks: vit.layers
block_cuts: [attention.o_proj, layernorm_after, mlp.fc2]
