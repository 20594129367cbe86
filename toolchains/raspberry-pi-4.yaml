description: Raspberry Pi 4, with a 64-bit system
target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72
