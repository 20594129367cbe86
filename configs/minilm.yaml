# A sentence encoder from the Hugging Face hub (90 MB). Both variants share one copy of the weights.
out: dist/minilm
functions:
  embed:
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims: {sequence_length: 1..512}
    variants:
      embed_128: {dims: {batch_size: 1, sequence_length: 128}}
      embed_any: {}
