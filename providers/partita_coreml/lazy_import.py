"""The lazy import of coremltools, which takes seconds."""

import functools
import logging
import warnings
from typing import Any

from partita.errors import ProviderError
from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception

INSTALL_HINT = "install it with `pip install 'partita[coreml]'`"


@functools.cache
def import_coremltools() -> Any:
    """Import coremltools, suppressing its warnings about packages that Partita does not use."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with defer_fork():
                import coremltools
    except ImportError as error:
        reraise_signal_exception(error)
        raise ProviderError(f"coremltools is missing ({error}); {INSTALL_HINT}") from error
    finally:
        logger.setLevel(level)
    return coremltools
