description: StarFive VisionFive 2, a RISC-V board without vectors
target: llvm -mtriple=riscv64-linux-gnu -mcpu=sifive-u74
