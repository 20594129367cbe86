# bmm.yaml for NVIDIA's GPUs, in float32 and float16. Building it needs no GPU.
name: bmm
out: dist/bmm_cuda
functions:
  bmm:
    python: kernels.py:batch_matmul
    args: {d2: 512}
    variants:
      bmm1: {args: {d1: 2048}}
      bmm2: {args: {d1: 1024}}
      bmm1_half: {args: {d1: 2048, dtype: float16}}
      bmm2_half: {args: {d1: 1024, dtype: float16}}
targets:
  gpu:
    target: cuda
    archs: [sm_80, sm_90]
