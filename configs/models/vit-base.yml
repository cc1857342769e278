name: google/vit-base-patch16-224
class: ViTForImageClassification
config:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  image_size: 224
  patch_size: 16
  num_labels: 1000
inputs:
  - {name: pixel_values, shape: [3, 224, 224]}
output: logits
blocks: vit.layers
block_cuts: [attention.o_proj, layernorm_after, mlp.fc2]
