"""The formats that servers and clients share: RESP, HTTP and datagrams."""
