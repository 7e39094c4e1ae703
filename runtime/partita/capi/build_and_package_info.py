"""The package name and version that onnxruntime's clients read for feature detection."""

package_name = "partita"
__version__ = "1.32.0"  # The release of onnxruntime whose API Partita follows.
