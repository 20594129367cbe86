# Bundles that do not depend on the machine that builds them.
out: dist/portable
functions:
  classify:
    python: convnet.py:classifier
    dims: {batch: 1}
targets:
  x86:
    target: llvm -mtriple=x86_64-linux-gnu
    cpus: [x86-64-v2, x86-64-v3, x86-64-v4]  # one library; the best code is chosen when it opens
  pi:
    target: {kind: llvm, mtriple: aarch64-linux-gnu, mcpu: cortex-a72}
