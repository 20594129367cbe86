description: Banana Pi BPI-F3, a RISC-V board with vectors
target: llvm -mtriple=riscv64-linux-gnu -march=rv64gcv
