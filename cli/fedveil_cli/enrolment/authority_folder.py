"""The coordinator's folder: the authority's key, the roster, and the certificates that are current."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from cryptography import x509

from fedveil.config import Address, Label, Section
from fedveil.errors import FedveilError
from fedveil.identity import keys
from fedveil.identity.authority import MEMBER_LIFE, Authority, hosts_of
from fedveil.identity.credentials import ISSUED_FILE, Credentials, key_of, pem_of, read_issued
from fedveil.identity.keys import PublicKey
from fedveil.identity.roster import ROSTER_FILE, Roster
from fedveil.identity.signed_messages import Answer, Request
from fedveil.secagg.limits import MAX_SITES
from fedveil.storage import write_atomically

FEDERATION_FILE = "federation.json"


class _Facts(Section):
    version: Literal[1] = 1
    server: Address
    former_servers: tuple[Address, ...] = ()
    """Oldest first. The server's certificate goes on naming them, so that sites can move in their own time."""
    server_key: str
    """As DER, in hex."""
    first_keys: dict[Label, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The fingerprint with which each name was first admitted, also if it has left since."""


@dataclass
class AuthorityFolder:
    """Changes stay in memory until `save`."""

    path: Path
    authority: Authority
    facts: _Facts
    roster: Roster
    signed_roster: bytes
    issued: dict[bytes, x509.Certificate]

    @staticmethod
    def found(path: Path, server: str, now: datetime) -> "AuthorityFolder":
        """With no server key yet, and no site."""
        facts = _Facts(server=server, server_key="")
        return AuthorityFolder(path, Authority.create(now), facts, Roster(0, now, {}), b"", {})

    @staticmethod
    def open(path: Path, now: datetime, life: timedelta = MEMBER_LIFE) -> "AuthorityFolder":
        own = Credentials.load(path, now)
        try:
            facts = _Facts.model_validate_json((path / FEDERATION_FILE).read_bytes())
        except ValueError:
            raise FedveilError(f"{path / FEDERATION_FILE} is damaged, or from a later Fedveil.") from None
        signed, issued = (
            (path / ROSTER_FILE).read_bytes(),
            read_issued((path / ISSUED_FILE).read_bytes(), own.authority),
        )
        roster = Roster.verify(signed, own.authority_key)
        # After a restore, the roster may name sites that were admitted since the backup.
        current = {name: keys.fingerprint(key) for name, key in roster.sites.items()}
        facts = facts.model_copy(update={"first_keys": current | facts.first_keys})
        return AuthorityFolder(path, Authority(own.certificate, own.key, life), facts, roster, signed, issued)

    @property
    def fingerprint(self) -> str:
        return keys.fingerprint(key_of(self.authority.certificate))

    @property
    def server_key(self) -> PublicKey:
        return keys.load_public_der(bytes.fromhex(self.facts.server_key))

    @property
    def addresses(self) -> tuple[str, ...]:
        """Every certificate that the server ever had names the first."""
        return (*self.facts.former_servers, self.facts.server)

    def certificate_of(self, key: PublicKey) -> x509.Certificate | None:
        return self.issued.get(keys.public_der(key))

    def admit(self, request: Request, now: datetime, *, replaces: bool = False) -> None:
        name, key, sites = request.name, request.key, self.roster.sites
        if twin := next((other for other in sites if other != name and other.casefold() == name.casefold()), None):
            raise FedveilError(f"The name {name!r} is too like that of the site {twin!r}.")
        if owner := next((other for other in sites if other != name and sites[other] == key), None):
            raise FedveilError(f"That key is already the site {owner!r}'s.")
        if key in (self.server_key, key_of(self.authority.certificate)):
            raise FedveilError("That key is the server's or the authority's.")
        if sites.get(name, key) != key and not replaces:
            raise FedveilError(
                f"{name} is a member already, with another key. If its operator confirms the new key, add --replace."
            )
        if name not in sites and len(sites) >= MAX_SITES:
            raise FedveilError(f"The federation has {MAX_SITES} sites, which is the limit.")
        self.enrol(name, key, now)

    def enrol(self, name: str, key: PublicKey, now: datetime) -> None:
        self.roster = replace(self.roster, sites={**self.roster.sites, name: key})
        self.facts = self.facts.model_copy(update={"first_keys": {name: keys.fingerprint(key)} | self.facts.first_keys})
        self.renew_site(name, now)

    def revoke(self, name: str) -> None:
        self._key_of_site(name)
        self.roster = replace(self.roster, sites={each: key for each, key in self.roster.sites.items() if each != name})

    def renew_site(self, name: str, now: datetime) -> None:
        key = self._key_of_site(name)
        self.issued[keys.public_der(key)] = self.authority.certify_site(key, now)

    def renew_server(self, now: datetime) -> None:
        if self.certificate_of(self.server_key) is None:
            raise FedveilError(
                f"The server's key has been replaced since {self.path / FEDERATION_FILE} was saved, and the old one "
                "must not be renewed. Restore a later backup, or make another key with --new-server FOLDER."
            )
        self._certify_server(self.server_key, now)

    def move_server(self, address: str) -> None:
        """It needs a new certificate afterwards."""
        self.facts = self.facts.model_copy(update={"server": address, "former_servers": self.addresses})

    def new_server(self, now: datetime) -> Credentials:
        key = keys.new_key()
        self.facts = self.facts.model_copy(update={"server_key": keys.public_der(key.public_key()).hex()})
        self._certify_server(key.public_key(), now)
        return Credentials(self.authority.certificate, self.issued[keys.public_der(key.public_key())], key)

    def answer_to(self, name: str) -> Answer:
        key = self._key_of_site(name)
        first_keys = {first for each, first in self.facts.first_keys.items() if each.casefold() == name.casefold()}
        return Answer(
            name=name,
            server=self.facts.server,
            had_another_key=first_keys != {keys.fingerprint(key)},
            authority=pem_of([self.authority.certificate]).decode(),
            certificate=pem_of([self.issued[keys.public_der(key)]]).decode(),
            roster=self.signed_roster.decode(),
        )

    def sign(self, now: datetime) -> None:
        """Makes the next roster of the changes so far."""
        earlier = self.roster.lineage_after(self.signed_roster) if self.signed_roster else ()
        self.signed_roster = self.authority.sign_roster(self.roster.number + 1, self.roster.sites, now, earlier)
        self.roster = Roster.verify(self.signed_roster, key_of(self.authority.certificate))
        current = map(keys.public_der, (self.server_key, *self.roster.sites.values()))
        self.issued = {key: self.issued[key] for key in current if key in self.issued}

    def save(self) -> None:
        """The roster comes last: until it is written, nothing has changed for anyone."""
        if not (self.path / ROSTER_FILE).exists():
            self.authority.credentials().save(self.path)
        write_atomically(self.path / FEDERATION_FILE, self.facts.model_dump_json(indent=1).encode())
        self.write_bulletin(self.path)

    def write_bulletin(self, folder: Path) -> None:
        for name, content in self.bulletin.items():
            write_atomically(folder / name, content)

    @property
    def bulletin(self) -> Mapping[str, bytes]:
        return {ISSUED_FILE: pem_of(self.issued.values()), ROSTER_FILE: self.signed_roster}

    def _certify_server(self, key: PublicKey, now: datetime) -> None:
        hosts = [address.rpartition(":")[0].strip("[]") for address in self.addresses]
        # After a restore, the certificate in use may name a host that the facts do not.
        hosts += [host for certificate in self.issued.values() for host in hosts_of(certificate)]
        self.issued[keys.public_der(key)] = self.authority.certify_server(key, list(dict.fromkeys(hosts)), now)

    def _key_of_site(self, name: str) -> PublicKey:
        if name not in self.roster.sites:
            by_lower_case = {each.lower(): each for each in self.roster.sites}
            near = get_close_matches(name.lower(), by_lower_case, n=1)
            hint = f"Did you mean {by_lower_case[near[0]]!r}?" if near else "`fedveil federation list` shows them all."
            raise FedveilError(f"There is no site {name!r}. {hint}")
        return self.roster.sites[name]
