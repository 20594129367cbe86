description: The CPU of Jetson Xavier
target: llvm -mtriple=aarch64-linux-gnu -mcpu=carmel
