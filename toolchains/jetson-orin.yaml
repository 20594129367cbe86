description: The CPU of Jetson Orin
target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a78
