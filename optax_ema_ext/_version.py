"""The release of this package. A test checks that pyproject.toml agrees."""

__version__ = "0.1.0"
