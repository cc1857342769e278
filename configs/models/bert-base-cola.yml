name: textattack/bert-base-uncased-CoLA
class: BertForSequenceClassification
config:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  vocab_size: 30522
  max_position_embeddings: 512
  num_labels: 2
inputs:
  - {name: input_ids, tokens: 128}
output: logits
blocks: bert.encoder.layer
block_cuts: [attention.output, intermediate, output]
