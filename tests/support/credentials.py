"""Certificates, nkeys and JWTs, made anew for each test."""

import base64
import json
import os
import ssl

import nkeys
import trustme


class Certificates:
    """A CA, with a server's certificate for 127.0.0.1 and a client's, as files."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = ("ca", "cert", "key", "client_cert", "client_key")
        self.ca, self.cert, self.key, self.client_cert, self.client_key = (str(folder / f"{n}.pem") for n in names)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        for host, cert, key in (("127.0.0.1", self.cert, self.key), ("client", self.client_cert, self.client_key)):
            issued = authority.issue_cert(host)
            issued.cert_chain_pems[0].write_to_path(cert)
            issued.private_key_pem.write_to_path(key)

    def context(self, with_identity=False):
        context = ssl.create_default_context(cafile=self.ca)
        if with_identity:
            context.load_cert_chain(self.client_cert, self.client_key)
        return context

    @property
    def nats_flags(self):
        """For a nats-server that wants a client certificate."""
        return ["--tlsverify", "--tlscert", self.cert, "--tlskey", self.key, "--tlscacert", self.ca]


class Nkey:
    def __init__(self, kind="USER"):
        seed = nkeys.encode_seed(os.urandom(32), getattr(nkeys, f"PREFIX_BYTE_{kind}"))
        self._pair = nkeys.from_seed(bytearray(seed))
        self.kind, self.seed, self.public = kind.lower(), seed.decode(), self._pair.public_key.decode()

    def jwt_for(self, subject):
        def encoded(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        unlimited = {"subs": -1, "data": -1, "payload": -1}
        details = {"type": subject.kind, "version": 2, **unlimited, "limits": {**unlimited, "conn": -1}}
        parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, {"iss": self.public, "sub": subject.public, "nats": details}]
        signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encoded(self._pair.sign(signed))).decode()

    def creds_for(self, user):
        return (
            f"-----BEGIN NATS USER JWT-----\n{self.jwt_for(user)}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed}\n------END USER NKEY SEED------\n"
        )


def as_windows_file(path, text):
    path.write_bytes(b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n").encode())
    return str(path)
