"""Opening S3 and other fsspec file systems."""

import os
from typing import Any

_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "blob_id",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


def open_filesystem(url: str, **settings: Any) -> tuple[Any, str]:
    """The file system that serves a URL, and the path within it."""
    import fsspec

    # With no keys at hand, the AWS client would ask the instance-metadata address for some.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    system, path = fsspec.core.url_to_fs(url, **settings)
    return system, path


def advice_for(url: str, error: Exception) -> str:
    """The way out of an error from a file system. Each has classes of error of its own."""
    is_s3 = url.startswith("s3")
    if isinstance(error, ImportError):
        return "Install s3fs: pip install s3fs" if is_s3 else "Install the package that fsspec needs for it."
    role = " To use an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false." if is_s3 else ""
    return f"Check the address and your credentials.{role}"


def version_of(info: dict[str, Any]) -> str:
    """What a file system says of a file that changes with its content. Empty if it says nothing."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
