name: bert-base-uncased
aliases: [google-bert/bert-base-uncased]
class: BertModel
checkpoint:
  repo: google-bert/bert-base-uncased
config:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  vocab_size: 30522
  max_position_embeddings: 512
inputs:
  - {name: input_ids, tokens: 128}
output: pooler_output
blocks: encoder.layer
block_cuts: [attention.output, intermediate, output]
