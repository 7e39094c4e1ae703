"""Train a small network on handwritten digits, then run it as an ONNX model. Works offline."""

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import partita

NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 64] pixels) => (float[batch, 10] probabilities) {
    [hidden] h = Gemm(pixels, w0, b0)
    [activation] a = Relu(h)
    [scores] s = Gemm(a, w1, b1)
    [normalise] probabilities = Softmax(s)
}
"""


def to_onnx(classifier: MLPClassifier) -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    for prefix, arrays in ("w", classifier.coefs_), ("b", classifier.intercepts_):
        for layer, array in enumerate(arrays):
            tensor = onnx.numpy_helper.from_array(array.astype(np.float32), f"{prefix}{layer}")
            model.graph.initializer.append(tensor)
    return model


pixels, labels = load_digits(return_X_y=True)  # Ships inside scikit-learn.
train, test, train_labels, test_labels = train_test_split(pixels / 16, labels, random_state=0)
classifier = MLPClassifier((64,), learning_rate_init=0.01, tol=0.01, random_state=0)
classifier.fit(train, train_labels)

session = partita.InferenceSession(to_onnx(classifier))
[probabilities] = session.run(None, {"pixels": test.astype(np.float32)})

predicted = probabilities.argmax(axis=1)
print("Predicted:", predicted[:12])
print("Written:  ", test_labels[:12])
print(f"Accuracy on {len(test)} unseen digits: {np.mean(predicted == test_labels):.1%}\n")
for record in session.placement():
    print(f"{record.node:<12}{record.op_type:<9}{record.provider} ({record.tier})")
