"""The string operators and TfIdfVectorizer, against onnxruntime."""

import numpy as np
import pytest

import partita
from tests.support.nodes import assert_matches_onnxruntime, run_numpy


def make_strings(*items):
    return np.array(items, object)


SAMPLES = make_strings("a-b--c", "", "  two  words ", "Straße-Ü", "-", "x y z w").reshape(2, 3)


def test_concat_broadcasts():
    assert run_numpy("StringConcat", make_strings(["a"], ["é"]), make_strings("", "b"))[0].tolist() == [
        ["a", "ab"],
        ["é", "éb"],
    ]
    assert_matches_onnxruntime("StringConcat", SAMPLES, SAMPLES[0])


@pytest.mark.parametrize("delimiter", [None, "", "-", "--", " "])
@pytest.mark.parametrize("maxsplit", [None, 0, 1, 2])
def test_split(delimiter, maxsplit):
    node = {"delimiter": delimiter, "maxsplit": maxsplit, "outputs": 2}
    assert_matches_onnxruntime("StringSplit", SAMPLES, **node)


@pytest.mark.parametrize("pattern", [r"[\w-]+", r"\pL+-\pL", r"(?i)X.*", "", r"[[:alpha:] ]*"])
def test_regex(pattern):
    assert_matches_onnxruntime("RegexFullMatch", SAMPLES, pattern=pattern)


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("is_case_sensitive", [0, 1])
@pytest.mark.parametrize("x", [make_strings("The", "the", "Cat"), make_strings(["the"])])
def test_normalizer(action, is_case_sensitive, x):
    node = {"case_change_action": action, "is_case_sensitive": is_case_sensitive}
    assert_matches_onnxruntime("StringNormalizer", x, stopwords=["the"], locale="C", **node)


def test_normalizer_never_expands_characters():
    [y] = run_numpy("StringNormalizer", make_strings("grüße"), case_change_action="UPPER")
    assert y.tolist() == ["GRÜßE"]


@pytest.mark.parametrize("seed", range(40))
def test_tf_idf(seed):
    rng = np.random.default_rng(seed)
    groups = [np.unique(rng.integers(0, 3, (rng.integers(n // 3, 9), n)), axis=0) for n in (1, 2, 3)]
    pool, count = np.concatenate([group.ravel() for group in groups]), sum(map(len, groups))
    x = rng.integers(0, 4, [(30,), (3, 12), (2, 1), (2, 0)][seed % 4])
    if seed % 3:
        node = {"pool_int64s": pool.tolist()}
    else:
        x, node = x.astype(str).astype(object), {"pool_strings": pool.astype(str).tolist()}
    min_length, max_length = sorted(rng.integers(1, 4, 2).tolist())
    assert_matches_onnxruntime(
        "TfIdfVectorizer",
        x,
        mode=str(rng.choice(["TF", "IDF", "TFIDF"])),
        min_gram_length=min_length,
        max_gram_length=max_length,
        max_skip_count=int(rng.integers(3)),
        ngram_counts=[0, groups[0].size, groups[0].size + groups[1].size],
        ngram_indexes=rng.permutation(count).tolist(),
        weights=rng.random(count).tolist() if seed % 5 else None,
        **node,
    )


@pytest.mark.parametrize(
    ("op_type", "node", "message"),
    [("RegexFullMatch", {"pattern": r"(a)\1"}, "not valid in RE2"), ("StringNormalizer", {}, "C]")],
)
def test_invalid_nodes(op_type, node, message):
    with pytest.raises(partita.NodeFailed, match=message):
        run_numpy(op_type, SAMPLES, **node)
