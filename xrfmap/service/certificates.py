"""Make the certificates for Dask's mutual TLS."""

import datetime
import os
import uuid
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from xrfmap.engine.tls import AUTHORITY, CERTIFICATE, KEY
from xrfmap.errors import InputError

LONGEST_DAYS = 36500


def make_certificates(folder: Path, days: int) -> None:
    """Write an authority's certificate, and one certificate and key that it has signed.

    Scheduler, workers and clients share that key, since each can run code as the others anyway. The
    authority's own key is never written, so nothing else can be signed with it.
    """
    if not 1 <= days <= LONGEST_DAYS:
        raise InputError(f"--days must be from 1 to {LONGEST_DAYS}, not {days}")
    for name in (AUTHORITY, CERTIFICATE, KEY):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists, and a cluster may be using it")
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = (
        _name(f"xrfmap authority {uuid.uuid4().hex[:8]}"),
        datetime.datetime.now(datetime.UTC),
    )

    def builder(subject: x509.Name, owner: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        signs = owner is signer
        usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=signs,
            crl_sign=signs,
            encipher_only=False,
            decipher_only=False,
        )
        signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        return (
            x509.CertificateBuilder(
                issuer, subject, owner.public_key(), x509.random_serial_number()
            )
            .not_valid_before(now - datetime.timedelta(days=1))  # clocks differ
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(owner.public_key()), False)
            .add_extension(signed_by, critical=False)
        )

    roles = x509.ExtendedKeyUsage(
        [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    )
    member = builder(_name("xrfmap"), key).add_extension(roles, critical=False)
    pem = serialization.Encoding.PEM
    contents = {
        KEY: key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        CERTIFICATE: member.sign(signer, hashes.SHA256()).public_bytes(pem),
        AUTHORITY: builder(issuer, signer).sign(signer, hashes.SHA256()).public_bytes(pem),
    }
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).touch(mode=0o600 if name == KEY else 0o644, exist_ok=False)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])
