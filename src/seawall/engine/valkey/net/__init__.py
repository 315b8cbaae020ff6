"""Addresses of Valkey servers, connections to them, and their replies to INFO."""
