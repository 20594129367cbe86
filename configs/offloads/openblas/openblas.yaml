# The matrix products go to the system's OpenBLAS (Debian's libopenblas-dev); the rest stays ours.
name: perceptron
functions:
  classify: {python: model.py:perceptron}

offloads:
  openblas:
    headers: [cblas.h]
    device_libraries: [openblas]
    rules:
      - match: matmul
        dtypes: [float32]
        shapes: {in0: [m..., k], in1: [k, n]}
        call: |
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, {m}, {n}, {k},
                      1, {in0}, {k}, {in1}, {n}, 0, {out0}, {n})
      # As PyTorch exports its linear layers.
      - match: matmul
        name: matmul_transposed
        dtypes: [float32]
        attrs: {trans_b: 1}
        shapes: {in0: [m..., k], in1: [n, k]}
        call: |
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, {m}, {n}, {k},
                      1, {in0}, {k}, {in1}, {k}, 0, {out0}, {n})
