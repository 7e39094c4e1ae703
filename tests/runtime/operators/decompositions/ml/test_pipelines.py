"""scikit-learn models, converted by skl2onnx, against onnxruntime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.ml import assert_model_matches
from tests.support.nodes import make_normal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X, UNSEEN = make_normal(80, 4), make_normal(30, 4)
TARGET = X[:, 0] * X[:, 1] + X[:, 2]
BINARY = (TARGET > 0).astype(np.int64)
NAMES = np.array(["low", "middle", "high"])[np.digitize(TARGET, [-0.5, 0.5])]
SMALL = {"n_estimators": 8, "random_state": 0}


def check_estimator(estimator, x, y, unseen, **conversion):
    model = to_onnx(estimator.fit(x, y), x[:1], **conversion)
    assert_model_matches(model.SerializeToString(), {"X": unseen})


@pytest.mark.parametrize("y", [BINARY, NAMES], ids=["binary", "named"])
@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(**SMALL),
        ensemble.GradientBoostingClassifier(**SMALL),
        linear_model.LogisticRegression(),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(kernel="poly", probability=True, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifiers(estimator, y):
    check_estimator(estimator, X, y, UNSEEN)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.ExtraTreesRegressor(**SMALL),
        ensemble.GradientBoostingRegressor(**SMALL),
        linear_model.Ridge(),
        svm.SVR(),
        svm.OneClassSVM(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors(estimator):
    check_estimator(estimator, X, TARGET, UNSEEN)


@pytest.mark.parametrize("last", [linear_model.LogisticRegression(), ensemble.GradientBoostingClassifier(**SMALL)])
@pytest.mark.parametrize("first", [preprocessing.StandardScaler(), preprocessing.OneHotEncoder(sparse_output=False)])
def test_numeric_pipeline_is_one_region(first, last):
    x = X.round().astype(np.int64 if isinstance(first, preprocessing.OneHotEncoder) else "f")
    pipeline = make_pipeline(first, last).fit(x, np.digitize(TARGET, [-0.5, 0.5]))
    model = to_onnx(pipeline, x[:1], options={"zipmap": False}).SerializeToString()
    assert_model_matches(model, {"X": x})
    session = create_compiled_session(model)
    session.run(None, {"X": x})
    assert_all_compiled(session)
    assert len({record.region for record in session.placement() if record.provider}) == 1


def test_missing_values():
    steps = SimpleImputer(), preprocessing.StandardScaler(), preprocessing.Normalizer()
    x, unseen = (np.where(rows > 1, np.float32(np.nan), rows) for rows in (X, UNSEEN))
    check_estimator(make_pipeline(*steps, linear_model.LogisticRegression()), x, NAMES, unseen)


@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
)
def test_categories(encoder):
    colours = np.array(["red", "green", "blue", "mauve"], object)
    x, unseen = colours[np.digitize(X, [-0.5, 0.5])], colours[np.digitize(UNSEEN, [-1, 0, 1])]
    pipeline = make_pipeline(encoder, ensemble.RandomForestClassifier(**SMALL))
    check_estimator(pipeline, x, NAMES, unseen, initial_types=[("X", StringTensorType([None, 4]))])


@pytest.mark.parametrize(
    "steps",
    [
        (TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression()),
        (CountVectorizer(stop_words=["the"]), MultinomialNB()),
    ],
)
def test_text(steps):
    words = ["The", "cat", "sat,", "on", "a", "MAT.", "dogs", "bark", "x2"]
    texts = np.array(list(map(" ".join, np.random.default_rng(0).choice(words, (90, 6)))), object)
    conversion = {
        "initial_types": [("X", StringTensorType([None]))],
        "options": {id(steps[0]): {"locale": "C"}},
    }
    check_estimator(make_pipeline(*steps), texts[:80], NAMES, texts[80:], **conversion)
