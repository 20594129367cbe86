"""How large the files that users give may be. docs/security.md lists these."""

RECIPE_BYTES = 1 << 20
# These three count an alias each time that it is used.
RECIPE_VALUES = 200_000
RECIPE_CHARACTERS = 8 << 20
RECIPE_DEPTH = 32
TARGETS = 256
ENTRIES = 4096
# File systems allow 255, and a folder's name gets a prefix while it is written.
FILE_NAME_BYTES = 200

# Tuning's records and results, and a benchmark's baseline.
MEASUREMENT_BYTES = 64 << 20

# Protobuf's own.
ONNX_BYTES = 2**31 - 1
# Those of a model's functions count for each call, and those of an unrolled loop for each turn.
NODES = 200_000
FUNCTION_DEPTH = 64
# NumPy's own.
AXES = 64
# All that a process can address. It keeps every offset far from overflowing.
TENSOR_BYTES = 1 << 48
# A file may grow to GROWTH times its size as it is read, and by SPARE_BYTES more.
GROWTH = 64
SPARE_BYTES = 256 << 20
