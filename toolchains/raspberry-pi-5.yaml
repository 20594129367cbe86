description: Raspberry Pi 5, with a 64-bit system
target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76
