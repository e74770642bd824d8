"""Opening S3 and other fsspec file systems."""

import os
from pathlib import PurePosixPath
from typing import Any

_CONTENT_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_S3 = ("s3", "s3a")
_WITH_BUCKETS = (*_S3, "gs", "gcs", "az", "abfs", "abfss", "oss")


def _protocols(url: str) -> list[str]:
    """More than one in a chain such as `zip://a.csv::s3://bucket/all.zip`."""
    return [link.partition("://")[0] for link in url.split("::")]


def open_filesystem(url: str, *, anonymous: bool = False) -> tuple[Any, str]:
    """The file system that serves a URL, and the path within it. `anonymous` is for S3."""
    import fsspec

    settings: dict[str, dict[str, Any]] = {}
    for protocol in set(_protocols(url)).intersection(_S3):
        settings[protocol] = {"anon": True} if anonymous else {}
        configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
        if "AWS_EC2_METADATA_DISABLED" not in os.environ and "session" not in configured:
            session = _session_without_metadata(configured.get("profile"))
            settings[protocol] |= {"session": session, "skip_instance_cache": True}
    system, path = fsspec.core.url_to_fs(url, **settings)
    return system, path


def _session_without_metadata(profile: str | None) -> Any:
    """An AWS session that never asks the instance-metadata address, as it would with no keys at hand."""
    from aiobotocore.session import AioSession

    async def no_credentials() -> None:
        return None

    session = AioSession(profile=profile)
    # Taking the provider out of the chain would leave it to profiles that assume a role.
    session.get_component("credential_provider").get_provider("iam-role").load = no_credentials
    if session.get_config_variable("defaults_mode").lower() == "auto":  # This mode asks for the region.
        session.set_config_variable("defaults_mode", "standard")
    return session


def has_buckets(url: str) -> bool:
    """Such a system needs no folders, and would make a bucket if asked for one."""
    return _protocols(url)[-1] in _WITH_BUCKETS


def files_among(listing: dict[str, dict[str, Any]]) -> list[str]:
    """The paths of real files, without the empty objects that consoles and Hadoop leave to mark a folder.

    >>> empty = {"type": "file", "size": 0}
    >>> files_among(dict.fromkeys(["a/", "a_$folder$", "b", "b/empty.csv"], empty))
    ['b/empty.csv']
    """
    folders = {str(parent) for path in listing for parent in PurePosixPath(path).parents}
    return sorted(
        path
        for path, info in listing.items()
        if info["type"] != "directory" and not path.endswith(("/", "_$folder$"))
        if info.get("size") or path not in folders
    )


def advice_for(url: str, error: Exception) -> str:
    """The way out of an error from a file system. Each has classes of error of its own."""
    is_s3 = url.startswith("s3")
    if isinstance(error, ImportError):
        return "Install s3fs: pip install s3fs" if is_s3 else "Install the package that fsspec needs for it."
    role = " To use an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false." if is_s3 else ""
    return f"Check the address and your credentials.{role}"


def version_of(info: dict[str, Any]) -> str:
    """What a file system says of a file that changes with its content. Empty if it says nothing."""
    return next((str(info[key]) for key in (*_CONTENT_KEYS, *_TIME_KEYS) if info.get(key)), "")
