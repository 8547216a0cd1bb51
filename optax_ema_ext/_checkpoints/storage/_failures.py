"""Gives types to TensorStore's errors, which are all a ValueError with a status.

This is the only place that reads the text of an error.
"""

import re

_STATUS = re.compile(r"([A-Z_]{7,}): ")
_DETAILS = re.compile(r" \[[\w ]+='")
# A request or a call of the system failed, and not just for a missing file or range.
_FAILED_REQUEST = re.compile(
    r"http_response_code='(?!404|416)|curl_code=|os_error_code='(?!2')"
)
_DECODING = re.compile(r"decod|decompress|pars|corrupt|truncat|expected|JSON", re.I)


class RequestFailed(OSError):
    """The store refused or failed a request, which says nothing about the bytes."""


class BadBytes(ValueError):
    """A value is missing, or was read and cannot be decoded."""


class PastTheEnd(BadBytes):
    """A value is shorter than the range that was asked for."""


def cause(error: Exception) -> str:
    """TensorStore's message, without the long details that it adds in brackets."""
    return _DETAILS.split(str(error))[0]


def typed(error: Exception) -> Exception:
    """One of the types above for an error of TensorStore's, or else `error` itself."""
    if type(error) is not ValueError:
        return error
    message = cause(error)
    prefix = _STATUS.match(message)
    status = prefix[1] if prefix else None  # TensorStore omits INVALID_ARGUMENT.
    if status == "OUT_OF_RANGE":
        return PastTheEnd(message)
    if _FAILED_REQUEST.search(str(error)):
        return RequestFailed(message)
    if status is None:
        return error
    is_undecodable = status == "FAILED_PRECONDITION" and _DECODING.search(message)
    if is_undecodable or status in ("DATA_LOSS", "NOT_FOUND"):
        return BadBytes(message)
    return RequestFailed(message)
