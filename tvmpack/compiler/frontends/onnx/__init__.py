"""The ONNX front end: one file of converters for each family of operators."""
