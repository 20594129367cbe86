description: Raspberry Pi 2 and later, with a 32-bit system
target: llvm -mtriple=armv7a-linux-gnueabihf -mcpu=cortex-a7
