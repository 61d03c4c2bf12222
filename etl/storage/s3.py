"""Giving deltalake the other libraries' S3 endpoint, certificates and keys. By itself it ignores AWS profiles."""

import os
import re
from pathlib import Path

from clickcross.common.errors import InputError
from clickcross.common.paths import is_remote, store_of

# botocore's names for the sources of keys that deltalake finds, and renews, by itself.
NATIVE_CREDENTIALS = {"env", "iam-role", "container-role"}
AWS_ENDPOINT = r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com"


def storage_options(path: Path) -> dict[str, str]:
    """Returns deltalake's options for a table at this path."""
    if not is_remote(path):
        return {}
    from fsspec.asyn import sync

    store = store_of(path)
    endpoint = store.s3.meta.endpoint_url
    options = {"aws_region": os.environ.get("AWS_REGION") or store.session.get_config_variable("region")}
    if not re.fullmatch(AWS_ENDPOINT, endpoint):
        options |= {"aws_endpoint_url": endpoint, "allow_http": "true"}
    options["certificate_path"] = store.session.get_config_variable("ca_bundle") or os.environ.get(
        "REQUESTS_CA_BUNDLE"
    )
    source = sync(store.loop, store.session.get_credentials)
    by_token = {"assume-role-with-web-identity"} if "AWS_WEB_IDENTITY_TOKEN_FILE" in os.environ else set()
    if source and source.method not in NATIVE_CREDENTIALS | by_token:
        keys = sync(store.loop, source.get_frozen_credentials)
        options |= {
            "aws_access_key_id": keys.access_key,
            "aws_secret_access_key": keys.secret_key,
            "aws_session_token": keys.token,
        }
    return {name: value for name, value in options.items() if value}


def require_plain_url(path: Path) -> None:
    """Raises `InputError` for an S3 path with characters that the libraries would each decode differently."""
    if is_remote(path) and (odd := re.search(r"[][#?%*]", str(path))):
        raise InputError(f"{path} holds a {odd[0]}. On S3, a table's path may hold none of # ? % * [ ].")
