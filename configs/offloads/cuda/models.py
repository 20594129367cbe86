"""Write the example's two models into dist/, with seeded weights."""

from pathlib import Path

import numpy as np
import onnx

FEATURES = """
    [dense1] a = MatMul(x, w1)
    [relu] b = Relu(a)
    [dense2] c = MatMul(b, w2)
    [tanh] d = Tanh(c)
    [residual] e = Add(d, b)
    [dense3] logits = MatMul(e, w3)
"""
GRAPHS = {
    "features": f"(float[batch, 16] y) {{ {FEATURES} [gate] y = Sigmoid(logits) }}",
    "classify": f"""(float[batch, 16] y) {{
        {FEATURES} [softmax] scores = Softmax(logits) [root] y = Sqrt(scores) }}""",
}
SHAPES = {"w1": (64, 128), "w2": (128, 128), "w3": (128, 16)}

folder = Path(__file__).parent / "dist"
folder.mkdir(exist_ok=True)
for name, graph in GRAPHS.items():
    head = f'<ir_version: 10, opset_import: ["": 17]> {name} (float[batch, 64] x) =>'
    model, random = onnx.parser.parse_model(f"{head} {graph}"), np.random.default_rng(0)
    for weight, shape in SHAPES.items():
        values = (random.standard_normal(shape) / np.sqrt(shape[0])).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, folder / f"{name}.onnx")
