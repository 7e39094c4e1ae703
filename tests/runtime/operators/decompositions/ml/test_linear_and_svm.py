"""Linear models and support vector machines, against onnxruntime."""

import pytest

import partita
from tests.support.ml import ML, assert_node_matches
from tests.support.nodes import make_floats, make_normal, run_numpy

X = make_normal(9, 3)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def make_values(count, seed=0):
    return make_normal(count, seed=seed).tolist()


def make_linear(count):
    return {"coefficients": make_values(3 * count), "intercepts": make_values(count), **ML}


def make_svc(classes):
    return {
        "classlabels_ints": [5, 7, 2, 9][:classes],
        "vectors_per_class": [2, 1, 3, 2][:classes],
        "support_vectors": make_values(3 * (vectors := sum([2, 1, 3, 2][:classes]))),
        "coefficients": make_values((classes - 1) * vectors, seed=1),
        "rho": make_values(classes * (classes - 1) // 2, seed=2),
        "kernel_params": [0.3, 0.5, 3.0],
        "outputs": 2,
        **ML,
    }


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 2, 4])
def test_linear_models(count, transform):
    node = make_linear(count) | {"post_transform": transform}
    assert_node_matches("LinearRegressor", X, targets=count, **node)
    labels = list("dbca"[: max(count, 2)])
    assert_node_matches("LinearClassifier", X, classlabels_strings=labels, outputs=2, **node)


@pytest.mark.parametrize("transform", ["PROBIT", "SOFTMAX_ZERO"])
def test_transforms_of_probabilities(transform):
    identity = {"coefficients": [1.0, 0.0, 0.0, 1.0], "targets": 2, **ML}
    x = make_floats(0.1, 0.9, 0, 0.3, 0.6, 0.999).reshape(3, 2)
    assert_node_matches("LinearRegressor", x, post_transform=transform, **identity)


@pytest.mark.parametrize("x", [X[0], X.astype("f8"), (X * 3).astype("i8")])
def test_single_row_and_other_dtypes(x):
    assert_node_matches("LinearClassifier", x, classlabels_ints=[4, 1, 8], outputs=2, **make_linear(3))
    assert_node_matches("SVMClassifier", x, **make_svc(3))


@pytest.mark.parametrize(("kernel", "transform"), list(zip(KERNELS, TRANSFORMS, strict=True)))
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("calibrated", [False, True])
def test_svm_classifier(kernel, transform, classes, calibrated):
    node = make_svc(classes) | {"kernel_type": kernel, "post_transform": transform}
    if calibrated:
        node |= {
            "prob_a": make_values(len(node["rho"]), 3),
            "prob_b": make_values(len(node["rho"]), 4),
        }
    assert_node_matches("SVMClassifier", X, **node)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sign", [abs, float])
def test_svm_classifier_without_vectors(classes, sign):
    node = make_svc(classes) | {"vectors_per_class": None, "support_vectors": None}
    node["coefficients"] = list(map(sign, make_values(3 * classes)))
    assert_node_matches("SVMClassifier", X, **node)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kernel, one_class):
    node = {"coefficients": make_values(3), "rho": [0.2], "kernel_params": [0.3, 0.5, 2.0], **ML}
    node |= {"kernel_type": kernel, "one_class": one_class}
    assert_node_matches("SVMRegressor", X, n_supports=3, support_vectors=make_values(9), **node)
    assert_node_matches("SVMRegressor", X, **node)


@pytest.mark.parametrize(
    ("op_type", "node", "cause"),
    [
        ("LinearRegressor", make_linear(2), "3 features but coefficients is for 6"),
        ("LinearRegressor", make_linear(1) | {"post_transform": "CUBE"}, "'CUBE' is not one of"),
        ("LinearRegressor", make_linear(1) | {"intercepts": [1.0, 2.0]}, "intercepts has 2 values; expected 0 or 1"),
        ("LinearClassifier", make_linear(2), "labels must be given once"),
        ("SVMClassifier", make_svc(3) | {"rho": [1.0]}, "rho has 1 values for 3"),
        ("SVMClassifier", make_svc(3) | {"coefficients": [1.0]}, "coefficients has 1 values for 6 vectors"),
        ("SVMClassifier", make_svc(3) | {"kernel_type": "SINC"}, "'SINC' is not"),
        ("SVMClassifier", make_svc(3) | {"prob_a": [1.0]}, "prob_a has 1 values and prob_b has 0; expected 3 each"),
    ],
)
def test_error_names_node_and_cause(op_type, node, cause):
    with pytest.raises(partita.PartitaError, match=f"{op_type}.*{cause}"):
        run_numpy(op_type, X, **node)
