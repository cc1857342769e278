name: facebook/deit-tiny-distilled-patch16-224
class: DeiTForImageClassification
checkpoint:
  # Of the two heads in the checkpoint, PipeEdge runs only the one on the class token.
  rename: {cls_classifier: classifier}
config:
  hidden_size: 192
  num_hidden_layers: 12
  num_attention_heads: 3
  intermediate_size: 768
  image_size: 224
  patch_size: 16
  num_labels: 1000
inputs:
  - {name: pixel_values, shape: [3, 224, 224]}
output: logits
blocks: deit.layers
block_cuts: [attention.o_proj, layernorm_after, mlp.fc2]
