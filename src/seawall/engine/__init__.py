"""Engines own the data and its order. `contract` says what each must do."""
