name: google/vit-huge-patch14-224-in21k
class: ViTForImageClassification
checkpoint:
  # The checkpoint has no classifier. PipeEdge runs one over the ImageNet-21k labels.
  missing_head: classifier
  config: {num_labels: 21843}
config:
  hidden_size: 1280
  num_hidden_layers: 32
  num_attention_heads: 16
  intermediate_size: 5120
  image_size: 224
  patch_size: 14
  num_labels: 21843
inputs:
  - {name: pixel_values, shape: [3, 224, 224]}
output: logits
blocks: vit.layers
block_cuts: [attention.o_proj, layernorm_after, mlp.fc2]
