# Two variants of one kernel in one libbmm.so. Calling "bmm" picks the one that fits.
out: dist/bmm
functions:
  bmm:
    python: kernels.py:batch_matmul
    args: {d2: 512}
    variants:
      bmm1: {args: {d1: 2048}}
      bmm2: {args: {d1: 1024}}
