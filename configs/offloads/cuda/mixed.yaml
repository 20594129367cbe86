# A CUDA kernel of your own, host code, cuBLAS and our kernels in one model. It needs nvcc.
# Run "python models.py" here first.
functions:
  features: {model: dist/features.onnx}   # all on the GPU, so a CUDA graph replays it
  classify: {model: dist/classify.onnx}   # its softmax runs on the host

targets:
  gpu:
    target: cuda -arch=${CUDA_ARCH:-sm_90} -libs=cublas
    cuda_graph: true
    offload: [kernel, host]

offloads:
  kernel:
    memory: device
    capture: true             # the wrapper does nothing but enqueue work on {stream}
    headers: [wrappers.h]
    sources: [tanh_add.cu]
    rules:
      - match: [tanh, add]
        dtypes: [float32]
        status: true
        call: tanh_add({in0}, {in1}, {out0}, {out0.size}, {stream})
  host:
    memory: host
    headers: [wrappers.h]
    sources: [softmax.c]
    rules:
      - match: softmax
        dtypes: [float32]
        shapes: {in0: [rows..., columns]}
        call: host_softmax({in0}, {out0}, {rows}, {columns})
