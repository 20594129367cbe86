description: AWS Graviton2
target: llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1
