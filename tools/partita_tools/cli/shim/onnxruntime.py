"""`partita exec` puts this directory on PYTHONPATH. Importing this module replaces it with Partita."""

import partita

partita.install_as_onnxruntime()
