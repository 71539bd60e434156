"""Who may ask a service."""

import re
from pathlib import Path

from fedveil.addresses import is_loopback
from fedveil.errors import FedveilError

_TOKEN = re.compile(rb"[A-Za-z0-9._~+/=-]{16,1000}")


def token_for(listen: str, token_file: Path | None) -> str | None:
    if token_file is None:
        if is_loopback(listen):
            return None
        raise FedveilError(
            f"Other machines can reach {listen}, and its answers reveal the site's records, so it needs --token-file. "
            "Make one with: openssl rand -hex 32 > token"
        )
    with token_file.open("rb") as file:
        token = file.read(2000).strip()
    if not _TOKEN.fullmatch(token):
        raise FedveilError(f"{token_file} must hold one token of 16 to 1,000 letters and digits, and nothing else.")
    return token.decode()
