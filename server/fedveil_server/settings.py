"""The server's settings file."""

from pathlib import Path
from typing import Literal
from urllib.parse import quote

from fedveil.config import Address, Section, SettingsPath


class ServerSettings(Section):
    version: Literal[1] = 1
    listen: Address
    metrics: Address | None = None
    credentials: SettingsPath = Path("credentials")
    state: SettingsPath = Path("state")
    control_socket: SettingsPath = Path("control.sock")
    wait_for_every_site: bool = False
    """For trials on one machine, whose results must not depend on which site reads its records most slowly."""

    @property
    def control_target(self) -> str:
        """The socket as gRPC names it."""
        return f"unix:{quote(bytes(self.control_socket))}"
