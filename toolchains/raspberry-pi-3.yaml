description: Raspberry Pi 3 and Zero 2, with a 64-bit system
target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53
