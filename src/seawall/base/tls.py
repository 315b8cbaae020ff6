"""The TLS context for every connection that Seawall makes."""

import ssl


def client_context(ca_file: str | None = None) -> ssl.SSLContext:
    """Checks the server's name, and its certificate against `ca_file` or the system's. Raises `OSError`.

    It accepts the same certificates on every Python. From 3.13 the default context also demands X.509 extensions that
    `openssl req -x509` leaves out, and so refuses most private certificate authorities.
    """
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
