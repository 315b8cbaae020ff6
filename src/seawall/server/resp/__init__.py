"""The RESP port: Redis's commands, and Seawall's own."""
