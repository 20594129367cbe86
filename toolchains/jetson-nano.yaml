description: The CPU of Jetson Nano and TX1
target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a57
