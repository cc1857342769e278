name: bert-large-uncased
aliases: [google-bert/bert-large-uncased]
class: BertModel
checkpoint:
  repo: google-bert/bert-large-uncased
config:
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 16
  intermediate_size: 4096
  vocab_size: 30522
  max_position_embeddings: 512
inputs:
  - {name: input_ids, tokens: 128}
output: pooler_output
blocks: encoder.layer
block_cuts: [attention.output, intermediate, output]
