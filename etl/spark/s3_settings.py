"""Giving Spark's tasks the S3 settings of the driver.

They travel with each job, not in Spark's configuration, so they show in neither its UI nor its event log.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from clickcross.common.fingerprint import fingerprint
from clickcross.common.paths import write_text

# All that botocore and s3fs read for S3, except what describes the driver's own machine: its files, role and proxy.
FORWARDED = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|ACCOUNT_ID(_ENDPOINT_MODE)?|(DEFAULT_)?REGION"
    r"|ENDPOINT_URL(_S3|_STS)?|IGNORE_CONFIGURED_ENDPOINT_URLS|USE_(FIPS|DUALSTACK)_ENDPOINT|STS_REGIONAL_ENDPOINTS"
    r"|S3_\w+|RETRY_MODE|MAX_ATTEMPTS|DEFAULTS_MODE|(REQUEST|RESPONSE)_\w+|DISABLE_\w+|SDK_UA_APP_ID"
    r"|AUTH_SCHEME_PREFERENCE|SIGV4A_SIGNING_REGION_SET|EC2_METADATA_(V1_)?DISABLED)|FSSPEC_S3(_\w+)?"
)
CA_BUNDLE = "AWS_CA_BUNDLE"


def s3_variables() -> dict[str, str]:
    """Returns the environment variables for tasks: the driver's own, and those that its AWS profile stands for."""
    settings = _resolved_settings() | dict(os.environ)
    return {name: value for name, value in settings.items() if FORWARDED.fullmatch(name)}


def s3_endpoint() -> str | None:
    """Returns the URL of the store, if it is not Amazon's."""
    variables = s3_variables()
    return variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")


def with_certificates[Input, Output](work: Callable[[Input], Output]) -> Callable[[Input], Output]:
    """Returns a task's function with the driver's CA bundle in it, if any, since no executor need have that file."""
    bundle = _resolved_settings().get(CA_BUNDLE)
    return partial(_trust_and_run, Path(bundle).read_bytes(), work) if bundle else work


def _resolved_settings() -> dict[str, str]:
    """Returns what the driver's S3 client makes of its profile and environment, less its keys, as variables."""
    # Without s3fs, no path is on S3.
    if "s3fs" not in sys.modules:
        return {}
    from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES, ConfiguredEndpointProvider
    from botocore.session import Session

    session = Session()
    profile = session.get_scoped_config()
    settings = {
        variable: profile.get(key)
        for key, variable, *_ in BOTOCORE_DEFAUT_SESSION_VARIABLES.values()
        if isinstance(variable, str)
    }
    settings[CA_BUNDLE] = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    if not session.get_config_variable("ignore_configured_endpoint_urls"):
        endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        settings["AWS_ENDPOINT_URL_S3"] = endpoint
    # This one has no variable of its own.
    if style := profile.get("s3", {}).get("addressing_style"):
        settings["FSSPEC_S3"] = json.dumps({"config_kwargs": {"s3": {"addressing_style": style}}})
    return {name: value for name, value in settings.items() if value}


def _trust_and_run[Input, Output](
    certificates: bytes, work: Callable[[Input], Output], items: Input
) -> Output:
    from pyspark import SparkFiles

    # Spark deletes this folder when the application ends.
    bundle = Path(SparkFiles.getRootDirectory(), f"{fingerprint(certificates)}.pem").resolve()
    if not bundle.exists():
        write_text(bundle, certificates.decode(errors="ignore"))
    os.environ[CA_BUNDLE] = str(bundle)
    return work(items)
