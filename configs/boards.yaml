# A network and two variants of a kernel, for every kind of Linux board. "tvmpack verify" runs them
# under qemu-user. With TOOLCHAIN=gcc-cross, the distribution's cross compilers link those for glibc.
out: dist/boards
functions:
  classify:
    python: convnet.py:classifier
    dims: {batch: 1}
  bmm:
    python: kernels.py:batch_matmul
    args: {d2: 40}
    variants:
      bmm1: {args: {d1: 64}}
      bmm2: {args: {d1: 32}}

x-glibc: &glibc
  toolchain: ${TOOLCHAIN:-zig}

targets:
  x86: {<<: *glibc, target: llvm -mtriple=x86_64-linux-gnu}
  aarch64: {<<: *glibc, target: llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72}
  armv7: {<<: *glibc, target: llvm -mtriple=armv7a-linux-gnueabihf -mfpu=neon-vfpv4}
  riscv: {<<: *glibc, target: llvm -mtriple=riscv64-linux-gnu}
  riscv-vectors: {<<: *glibc, target: llvm -mtriple=riscv64-linux-gnu -march=rv64gcv}
  x86-musl: {target: llvm -mtriple=x86_64-linux-musl}
  aarch64-musl: {target: llvm -mtriple=aarch64-linux-musl}
  armv7-musl: {target: llvm -mtriple=armv7a-linux-musleabihf}
  riscv-musl: {target: llvm -mtriple=riscv64-linux-musl}
