"""All that differs between Google Cloud Storage and S3.

In both services, fsspec lists, uploads and deletes, and TensorStore reads and writes
arrays.
"""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optax_ema_ext._checkpoints.storage import _concurrency

_Path = str | os.PathLike[str]


class _Service(NamedTuple):
    """The names that one kind of bucket goes by in the libraries.

    Attributes:
      driver: TensorStore's name for the service, which is also that of our extra.
      package: The package that has the service's file system for fsspec.
      version: The field of fsspec's info that changes when an object is written again.
      time: The field of fsspec's info that says when an object was written.
    """

    driver: str
    package: str
    version: str
    time: str


SERVICES = {
    "gs": _Service("gcs", "gcsfs", "generation", "mtime"),
    "s3": _Service("s3", "s3fs", "ETag", "LastModified"),
}
_LIMITS = {
    "concurrency": {"limit": _concurrency.REQUESTS},
    "retries": {"initial_delay": "0.2s", "max_retries": 12},
}
# TensorStore's provider for each place where s3fs may find credentials. Its default
# provider tries them all, and logs an error for each that has none.
_PROFILES = {
    "shared-credentials-file": {"type": "profile", "config_file": os.devnull},
    "config-file": {"type": "profile", "credentials_file": os.devnull},
}
# All stores share these providers, so that a role's token is fetched once.
_SHARED_PROVIDERS = {
    "env": "environment",
    "container-role": "ecs",
    "iam-role": "imds",
    "anonymous": "anonymous",
}
# TensorStore's default provider finds credentials from these sources. TensorStore has
# no provider for any other source, such as SSO.
_DEFAULT_SOURCES = "assume-role", "assume-role-with-web-identity", "custom-process"
_EXPORTING = (
    "Put the keys in the environment with `aws configure export-credentials "
    "--format=env`, or use a profile whose credential_process is `aws configure "
    "export-credentials --profile=NAME`, which renews them."
)
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


def _resources() -> dict[str, Any]:
    """The limits on requests and the credentials, for TensorStore's shared context."""
    resources = {}
    for service in SERVICES.values():
        for name, limit in _LIMITS.items():
            resources[f"{service.driver}_request_{name}"] = limit
    for source, provider in _SHARED_PROVIDERS.items():
        resources[f"aws_credentials#{source}"] = {"type": provider}
    return resources


RESOURCES = _resources()


class _UnusableCredentials(OSError):
    """s3fs has credentials that TensorStore cannot use."""


def scheme(path: _Path) -> str:
    """What comes before "://", or "" for a local path."""
    head, is_url, _ = os.fspath(path).partition("://")
    return head if is_url else ""


@contextlib.contextmanager
def client(path: _Path) -> Iterator[Any]:
    """Gives an fsspec file system, and turns its errors into ones that name `path`."""
    service = SERVICES[scheme(path)]
    package = service.package
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{path} is in a bucket, which needs {package}. Run `pip install "
            f"{package}`, or install this package with its `{service.driver}` extra."
        ) from error
    import fsspec

    try:
        # With cached listings, a run's new steps would never show.
        files = fsspec.filesystem(scheme(path), use_listings_cache=False)
        if scheme(path) == "s3":
            _credentials(files)  # A listing must not work where no read could.
        yield files
    except (FileExistsError, _UnusableCredentials):
        raise
    except FileNotFoundError as error:
        reply = getattr(error.__cause__, "response", {})  # botocore's reply.
        if reply.get("Error", {}).get("Code") != "NoSuchBucket":
            raise
        raise OSError(
            f"The bucket of {path} does not exist. Check its name and the endpoint, or "
            "create it."
        ) from error
    except Exception as error:  # HTTP and credential errors share no base class.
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


def credentials_advice(path: _Path) -> str:
    """Advice for a failed request of TensorStore, which finds its own credentials."""
    if scheme(path) == "gs":
        return (
            "If your credentials are federated or impersonated, TensorStore cannot use "
            "them: log in with `gcloud auth application-default login`, or use a "
            "service account's key."
        )
    return f"If your role comes from AWS SSO, TensorStore cannot use it. {_EXPORTING}"


def kvstore_spec(folder: _Path) -> dict[str, Any]:
    """TensorStore's spec, with the settings that the user has given to fsspec."""
    _, _, address = f"{folder}/".partition("://")
    bucket, _, prefix = address.partition("/")
    driver = SERVICES[scheme(folder)].driver
    spec: dict[str, Any] = {"driver": driver, "bucket": bucket, "path": prefix}
    with client(folder) as files:
        if scheme(folder) == "gs":
            return spec | _google_payer(files)
        spec["aws_credentials"] = _credentials(files)
        return spec | _s3_endpoint(files.s3.meta, bucket)


def _google_payer(files: Any) -> dict[str, Any]:
    """The part of a spec that names the project to bill, if the requester pays."""
    payer = files.requester_pays  # A project's name, or a bool for the default.
    if not payer:
        return {}
    project = payer if isinstance(payer, str) else files.project
    return {"gcs_user_project": {"project_id": project}}


def _s3_endpoint(meta: Any, bucket: str) -> dict[str, Any]:
    """The part of a spec that says where the bucket is, from botocore's settings."""
    endpoint = meta.endpoint_url.rstrip("/")
    if _AMAZON.fullmatch(endpoint) and meta.partition == "aws":
        return {}  # At Amazon, TensorStore finds the bucket's region by itself.
    settings = {"endpoint": endpoint, "aws_region": meta.region_name}
    s3_config = meta.config.s3 or {}
    if s3_config.get("addressing_style") == "virtual":
        settings["endpoint"] = endpoint.replace("://", f"://{bucket}.")
        settings["bucket"] = ""
    return settings


@functools.cache
def _credentials(files: Any) -> str | dict[str, str]:
    """TensorStore's provider for the credentials that s3fs has found."""
    if files.key:
        raise _UnusableCredentials(
            "TensorStore cannot read S3 with a key from fsspec's settings. Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in its place."
        )
    if files.req_kw:
        # TensorStore's option for requester pays sends a header that S3 does not know.
        raise _UnusableCredentials(
            "TensorStore cannot read from S3 when the requester pays. Copy the run "
            "with `aws s3 sync --request-payer=requester`, and unset fsspec's "
            "requester_pays."
        )
    source = _source_of_credentials(files)
    if source in _SHARED_PROVIDERS:
        return f"aws_credentials#{source}"
    if source and source not in (*_PROFILES, *_DEFAULT_SOURCES):
        raise _UnusableCredentials(
            f"Your AWS credentials come from {source!r}, which TensorStore cannot use "
            f"to read arrays. {_EXPORTING}"
        )
    provider = _PROFILES.get(source, {"type": "default"})
    return provider | {"profile": files.session.profile or "default"}


def _source_of_credentials(files: Any) -> str:
    """botocore's name for where s3fs has found credentials, or "" if it found none."""
    from fsspec import asyn

    if files.anon:
        return "anonymous"
    _ = files.s3  # Reading this property makes `files.session`.
    credentials = asyn.sync(files.loop, files.session.get_credentials)
    return credentials.method if credentials else ""
