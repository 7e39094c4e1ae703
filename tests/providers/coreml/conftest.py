import gc

import pytest

from partita import ProviderError
from partita_coreml.lazy_import import import_coremltools
from tests.support.coreml.sessions import FakeFramework


@pytest.fixture(scope="module", autouse=True)
def freeze_garbage_collector():
    """Freeze existing objects, because coremltools runs a full garbage collection after each conversion."""
    try:
        import_coremltools()
    except ProviderError as error:
        pytest.skip(str(error))
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def framework(tmp_path, monkeypatch):
    """Return a fake Core ML framework, and use an empty cache directory."""
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(tmp_path / "cache"))
    return FakeFramework()
