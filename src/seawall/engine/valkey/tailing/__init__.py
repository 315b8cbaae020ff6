"""Follows logs in Valkey as they grow, and repairs what an announcement missed."""
