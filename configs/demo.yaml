# What "make demo" builds: a network in two variants and a kernel, in one library.
out: dist/demo
functions:
  classify:
    python: convnet.py:classifier
    dims: {batch: 1..32}
    variants:
      classify_b1: {dims: {batch: 1}}
      classify_any: {}
  bmm:
    python: kernels.py:batch_matmul
    args: {d1: 128, d2: 96}
