"""All that differs between Google Cloud Storage and S3.

In either, fsspec lists, uploads and deletes, and TensorStore reads and writes arrays.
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
# TensorStore's default provider finds these. It has none for any other, such as SSO.
_BY_DEFAULT = "assume-role", "assume-role-with-web-identity", "custom-process"
_EXPORTING = (
    "Put the keys in the environment with `aws configure export-credentials "
    "--format=env`, or use a profile whose credential_process is `aws configure "
    "export-credentials --profile=NAME`, which renews them."
)
_AMAZON = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")


class _UnusableCredentials(OSError):
    """s3fs has credentials that TensorStore cannot use."""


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
        files = fsspec.filesystem(scheme(path), use_listings_cache=False)
        if scheme(path) == "s3":
            _credentials(files)  # A listing must not work where no read could.
        yield files
    except (FileExistsError, _UnusableCredentials):
        raise
    except FileNotFoundError as error:
        reply = getattr(error.__cause__, "response", {})  # That of botocore.
        if reply.get("Error", {}).get("Code") != "NoSuchBucket":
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


def credentials_advice(path: _Path) -> str:
    """For a failure of TensorStore's, which finds its credentials by itself."""
    if scheme(path) == "gs":
        return (
            "If your credentials are federated or impersonated, TensorStore cannot use "
            "them: log in with `gcloud auth application-default login`, or use a "
            "service account's key."
        )
    return f"If your role comes from AWS SSO, TensorStore cannot use it. {_EXPORTING}"


def kvstore_spec(folder: _Path) -> dict[str, Any]:
    """TensorStore's spec, with the settings that the user has given to fsspec."""
    bucket, _, prefix = f"{folder}/".partition("://")[2].partition("/")
    driver = SERVICES[scheme(folder)].driver
    spec: dict[str, Any] = {"driver": driver, "bucket": bucket, "path": prefix}
    with client(folder) as files:
        if scheme(folder) == "gs":
            return spec | _google_payer(files)
        spec["aws_credentials"] = _credentials(files)
        return spec | _s3_endpoint(files.s3.meta, bucket)


def _google_payer(files: Any) -> dict[str, Any]:
    payer = files.requester_pays  # A project's name, or a bool for the default one.
    if not payer:
        return {}
    project = payer if isinstance(payer, str) else files.project
    return {"gcs_user_project": {"project_id": project}}


def _s3_endpoint(meta: Any, bucket: str) -> dict[str, Any]:
    endpoint = meta.endpoint_url.rstrip("/")
    if _AMAZON.fullmatch(endpoint) and meta.partition == "aws":
        return {}  # There, TensorStore finds the bucket's region by itself.
    settings = {"endpoint": endpoint, "aws_region": meta.region_name}
    if (meta.config.s3 or {}).get("addressing_style") == "virtual":
        settings |= {"endpoint": endpoint.replace("://", f"://{bucket}."), "bucket": ""}
    return settings


@functools.cache
def _credentials(files: Any) -> str | dict[str, str]:
    """TensorStore's provider for the credentials that s3fs has found."""
    from fsspec import asyn

    if files.key:
        raise _UnusableCredentials(
            "TensorStore cannot read S3 with a key from fsspec's settings. Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in its place."
        )
    if files.req_kw:  # Its option for that sends a header that S3 does not know.
        raise _UnusableCredentials(
            "TensorStore cannot read from S3 when the requester pays. Copy the run "
            "with `aws s3 sync --request-payer=requester`, and unset fsspec's "
            "requester_pays."
        )
    source = "anonymous"
    if not files.anon:
        _ = files.s3  # It makes the session.
        credentials = asyn.sync(files.loop, files.session.get_credentials)
        source = credentials.method if credentials else ""
    if source in _PROVIDERS:
        return f"aws_credentials#{source}"
    if source and source not in (*_PROFILES, *_BY_DEFAULT):
        raise _UnusableCredentials(
            f"Your AWS credentials come from {source!r}, which TensorStore cannot use "
            f"to read arrays. {_EXPORTING}"
        )
    provider = _PROFILES.get(source, {"type": "default"})
    return provider | {"profile": files.session.profile or "default"}
