"""What a new site and the coordinator send each other. Neither letter is secret, so any channel will do."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedveil.config import Address, Label, Section
from fedveil.errors import FedveilError
from fedveil.identity.keys import PrivateKey, PublicKey

# X.509's limit for a common name.
_MAX_NAME_BYTES = 64
_MAX_LETTER_BYTES = 2**20
_REQUEST_SIGN, _ANSWER_SIGN = "BEGIN CERTIFICATE REQUEST", '"had_another_key"'
_AGAIN = "Have it sent again as an attachment, since mail and editors can cut, wrap or re-encode text."
_QUOTING = re.compile(r"^[> ]+", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    """A PKCS #10 request, whose signature shows that the sender holds the key."""

    name: str
    key: PublicKey

    @staticmethod
    def write(name: str, key: PrivateKey) -> bytes:
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, check_name(name))])
        request = x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())
        return request.public_bytes(serialization.Encoding.PEM)

    @staticmethod
    def read(path: Path) -> "Request":
        text = _text_of(path)
        if _ANSWER_SIGN in text:
            raise FedveilError(f"{path} is not a request but an answer, which a site gives to `fedveil site join`.")
        try:
            request = x509.load_pem_x509_csr(text.encode())
            (name,) = request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            key, is_signed = request.public_key(), request.is_signature_valid
        except (ValueError, UnsupportedAlgorithm):
            raise FedveilError(f"{path} is not a request from `fedveil site init`, or is damaged. {_AGAIN}") from None
        if not (is_signed and isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise FedveilError(f"{path} was changed after it was made, or its key is not on the curve P-256.")
        return Request(check_name(str(name.value)), key)


class Answer(Section):
    version: Literal[1] = 1
    name: Label
    server: Address
    had_another_key: bool
    """Whether the site was a member before, and so should have a ledger that is not new."""
    authority: str
    certificate: str
    roster: str

    @staticmethod
    def read(path: Path) -> "Answer":
        text = _text_of(path)
        if _REQUEST_SIGN in text:
            raise FedveilError(f"{path} is not an answer but a request. Send it to the coordinator, who answers it.")
        try:
            # A mail may have words around it.
            return Answer.model_validate_json(text[text.index("{") : text.rindex("}") + 1])
        except ValueError:
            raise FedveilError(
                f"{path} is not an answer from `fedveil federation admit`, is damaged, or is from a later Fedveil. "
                f"{_AGAIN}"
            ) from None


def check_name(name: str) -> str:
    if not (name.isprintable() and name == name.strip() and 0 < len(name.encode()) <= _MAX_NAME_BYTES):
        raise FedveilError(
            f"A site's name is 1 to {_MAX_NAME_BYTES} bytes of printable text, with no space at either end."
        )
    return name


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MAX_LETTER_BYTES + 1)
    if len(content) > _MAX_LETTER_BYTES:
        raise FedveilError(f"{path} is larger than the limit of 1 MiB, so it is no request or answer.")
    if b"PRIVATE KEY-----" in content:
        raise FedveilError(
            f"{path} holds a private key, which must never leave its machine. If it has, its owner needs a new one."
        )
    return _QUOTING.sub("", content.decode("utf-8-sig", errors="replace"))
