description: AWS Graviton3
target: llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1
