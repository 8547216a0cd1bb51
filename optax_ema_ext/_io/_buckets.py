"""All that differs between Google Cloud Storage and S3.

In either, fsspec lists, uploads and deletes, and TensorStore reads and writes arrays.
"""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optax_ema_ext._io import _concurrency

_Path = str | os.PathLike[str]


class _Service(NamedTuple):
    driver: str  # TensorStore's name for it, which is also that of our extra.
    package: str  # The one that has its file system for fsspec.
    version: str  # The field that changes when an object is written again.
    time: str  # The field that says when it was written.


SERVICES = {
    "gs": _Service("gcs", "gcsfs", "generation", "mtime"),
    "s3": _Service("s3", "s3fs", "ETag", "LastModified"),
}
_LIMITS = {
    "concurrency": {"limit": _concurrency.REQUESTS},
    "retries": {"initial_delay": "0.2s", "max_retries": 12},
}
RESOURCES = {
    f"{service.driver}_request_{name}": value
    for service in SERVICES.values()
    for name, value in _LIMITS.items()
}
# TensorStore's provider for each place where s3fs may find credentials. Its default
# provider tries them all, and logs an error for each that has none.
_PROFILES = {
    "shared-credentials-file": {"type": "profile", "config_file": os.devnull},
    "config-file": {"type": "profile", "credentials_file": os.devnull},
}
_PROVIDERS = {  # All stores share these, so that a role's token is fetched once.
    "env": "environment",
    "container-role": "ecs",
    "iam-role": "imds",
    "anonymous": "anonymous",
}
RESOURCES |= {f"aws_credentials#{k}": {"type": x} for k, x in _PROVIDERS.items()}
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


def scheme(path: _Path) -> str:
    """What comes before "://", or "" for a local path."""
    head, is_url, _ = os.fspath(path).partition("://")
    return head if is_url else ""


@contextlib.contextmanager
def client(path: _Path) -> Iterator[Any]:
    """Gives an fsspec file system, and turns its errors into ones that name `path`."""
    extra, package, *_ = SERVICES[scheme(path)]
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{path} is in a bucket, which needs {package}. Run `pip install "
            f"{package}`, or install this package with its `{extra}` extra."
        ) from error
    import fsspec

    try:  # With cached listings, a run's new steps would never show.
        yield fsspec.filesystem(scheme(path), use_listings_cache=False)
    except FileExistsError:
        raise
    except FileNotFoundError as error:
        if "bucket does not exist" not in str(error):
            raise
        raise OSError(
            f"The bucket of {path} does not exist. Check its name and the endpoint, or "
            "create it."
        ) from error
    except Exception as error:  # Its HTTP and credential errors share no base class.
        raise OSError(
            f"The bucket refused or failed a request for {path}. Check your "
            f"credentials, permissions and connection. {error}"
        ) from error


def version(path: _Path, info: Mapping[str, Any]) -> object:
    """An object's version, from what fsspec says of it."""
    return info[SERVICES[scheme(path)].version].strip('"')


def time(path: _Path, info: Mapping[str, Any]) -> float:
    """When an object was written, from what fsspec says of it."""
    return info[SERVICES[scheme(path)].time].timestamp()


def kvstore_spec(folder: _Path) -> dict[str, Any]:
    bucket, _, prefix = f"{folder}/".partition("://")[2].partition("/")
    spec = {"driver": SERVICES[scheme(folder)].driver, "bucket": bucket, "path": prefix}
    return spec | _s3_settings(folder) if scheme(folder) == "s3" else spec


def _s3_settings(path: _Path) -> dict[str, Any]:
    """The endpoint and the credentials of s3fs, which reads more of AWS's settings."""
    with client(path) as files:
        from fsspec import asyn

        meta, source, profile = files.s3.meta, "anonymous", files.session.profile
        if not files.anon:
            found = asyn.sync(files.loop, files.session.get_credentials)
            source = getattr(found, "method", "")
    if files.key:
        raise OSError(
            f"TensorStore cannot read {path} with a key from fsspec's settings. Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in its place."
        )
    settings: dict[str, Any] = {"aws_credentials": f"aws_credentials#{source}"}
    if source not in _PROVIDERS:
        provider = _PROFILES.get(source, {"type": "default"})
        settings["aws_credentials"] = provider | {"profile": profile or "default"}
    # At Amazon, TensorStore finds the bucket's region by itself.
    if not _AMAZON.fullmatch(endpoint := meta.endpoint_url.rstrip("/")):
        settings |= {"endpoint": endpoint, "aws_region": meta.region_name}
    return settings
