"""Seawall's benchmarks. README.md says what they measure, and how."""
