"""Connections to Valkey's servers, and which server has which slot."""
