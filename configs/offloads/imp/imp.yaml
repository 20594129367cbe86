# (w + x) * y on a vendor's library. Run "make" here first, which builds libImp.so.
name: imp
files:
  library: "{name}_compiled.so"
  graph: "{entry}_graph.json"
  params: "{name}_param.params"

functions:
  imp: {python: model.py:add_multiply}

targets:
  native: {target: llvm, offload: [imp]}
  board: {target: llvm -mtriple=aarch64-linux-gnu, toolchain: board, offload: [imp]}
  riscv: {target: llvm -mtriple=riscv64-linux-gnu, offload: [imp]}

toolchains:
  # For a Poky SDK, set IMP_CC to its aarch64-poky-linux-gcc and IMP_SYSROOT to its target sysroot.
  board:
    cc: ${IMP_CC:-aarch64-linux-gnu-gcc}
    sysroot: ${IMP_SYSROOT:-}
    cflags: [-mcpu=cortex-a57, -fstack-protector-strong]
    ldflags: ["-Wl,-O1", "-Wl,--hash-style=gnu"]

offloads:
  imp:
    headers: [imp.h]
    include_dirs: [vendor]
    libraries: ["dist/vendor/{triple}/libImp.so"]
    rules:
      - match: add
        dtypes: [int32]
        call: imp_add({in0}, {in1}, {out0}, {out0.size})
      - match: mul
        dtypes: [int32]
        call: imp_multiply({in0}, {in1}, {out0}, {out0.size})
