description: AWS Graviton4
target: llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v2
