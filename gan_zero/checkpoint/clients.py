"""What differs between fsspec's clients: s3fs for S3, gcsfs for Google Cloud Storage, and adlfs for Azure."""

import errno
import os
from typing import Any

import fsspec.asyn
import fsspec.config

# By default, botocore gives up within a second, where Google's and Azure's clients go on for 30 s or more. These waits
# add up to about a minute. The "standard" mode has a quota for all requests, which a few uploads use up in seconds.
_S3_RETRIES = {"mode": "legacy", "total_max_attempts": 8}


def options(client_class: Any) -> dict[str, Any]:
    """Return the options that we add to the user's."""
    if not client_class.async_impl:  # These hand the options that they don't know to their connection.
        return {}
    added: dict[str, Any] = {"use_listings_cache": False}
    if _serves(client_class, "s3") and "AWS_MAX_ATTEMPTS" not in os.environ:
        configured = fsspec.config.apply_config(client_class, {}).get("config_kwargs") or {}
        added["config_kwargs"] = {"retries": dict(_S3_RETRIES)} | configured
    return added


def if_unchanged(client: Any, info: dict[str, Any] | None) -> dict[str, Any]:
    """Return the arguments with which `pipe_file` fails unless the object is as in `info`, or absent if that is None.

    There are none for other clients than the three.
    """
    if info is None:
        return {"mode": "create"} if any(_serves(client, each) for each in ("s3", "gs", "az")) else {}
    if _serves(client, "s3") and info.get("ETag"):
        return {"IfMatch": info["ETag"], "chunksize": 2**30}  # An upload in parts would drop the condition.
    if _serves(client, "gs") and info.get("generation"):
        return {"if_generation_match": int(info["generation"])}
    if _serves(client, "az") and info.get("etag"):
        from azure.core import MatchConditions

        return {"etag": info["etag"], "match_condition": MatchConditions.IfNotModified}
    return {}


def refuses_conditions(error: OSError) -> bool:
    """Whether a conditional write failed because the server, or an older gcsfs or botocore, has no such writes."""
    is_unknown_argument = type(error.__cause__).__name__ in ("TypeError", "ParamValidationError")
    return is_unknown_argument or error.errno in (errno.ENOSYS, errno.EINVAL)


def list_directory(client: Any, key: str) -> list[dict[str, Any]]:
    """List a directory, with details. The list may include the directory itself."""
    bucket, _, folder = key.partition("/")
    if _serves(client, "gs") and folder:
        # For an empty folder, `ls(key)` goes on to ask for an object of that name, which is outside the folder.
        return [entry for entry in client.ls(bucket, detail=True, prefix=f"{folder}/") if entry["name"] != bucket]
    return client.ls(key, detail=True)


def writes_in_place(client: Any, bucket: str) -> bool:
    """Whether an upload replaces its object as soon as it starts, as gcsfs's do in a zonal bucket."""
    # No public call tells this to credentials that may not read the bucket's settings. Older releases have the second.
    ask = getattr(client, "_should_use_grpc_write_path", None) or getattr(client, "_is_zonal_bucket", None)
    return ask is not None and fsspec.asyn.sync(client.loop, ask, bucket)


def _serves(client: Any, scheme: str) -> bool:
    return scheme in ([client.protocol] if isinstance(client.protocol, str) else client.protocol)
