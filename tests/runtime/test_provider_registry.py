"""Choosing providers, and their options."""

import pytest

import partita
from partita.provider import Settings
from tests.support.fake_providers import make_fake_provider
from tests.support.models import CHAIN, NUMPY_TIER, make_session, parse_model

CPU = "CPUExecutionProvider"


def test_cpu_provider_is_always_available_and_last():
    assert partita.get_available_providers()[-1] == CPU
    assert partita.provider_status()[CPU] is None
    assert make_session(CHAIN, [make_fake_provider()]).get_providers() == ["Fake", CPU]


def test_priority_comes_from_the_argument_and_then_from_the_options():
    a, b = make_fake_provider("A"), make_fake_provider("B")
    options = partita.SessionOptions(providers=[a, b])
    for argument, expected in (None, "A"), ([b, a], "B"), ([CPU, a], CPU):
        session = partita.InferenceSession(parse_model(CHAIN), options, argument)
        assert {record.provider for record in session.placement()} == {expected}


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        (
            make_fake_provider(absence=lambda self: "no device; install one"),
            "Fake is unavailable: no device; install",
        ),
        ("AbacusExecutionProvider", f"Abacus.* is unavailable.*choose from.*{CPU}"),
    ],
)
def test_absent_provider_warns_once_or_is_an_error(provider, cause):
    with pytest.warns(partita.FallbackWarning, match=cause) as caught:
        assert make_session(CHAIN, [provider, provider]).get_providers() == [CPU]
    assert len(caught) == 1
    with pytest.raises(partita.ProviderError, match=cause):
        make_session(CHAIN, [provider, CPU], allow_fallback=False)


def test_without_fallback_only_listed_providers_run_nodes():
    partial = make_fake_provider(supported_paths={"first", "third"})
    with pytest.raises(partita.UnsupportedNode, match=r"'second'.*Fake: not on its list"):
        make_session(CHAIN, [partial], allow_fallback=False)
    assert make_session(CHAIN, [partial, CPU], allow_fallback=False).placement()[1].provider == CPU


def test_options_reach_the_provider():
    provider = make_fake_provider()
    options = partita.SessionOptions(intra_op_num_threads=3, precision="bfloat16")
    provider_options = {"device_id": "0", "eager": "True"}
    session = partita.InferenceSession(parse_model(CHAIN), options, [provider], [provider_options])
    instance = provider.compiled_regions[0].provider
    assert instance.options == {"device_id": 0, "eager": True}
    assert instance.settings == Settings(3, "bfloat16")
    assert session.get_provider_options()["Fake"] == {"device_id": "0", "eager": "1"}
    options.intra_op_num_threads = 1
    assert session.get_session_options().intra_op_num_threads == 3


def test_compiled_tier_can_be_turned_off():
    assert {record.tier for record in make_session(CHAIN, [NUMPY_TIER]).placement()} == {"numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": [(CPU, {"turbo": 1})]}, "no option 'turbo'; its options: compile"),
        ({"providers": [(CPU, {"compile": "maybe"})]}, "is 'maybe'; expected bool"),
        ({"providers": [3]}, "providers contains 3; expected a name"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "has 2 entries; expected 1"),
        ({"sess_options": [CPU]}, "Use providers="),
        ({"sess_options": partita.SessionOptions(precision="int3")}, "precision is 'int3'; expected one of"),
        ({"sess_options": partita.SessionOptions(intra_op_num_threads=-1)}, "is -1; expected an integer >= 0"),
    ],
)
def test_invalid_options_raise(arguments, message):
    with pytest.raises(partita.InvalidArgument, match=message):
        partita.InferenceSession(parse_model(CHAIN), **arguments)


def test_support_tables():
    [add] = [r for r in partita.supported_ops(CPU) if (r.op_type, r.tier) == ("Add", "numpy")]
    assert (add.provider, add.domain, add.opsets[1]) == (CPU, "", None)
    assert {"float32", "int64"} <= set(add.dtypes)
    [row] = partita.supported_ops(make_fake_provider(absence=lambda self: "no device"))
    assert (row.provider, row.op_type) == ("Fake", "Neg")
    with pytest.raises(partita.InvalidArgument, match="choose from"):
        partita.supported_ops("AbacusExecutionProvider")
